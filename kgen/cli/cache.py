"""`kgen cache`. It needs neither torch nor a GPU."""

import json
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from kgen.cache.location import cache_path
from kgen.cache.records import Filter, Record
from kgen.cache.text import bucket_text, config_text
from kgen.cli.options import json_option, together
from kgen.cli.output import microseconds, print_json, print_table, printable
from kgen.dtypes import DTYPES, short_name

if TYPE_CHECKING:
    from kgen.cache.store import Store

# Users' kernels are tuned for these too.
OTHER_DTYPES = re.compile(r"bool|(u?int|complex)\d+|float[48]_e\dm\d\w*")


def _any_dtype(text: str) -> str:
    if (name := short_name(text)) not in DTYPES and not OTHER_DTYPES.fullmatch(name):
        raise ValueError(f"{text!r} is not a dtype; write one such as {', '.join(DTYPES)} or int32")
    return name


filter_options = together(
    click.option(
        "--op", "--operator", "operator", metavar="OP", help="Only this operator, with its backward, or kernel."
    ),
    click.option("--dtype", type=_any_dtype, metavar="DTYPE", help="Only this dtype."),
    click.option("--gpu", metavar="NAME", help="Only GPUs whose name has this in it."),
)


def _store() -> "Store":
    # sqlite-utils imports these if it can, to map types that kgen never stores. They take most of a second.
    hidden = [name for name in ("numpy", "pandas") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        from kgen.cache.store import Store
    finally:
        for name in hidden:
            del sys.modules[name]
    return Store(cache_path())


def _as_json(record: Record) -> dict[str, Any]:
    fields = asdict(record)
    del fields["key"]
    return {"id": record.id, **record.key._asdict(), **fields, "config": json.loads(record.config)}


def _as_row(record: Record) -> tuple[Any, ...]:
    key = record.key
    bucket = bucket_text(key.dtype, key.layout, key.sizes)
    return (
        record.id,
        key.operator,
        bucket,
        record.variant,
        config_text(record.config),
        microseconds(record.microseconds),
    )


@click.group()
def cache() -> None:
    """Inspect or clear the stored winners."""


@cache.command("list")
@filter_options
@json_option
def list_records(as_json: bool, **filters: str | None) -> None:
    """List the records.

    \b
      kgen cache list --op softmax --dtype bf16 --gpu H100
    """
    records = _store().records(Filter(**filters))
    if as_json:
        print_json([_as_json(record) for record in records])
    elif not records:
        click.echo("No records match." if any(filters.values()) else "No records. `kgen tune` makes some.")
    else:
        for gpu in dict.fromkeys(record.key.gpu for record in records):
            click.echo(printable(gpu))
            rows = [_as_row(record) for record in records if record.key.gpu == gpu]
            print_table(["id", "operator", "bucket", "variant", "config", "µs"], rows, numeric=["id", "µs"])


@cache.command()
@click.argument("record_id", metavar="ID", type=click.IntRange(0, 2**63 - 1))
@json_option
def show(record_id: int, as_json: bool) -> None:
    """Show one record with every trial."""
    store = _store()
    if (record := store.get(record_id)) is None:
        raise click.ClickException(f"there is no record {record_id} in {store.path}; `kgen cache list` shows the ids")
    trials = store.trials(record)
    if as_json:
        print_json(_as_json(record) | {"trials": [asdict(t) | {"config": json.loads(t.config)} for t in trials]})
        return
    readable = {"config": config_text(record.config), "microseconds": microseconds(record.microseconds)}
    for name, value in (_as_json(record) | readable).items():
        click.echo(f"{name:<14}{printable(value)}")
    click.echo()
    rows = [(t.status, t.variant, config_text(t.config), microseconds(t.microseconds), t.note) for t in trials]
    print_table(["trial", "variant", "config", "µs", "note"], rows, numeric=["µs"])


@cache.command()
@filter_options
@json_option
def stats(as_json: bool, **filters: str | None) -> None:
    """Count the records and trials, by GPU, operator and dtype."""
    store = _store()
    groups = store.counts(Filter(**filters))
    records, trials = (sum(group[name] for group in groups) for name in ("records", "trials"))
    size = store.path.stat().st_size if store.path.exists() else 0
    if as_json:
        print_json({"path": str(store.path), "bytes": size, "records": records, "trials": trials, "groups": groups})
        return
    if groups:
        print_table(list(groups[0]), [list(group.values()) for group in groups], numeric=["records", "trials"])
        click.echo()
    click.echo(f"{records} records and {trials} trials in {store.path} ({size / 1024:.0f} KiB)")


@cache.command()
@json_option
def path(as_json: bool) -> None:
    """Print where the database is."""
    if as_json:
        print_json({"path": str(cache_path())})
    else:
        click.echo(cache_path())


@cache.command()
@filter_options
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
def clear(yes: bool, as_json: bool, **filters: str | None) -> None:
    """Delete all records, or those that the filters select.

    \b
      kgen cache clear --op softmax --yes
    """
    if empty := [name for name, value in filters.items() if value == ""]:
        raise click.UsageError(f"the {empty[0]} filter is empty; leave it out to delete every record")
    store, matching = _store(), Filter(**filters)
    if not yes:
        question = f"{len(store.records(matching))} records from {store.path}"
        if not sys.stdin.isatty():
            raise click.UsageError(f"add --yes to delete {question}")
        click.confirm(f"Delete {question}?", abort=True, err=True)
    deleted = store.clear(matching)
    if as_json:
        print_json({"deleted": deleted})
    else:
        click.echo(f"Deleted {deleted} records.")
