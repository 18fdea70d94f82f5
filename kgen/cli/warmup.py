"""`kgen warmup`."""

from collections.abc import Sequence
from typing import Any

import click

from kgen.cache.location import cache_path
from kgen.cache.records import Filter
from kgen.cli.jobs import file_jobs, file_options, import_option, prepare
from kgen.cli.options import Command, parse_dtype


@click.command(cls=Command)
@file_options
@click.option(
    "--dtype", "dtypes", type=parse_dtype, metavar="DTYPE", multiple=True, help="This dtype only. Repeatable."
)
@import_option
def warmup(dtypes: Sequence[str], imports: Sequence[str], **files: Any) -> None:
    """Compile the winners into Triton's cache, and time nothing.

    With no workload, it takes every record from a GPU of this generation, imported ones too, and the calls that
    programs have made of the decorated kernels that --import brings.

    \b
      kgen cache import fleet.jsonl && kgen warmup
      kgen warmup --workload serving.toml
      kgen warmup --import examples/matmul.py
    """
    prepare(())
    from kgen.autotune import install, uninstall
    from kgen.autotune.operators.registry import include
    from kgen.cache.store import Store
    from kgen.serving.warming import recorded_jobs, recorded_launches, warm

    install()  # a library's kernels must be kgen's, as in the program that noted their calls
    try:
        for module in imports:
            include(module, for_kernels=True)
    finally:
        uninstall()
    jobs: Sequence[Any] = file_jobs(dtypes, False, **files)
    if not (files["workload"] or files["model"]):
        store, filters = Store(cache_path()), [Filter(dtype=dtype) for dtype in dtypes] or [Filter()]
        records = (record for matching in filters for record in store.records(matching))
        calls = (call for matching in filters for call in store.specialisations(matching))
        jobs = [*recorded_jobs(records), *recorded_launches(calls)]
    count = warm(jobs)
    click.echo(f"{count} buckets are warm.")
    if count < len(jobs):
        raise click.ClickException(f"{len(jobs) - count} could not be warmed up")
