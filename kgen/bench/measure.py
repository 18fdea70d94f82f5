"""Checks and times one case."""

import time
from collections.abc import Mapping
from statistics import median
from typing import Any

import torch

from kgen.autotune.accuracy import Expectation, as_tuple
from kgen.autotune.ahead import Job
from kgen.autotune.contest import describe_error
from kgen.autotune.timing import Stopwatch
from kgen.bench.peers import Run, limit, ours, peers_of
from kgen.bench.results import Case

REPEATS = 40
# A peer this many times slower than kgen keeps the timings of the first heat.
FIRST_HEAT, HOPELESS = 5, 5
# Peers are held to a looser standard than kgen: only a plainly wrong one is left out.
PEER_SLACK = 8
HOST_CALLS, HOST_REPEATS = 300, 31


def measure(job: Job) -> Case:
    variant = job.tune().candidate.variant
    task = job.task()
    args, stopwatch = task.random_arguments(), Stopwatch(task.device)
    kgen = ours(job.operator, args)
    if fault := _fault(job, args, kgen()):
        raise RuntimeError(f"kgen's {job.operator.name} is wrong on {job.workload}: {fault}")
    peers, notes = _working_peers(job, args)
    limit_name, limit_run = limit(job.operator, args)
    limit_run()

    runs = {"kgen": kgen, limit_name: limit_run, **peers}
    timings = stopwatch.sample(runs, FIRST_HEAT if stopwatch.on_gpu else 1)
    if stopwatch.on_gpu:
        close = {name: run for name, run in runs.items() if min(timings[name]) < HOPELESS * min(timings["kgen"])}
        timings |= stopwatch.sample(close, REPEATS)
    medians = {name: median(samples) for name, samples in timings.items()}
    return Case(
        operator=job.operator.name,
        workload=str(job.workload),
        input_bytes=args[0].nbytes,
        variant=variant,
        kgen=medians.pop("kgen"),
        limit_name=limit_name,
        limit=medians.pop(limit_name),
        peers=medians,
        notes=notes,
        extra_bytes=_extra_bytes(kgen) if stopwatch.on_gpu else 0,
    )


def host_times(job: Job) -> dict[str, float]:
    """Microseconds that the host spends on a call, on an input so small that the GPU keeps up."""
    args = job.task().random_arguments()
    runs: Mapping[str, Run] = {"kgen": ours(job.operator, args), **_working_peers(job, args)[0]}
    runs["kgen"]()
    timings: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(HOST_REPEATS):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                run()
            timings[name].append((time.perf_counter() - start) / HOST_CALLS * 1e6)
    return {name: median(samples) for name, samples in timings.items()}


def _working_peers(job: Job, args: list[Any]) -> tuple[dict[str, Run], dict[str, str]]:
    runs, notes = {}, {}
    for name, peer in peers_of(job.operator).items():
        try:
            if not peer.is_installed:
                notes[name] = "absent"
            elif (run := peer.prepare(*args)) is None:
                notes[name] = "unsupported"
            elif fault := _fault(job, args, run(), PEER_SLACK):
                notes[name] = f"wrong: {fault}"
            else:
                runs[name] = run
        except Exception as error:
            notes[name] = f"failed: {describe_error(error)}"
    return runs, notes


def _fault(job: Job, args: list[Any], result: Any, slack: float = 1) -> str | None:
    parts = job.operator.sample(args, as_tuple(result))
    faults = (Expectation(job.operator.reference, part).fault(outputs, slack) for part, outputs in parts)
    return next(filter(None, faults), None)


def _extra_bytes(run: Run) -> int:
    torch.cuda.reset_peak_memory_stats()
    outputs = run()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del outputs
    return extra
