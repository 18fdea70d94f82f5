"""`kgen tune`."""

from collections.abc import Sequence
from typing import Any

import click

from kgen.cache.location import cache_path
from kgen.cache.records import CacheError
from kgen.cache.text import config_text
from kgen.cli.jobs import INTERPRETER_NOTICE, interpret_without_gpu, make_jobs
from kgen.cli.options import workload_options
from kgen.cli.output import microseconds, print_table, track


@click.command()
@workload_options
@click.option("--force", is_flag=True, help="Tune again what is tuned already.")
def tune(
    operators: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dim: int | None,
    dtypes: Sequence[str],
    options: dict[str, Any],
    force: bool,
) -> None:
    """Tune operators for this GPU, forward and backward.

    Each winner is stored as it is found, so an interrupted run resumes. With no OP, all are tuned.

    \b
      kgen tune softmax
      kgen tune softmax --shape 4096x50257 --dtype bf16
      kgen tune attention --shape 1x32x8x8192x8192x128 --with window=1023,0
    """
    jobs = make_jobs(operators, shapes, dim, dtypes, options)
    import torch

    from kgen.autotune.ahead import precompile
    from kgen.cache.store import Store
    from kgen.ops.registry import operator_named

    Store(cache_path()).check_writable()
    untuned = [job for job in jobs if force or not job.is_tuned()]
    list(track(precompile(untuned, operator_named), len(untuned), "Compiling"))
    rows, too_large, tuned = [], [], set()
    for job in track(jobs, len(jobs), "Tuning"):
        try:
            choice = job.tune(force=force and job.task().key not in tuned)
        except torch.OutOfMemoryError:
            too_large.append(f"{job.operator.name} {job.workload}")
            continue
        record = choice.record
        if record is None or record.id is None:
            raise CacheError(f"the winner for {job.workload} could not be stored in {cache_path()}")
        if choice.just_tuned:
            tuned.add(record.key)
        winner = record.variant, config_text(record.config), microseconds(record.microseconds)
        rows.append((record.id, job.operator.name, job.workload, *winner, "tuned" if choice.just_tuned else "cached"))

    print_table(["id", "operator", "workload", "variant", "config", "µs", "status"], rows, numeric=["id", "µs"])
    click.echo(f"\n{len(tuned)} tuned, {len(rows) - len(tuned)} already in {cache_path()}")
    if interpret_without_gpu():
        click.echo(INTERPRETER_NOTICE)
    if too_large:
        raise click.ClickException(f"the GPU has too little free memory to tune {'; '.join(too_large)}")
