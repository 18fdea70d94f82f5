"""`kgen tune`."""

import importlib.util
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from kgen.cache.durations import parse_duration
from kgen.cache.location import cache_path
from kgen.cache.records import Filter, Miss
from kgen.cache.text import config_text
from kgen.cli.jobs import INTERPRETER_NOTICE, file_jobs, file_options, import_option, make_jobs, prepare
from kgen.cli.options import Command, workload_options
from kgen.cli.output import microseconds, print_table, printable, track

if TYPE_CHECKING:
    from kgen.autotune.operators.jobs import Job
    from kgen.cache.store import Store
    from kgen.serving.worker import Outcome

# `poll` takes no more than 24 days.
LONGEST_WAIT_SECONDS = 7 * 24 * 3600
# Longer than any run, and short enough for a timeout.
LONGEST_BUDGET_SECONDS = 10**9
# A winner outwaits a large import, and does not end the run.
LOCK_WAIT_SECONDS = 120


@click.command(cls=Command)
@workload_options
@file_options
@import_option
@click.option("--misses", is_flag=True, help="Tune the calls that found no record in frozen or strict mode.")
@click.option("--force", is_flag=True, help="Tune again what is tuned already, unless it is pinned.")
@click.option("--budget", type=parse_duration, metavar="TIME", help="Stop after this long, such as 10m.")
@click.option(
    "--time-limit",
    type=parse_duration,
    metavar="TIME",
    default="2m",
    show_default=True,
    help="A candidate fails if it takes this long to compile or to run.",
)
@click.option("--ray", "address", metavar="ADDRESS", help="Tune on this Ray cluster's GPUs.")
def tune(
    operators: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dim: int | None,
    dtypes: Sequence[str],
    options: dict[str, Any],
    imports: Sequence[str],
    misses: bool,
    force: bool,
    budget: float | None,
    time_limit: float,
    address: str | None,
    **files: Any,
) -> None:
    """Tune operators on this machine's GPUs, forward and backward.

    Each winner is stored as it is found, so an interrupted run resumes. With no OP, all are tuned.

    \b
      kgen tune softmax
      kgen tune softmax --shape 4096x50257 --dtype bf16
      kgen tune attention --shape 1x32x8x8192x8192x128 --with window=1023,0
      kgen tune --model config.json --budget 10m
      kgen tune --misses
    """
    deadline = None if budget is None else time.monotonic() + min(budget, LONGEST_BUDGET_SECONDS)
    time_limit = min(time_limit, LONGEST_WAIT_SECONDS)
    if (misses or files["workload"] or files["model"]) and (operators or shapes or options or dim is not None):
        raise click.UsageError("--misses, --workload and --model name their own operators and shapes")
    if address is not None and importlib.util.find_spec("ray") is None:
        raise click.UsageError("--ray needs Ray: pip install 'triton-kgen[ray]'")
    interpreting = prepare(imports, address)
    from kgen.cache.store import Store

    store = Store(cache_path())
    logged = _tunable_misses(store, dtypes) if misses else []
    jobs = [*(job for job, _ in logged), *file_jobs(dtypes, interpreting, **files)]
    if not (misses or files["workload"] or files["model"]):
        jobs = make_jobs(operators, shapes, dim, dtypes, options, interpreting)
    store.check_writable()
    store = replace(store, timeout=LOCK_WAIT_SECONDS)
    jobs = list({job.task().bucket: job for job in reversed(jobs)}.values())[::-1]

    outcomes, expected = _run(jobs, store, force, deadline, time_limit, address, interpreting) if jobs else ([], 0)
    tuned = {(*outcome.record.key[:4], outcome.record.key.gpu) for _, outcome in outcomes if outcome.record}
    for _, miss in logged:
        if miss[:5] in tuned:
            store.forget_miss(miss)
    positions = {id(job): position for position, job in enumerate(jobs)}
    _report(sorted(outcomes, key=lambda pair: positions[id(pair[0])]), expected - len(outcomes), interpreting)


def _tunable_misses(store: "Store", dtypes: Sequence[str]) -> list[tuple["Job", Miss]]:
    from kgen.autotune.operators.jobs import Job, StoredCall
    from kgen.autotune.operators.registry import operator_of_record

    tunable = []
    filters = [Filter(dtype=dtype) for dtype in dtypes] or [Filter()]
    for miss in dict.fromkeys(miss for matching in filters for miss in store.misses(matching)):
        try:
            if not miss.arguments:
                raise ValueError("only its own program can call it; run that once with KGEN_MODE=tune")
            if not (operator := operator_of_record(miss.operator)):
                raise ValueError("name its module with --import")
            (job := Job(operator, StoredCall(miss.arguments, miss.summary))).task()
            tunable.append((job, miss))
        except Exception as error:
            click.echo(printable(f"Skipping {miss.operator} on {miss.summary}: {error}"), err=True)
    return tunable


def _run(
    jobs: Sequence["Job"],
    store: "Store",
    force: bool,
    deadline: float | None,
    time_limit: float,
    address: str | None,
    interpreting: bool,
) -> tuple[list[tuple["Job", "Outcome"]], int]:
    """The outcomes, and how many there would be with no deadline."""
    from kgen.autotune.operators.jobs import precompile
    from kgen.autotune.operators.registry import portable_finder
    from kgen.serving.dispatch import dispatch, local_pools

    finder = portable_finder()
    if address is None:
        pools = local_pools(finder, time_limit, len(jobs))
    else:
        from kgen.serving.cluster import cluster_pools

        pools = cluster_pools(finder, time_limit, on_gpus=not interpreting)
    try:
        if address is None:
            untuned = [job for job in jobs if force or not job.is_tuned(by_contest=True)]
            # Compiling must leave time to tune what it has compiled.
            halfway = None if deadline is None else (time.monotonic() + deadline) / 2
            list(track(precompile(untuned, finder, deadline=halfway, time_limit=time_limit), len(untuned), "Compiling"))
        expected = len(jobs) * len(pools)
        return list(track(dispatch(jobs, pools, store, force=force, deadline=deadline), expected, "Tuning")), expected
    finally:
        for worker in (worker for workers in pools.values() for worker in workers):
            worker.stop()


def _report(outcomes: Sequence[tuple["Job", "Outcome"]], left: int, interpreting: bool) -> None:
    rows = []
    for job, outcome in outcomes:
        if record := outcome.record:
            winner = record.variant, config_text(record.config), microseconds(record.microseconds)
            rows.append((record.id, job.operator.name, job.workload, *winner, "tuned" if outcome.trials else "cached"))
    if rows:
        print_table(["id", "operator", "workload", "variant", "config", "µs", "status"], rows, numeric=["id", "µs"])
    tuned = sum(row[-1] == "tuned" for row in rows)
    click.echo(f"\n{tuned} tuned, {len(rows) - tuned} already in {cache_path()}")
    if left:
        click.echo(f"The budget ran out with {left} left. Run the command again to go on.")
    if interpreting and rows:
        click.echo(INTERPRETER_NOTICE)
    if errors := [f"{job.operator.name} {job.workload}: {outcome.error}" for job, outcome in outcomes if outcome.error]:
        raise click.ClickException(printable("cannot tune " + "; ".join(errors)))
