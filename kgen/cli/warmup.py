"""`kgen warmup`."""

from collections.abc import Sequence
from typing import Any

import click

from kgen.cli.jobs import file_jobs, file_options, import_option, prepare
from kgen.cli.options import parse_dtype


@click.command()
@file_options
@click.option("--dtype", "dtypes", type=parse_dtype, metavar="DTYPE", multiple=True, help="For --model. Repeatable.")
@import_option
def warmup(dtypes: Sequence[str], imports: Sequence[str], **files: Any) -> None:
    """Compile the winners into Triton's cache, and time nothing.

    With no workload, it takes every record from a GPU of this generation, imported ones too.

    \b
      kgen cache import fleet.jsonl && kgen warmup
      kgen warmup --workload serving.toml
    """
    prepare(imports)
    from kgen.serving.warming import recorded_jobs, warm

    jobs = file_jobs(dtypes, False, **files)
    if not (files["workload"] or files["model"]):
        jobs = recorded_jobs()
    count = warm(jobs)
    click.echo(f"{count} buckets are warm.")
    if count < len(jobs):
        raise click.ClickException(f"{len(jobs) - count} could not be warmed up")
