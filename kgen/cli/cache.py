"""`kgen cache`. It needs neither torch nor a GPU."""

import importlib
import json
import re
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from kgen.cache.durations import parse_duration
from kgen.cache.export import export_lines, read_file, read_stream, write_export
from kgen.cache.location import cache_path
from kgen.cache.records import Filter, Origin, Record, Specialisation, Trial
from kgen.cache.stale import stale
from kgen.cache.store import Store
from kgen.cache.text import bucket_text, config_text
from kgen.cli.options import Command, json_option, together
from kgen.cli.output import microseconds, print_json, print_table, printable, warn
from kgen.cli.streams import data_stream
from kgen.dtypes import DTYPES, short_name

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

id_argument = click.argument("record_id", metavar="ID", type=click.IntRange(0, 2**63 - 1))
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
# Text, since a Path would not tell `-` from `./-`.
file_argument = click.argument("file", type=click.Path(dir_okay=False, readable=False, allow_dash=True))


def _store() -> Store:
    # sqlite-utils imports these if it can, to map types that kgen never stores. They take most of a second.
    hidden = [name for name in ("numpy", "pandas") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("sqlite_utils")
    finally:
        for name in hidden:
            del sys.modules[name]
    return Store(cache_path())


def _as_json(record: Record) -> dict[str, Any]:
    fields = dict(vars(record))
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


def _print_records(records: list[Record]) -> None:
    headers, rows = ["id", "operator", "bucket", "variant", "config", "µs"], [_as_row(record) for record in records]
    if any(record.origin != "contest" for record in records):
        headers.append("origin")
        rows = [(*row, record.origin) for row, record in zip(rows, records, strict=True)]
    print_table(headers, rows, numeric=["id", "µs"])


def _count(number: int, one: str = "record", many: str = "records") -> str:
    return f"{number} {one if number == 1 else many}"


def _and_specialisations(calls: list[Specialisation]) -> str:
    return f" and {_count(len(calls), 'specialisation', 'specialisations')}" if calls else ""


def _to_delete(filters: dict[str, str | None]) -> Filter:
    # An unset shell variable must not widen a deletion.
    if empty := [name for name, value in filters.items() if value == ""]:
        raise click.UsageError(f"the {empty[0]} filter is empty; leave it out to select every record")
    return Filter(**filters)


def _confirm_deleting(what: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError(f"add --yes to delete {what}")
    click.confirm(f"Delete {what}?", abort=True, err=True)


@click.group()
def cache() -> None:
    """Inspect, share or delete the stored winners."""


cache.command_class = Command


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
        by_gpu = defaultdict(list)
        for record in records:
            by_gpu[record.key.gpu].append(record)
        for gpu, group in by_gpu.items():
            click.echo(printable(gpu))
            _print_records(group)


@cache.command()
@id_argument
@json_option
def show(record_id: int, as_json: bool) -> None:
    """Show one record with every trial."""
    store = _store()
    trials = store.trials(record := _record(store, record_id))
    if as_json:
        print_json(_as_json(record) | {"trials": [asdict(t) | {"config": json.loads(t.config)} for t in trials]})
        return
    readable = {"config": config_text(record.config), "microseconds": microseconds(record.microseconds)}
    for name, value in (_as_json(record) | readable).items():
        if value != "":
            click.echo(f"{name:<14}{printable(value)}")
    click.echo()
    if not trials:
        click.echo("No trials are stored.")
        return
    rows = [
        (place, t.status, t.variant, config_text(t.config), microseconds(t.microseconds), t.note)
        for place, t in enumerate(trials)
    ]
    print_table(["N", "trial", "variant", "config", "µs", "note"], rows, numeric=["N", "µs"])


@cache.command()
@id_argument
@click.argument("place", metavar="N", type=click.IntRange(0))
@json_option
def pin(record_id: int, place: int, as_json: bool) -> None:
    """Make trial N of a record its winner, which tuning then keeps. `kgen cache show ID` numbers the trials."""
    store = _store()
    trials = store.trials(record := _record(store, record_id))
    if place >= len(trials):
        there = f"its trials are 0 to {len(trials) - 1}" if trials else "it was exported without its trials"
        raise click.ClickException(f"record {record_id} has no trial {place}: {there}")
    if (trial := trials[place]).microseconds is None or trial.status in ("wrong", "failed"):
        raise click.ClickException(printable(f"trial {place} cannot win, since it is {trial.status}: {trial.note}"))
    _set_winner(store, record, trial, "pinned", as_json)


@cache.command()
@id_argument
@json_option
def unpin(record_id: int, as_json: bool) -> None:
    """Give a pinned record back the winner that tuning found."""
    store = _store()
    if (record := _record(store, record_id)).origin != "pinned":
        raise click.ClickException(f"record {record_id} is not pinned")
    trials = store.trials(record)
    if not (won := [trial for trial in trials if trial.status == "won"]):
        raise click.ClickException(f"record {record_id} has no trials to go back to; `kgen cache clear` deletes it")
    _set_winner(store, record, won[0], "contest" if len(trials) > 1 else "hint", as_json)  # a hint raced no others


def _record(store: Store, record_id: Any) -> Record:
    if (record := store.get(record_id)) is None:
        raise click.ClickException(f"there is no record {record_id} in {store.path}; `kgen cache list` shows the ids")
    return record


def _set_winner(store: Store, record: Record, trial: Trial, origin: Origin, as_json: bool) -> None:
    if not store.set_winner(record, trial, origin):
        raise click.ClickException(f"record {record.id} has just been replaced or deleted")
    if as_json:
        print_json(_as_json(_record(store, record.id)))
    else:
        click.echo(printable(f"Record {record.id} now runs {trial.variant} {config_text(trial.config)}."))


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
@json_option
def misses(as_json: bool, **filters: str | None) -> None:
    """List the calls that found no record while tuning was not allowed."""
    logged = _store().misses(Filter(**filters))
    if as_json:
        print_json([miss._asdict() for miss in logged])
    elif not logged:
        click.echo("No misses match." if any(filters.values()) else "No misses.")
    else:
        rows = [(m.gpu, m.operator, bucket_text(m.dtype, m.layout, m.sizes), m.summary) for m in logged]
        print_table(["gpu", "operator", "bucket", "call"], rows)


@cache.command()
@file_argument
@filter_options
@click.option("--no-trials", is_flag=True, help="Write the winners only.")
@json_option
def export(file: str, no_trials: bool, as_json: bool, **filters: str | None) -> None:
    """Write the records to FILE as sorted JSON Lines. A FILE of - is standard output.

    \b
      kgen cache export h100.jsonl --gpu H100 --no-trials
    """
    store, matching = _store(), Filter(**filters)
    if file != "-" and Path(file).resolve() == store.path.resolve():
        raise click.UsageError(f"{file} is the database itself; name another file, such as records.jsonl")
    entries = [(record, []) for record in store.records(matching)] if no_trials else store.with_trials(matching)
    calls = store.specialisations(matching)
    if not (entries or calls):  # a mistyped filter must not empty a good export
        cause = "no records match" if any(filters.values()) else "there are no records"
        raise click.ClickException(f"{cause} in {store.path}, so nothing was written")
    if to_stdout := file == "-":
        (stream := data_stream("stdout")).writelines(export_lines(entries, calls))
        stream.flush()
    else:
        write_export(Path(file), entries, calls)
    place = "standard output" if to_stdout else str(Path(file))
    if as_json:
        print_json({"exported": len(entries), "path": str(Path(file))}, err=to_stdout)
    else:
        click.echo(f"Exported {_count(len(entries))}{_and_specialisations(calls)} to {place}.", err=to_stdout)


@cache.command("import")
@file_argument
@click.option("--overwrite", is_flag=True, help="Replace the standing record of a key that FILE also has.")
@json_option
def import_records(file: str, overwrite: bool, as_json: bool) -> None:
    """Merge an export into the database: all of it, or nothing. A FILE of - is standard input."""
    entries, calls = read_stream(data_stream("stdin"), "standard input") if file == "-" else read_file(Path(file))
    if not (entries or calls):  # as when the export at the other end of a pipe has failed
        warn("the export holds no records")
    counts = _store().merge(entries, calls, overwrite=overwrite)
    if as_json:
        print_json(counts)
    else:
        click.echo(f"Added {_count(counts['added'])}, replaced {counts['replaced']}, kept {counts['kept']} standing.")


@cache.command()
@filter_options
@click.option("--older-than", type=parse_duration, metavar="AGE", help="Also records older than this, such as 90d.")
@yes_option
@json_option
def prune(older_than: float | None, yes: bool, as_json: bool, **filters: str | None) -> None:
    """Delete the records that have a newer one for their bucket and GPU.

    \b
      kgen cache prune --older-than 90d --yes
    """
    store = _store()
    records = stale(store.records(_to_delete(filters)), older_than)
    if records and not yes:
        _confirm_deleting(f"{_count(len(records))} from {store.path}")
    deleted = store.delete(records)
    if as_json:
        print_json({"deleted": deleted})
    else:
        click.echo(f"Deleted {_count(deleted)}." if records else "No records are stale.")


@cache.command()
@filter_options
@yes_option
@json_option
def clear(yes: bool, as_json: bool, **filters: str | None) -> None:
    """Delete all records, misses and specialisations, or those that the filters select.

    \b
      kgen cache clear --op softmax --yes
    """
    store, matching = _store(), _to_delete(filters)
    logged = len(store.misses(matching))
    and_misses = f" and {_count(logged, 'miss', 'misses')}" if logged else ""
    and_misses += _and_specialisations(store.specialisations(matching))
    if not yes:
        _confirm_deleting(f"{_count(len(store.records(matching)))}{and_misses} from {store.path}")
    deleted = store.clear(matching)
    if as_json:
        print_json({"deleted": deleted})
    else:
        click.echo(f"Deleted {_count(deleted)}{and_misses}.")
