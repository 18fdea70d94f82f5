"""Checks and times one case."""

import gc
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.tuner.contest import describe_error
from kgen.autotune.tuner.timing import Stopwatch
from kgen.bench.benchmark import Benchmark, Judge, Run
from kgen.bench.results import Case

# Fewer, if they would take longer than this.
REPEATS, MOST_MICROSECONDS = 40, 3e6
# A peer this many times slower than kgen keeps the timings of the first heat.
FIRST_HEAT, HOPELESS = 5, 5
# Peers are held to a looser standard than kgen: only a plainly wrong one is left out.
PEER_SLACK = 8
HOST_CALLS, HOST_SECONDS, HOST_REPEATS = 300, 0.01, 31
OPT_IN = "kgen, opted in"


def measure(job: Job, benchmark: Benchmark) -> Case:
    # Tuning comes first, while its tensors have the memory to themselves.
    jobs = {"kgen": job} | ({OPT_IN: opted_in} if (opted_in := benchmark.opted_in(job)) else {})
    variants = {name: one.tune().candidate.variant for name, one in jobs.items()}
    args, stopwatch = benchmark.arguments(job), Stopwatch(job.task().device)
    if isinstance(job.workload, Workload):
        benchmark.condition(job.workload, *args)
    ours, judge = {"kgen": benchmark.ours(*args)}, benchmark.judge(*args)
    if opted_in:
        pairs = zip(args, opted_in.task().args, strict=True)
        ours[OPT_IN] = benchmark.ours(*(arg if torch.is_tensor(arg) else other for arg, other in pairs))
    our_errors = {name: _checked(jobs[name], run, judge) for name, run in ours.items()}
    peers, notes, errors = _working_peers(benchmark, judge, args)
    limit_name, limit_run = benchmark.limit(*args)
    limit_run()
    medians = _medians(stopwatch, {**ours, limit_name: limit_run, **peers})

    def case_of(name: str) -> Case:
        workload = jobs[name].workload
        return Case(
            operator=benchmark.group or job.operator.name,
            topic=benchmark.topic(workload) if isinstance(workload, Workload) else "",
            workload=f"{_function_of(job)} {workload}" if benchmark.group else str(workload),
            input_bytes=next(arg.nbytes for arg in args if torch.is_tensor(arg)),
            variant=variants[name],
            kgen=medians[name],
            limit_name=limit_name,
            limit=medians[limit_name],
            peers={peer: medians[peer] for peer in peers},
            notes=notes,
            errors={"kgen": our_errors[name], **errors} if our_errors[name] else {},
            extra_bytes=_memory(ours[name]).extra if stopwatch.on_gpu else 0,
            peak_bytes=_peaks(benchmark.inputs(*args), {"kgen": ours[name], **peers})
            if stopwatch.on_gpu and benchmark.inputs
            else {},
        )

    if not opted_in or not isinstance(job.workload, Workload):
        return case_of("kgen")
    setting = " ".join(f"{name}={value}" for name, value in benchmark.opt_in(job.workload).items())
    return replace(case_of("kgen"), opt_in=replace(case_of(OPT_IN), setting=setting))


def _checked(job: Job, run: Run, judge: Judge) -> dict[str, float]:
    """Gives kgen's errors."""
    if (verdict := judge(run(), 1)).fault:
        raise RuntimeError(f"kgen's {job.operator.name} is wrong on {job.workload}: {verdict.fault}")
    return dict(verdict.errors)


def _medians(stopwatch: Stopwatch, runs: Mapping[str, Run]) -> dict[str, float]:
    timings = stopwatch.sample(runs, FIRST_HEAT if stopwatch.on_gpu else 1)
    if stopwatch.on_gpu:
        close = {name: run for name, run in runs.items() if min(timings[name]) < HOPELESS * min(timings["kgen"])}
        that_fit = int(MOST_MICROSECONDS / sum(min(timings[name]) for name in close))
        timings |= stopwatch.sample(close, max(FIRST_HEAT, min(REPEATS, that_fit)))
    return {name: median(samples) for name, samples in timings.items()}


def _function_of(job: Job) -> str:
    return job.operator.name.removesuffix(".backward").rpartition(".")[2]


def host_times(job: Job, benchmark: Benchmark) -> dict[str, float]:
    """Microseconds that the host spends on a call, on an input so small that the GPU keeps up."""
    args = benchmark.arguments(job)
    runs: Mapping[str, Run] = {
        "kgen": benchmark.ours(*args),
        **_working_peers(benchmark, benchmark.judge(*args), args)[0],
    }
    runs["kgen"]()
    return time_on_host(runs)


def time_on_host(runs: Mapping[str, Run]) -> dict[str, float]:
    timings: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(HOST_REPEATS):
        for name, run in runs.items():
            torch.cuda.synchronize()
            calls = min(HOST_CALLS, 1 + int(HOST_SECONDS * 1e6 / timings[name][-1])) if timings[name] else 10
            start = time.perf_counter()
            for _ in range(calls):
                run()
            timings[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: median(samples) for name, samples in timings.items()}


def _working_peers(
    benchmark: Benchmark, judge: Judge, args: Sequence[Any]
) -> tuple[dict[str, Run], dict[str, str], dict[str, dict[str, float]]]:
    runs, notes, errors = {}, {}, {}
    for name, peer in benchmark.peers.items():
        try:
            if not peer.is_installed:
                notes[name] = "absent"
            elif (run := peer.prepare(*args)) is None:
                notes[name] = "unsupported"
            elif (verdict := judge(run(), PEER_SLACK)).fault:
                notes[name] = f"wrong: {verdict.fault}"
            else:
                runs[name], errors[name] = run, dict(verdict.errors)
        except torch.OutOfMemoryError:
            notes[name] = "out of memory"
        except Exception as error:
            notes[name] = f"failed: {describe_error(error)}"
    return runs, notes, errors


class _Memory(NamedTuple):
    results: int
    extra: int


def _memory(run: Run) -> _Memory:
    gc.collect()  # an earlier run's tensors, if freed during this one, would hide as much of its memory
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), run()
    after = torch.cuda.memory_allocated()
    del results
    return _Memory(after - before, torch.cuda.max_memory_allocated() - after)


def _peaks(tensors: Sequence[Any], runs: Mapping[str, Run]) -> dict[str, int]:
    """Each counts the inputs. `least` is those and the results alone."""
    inputs = sum(tensor.nbytes for tensor in tensors if torch.is_tensor(tensor))
    used = {name: _memory(run) for name, run in runs.items()}
    return {"least": inputs + used["kgen"].results} | {name: inputs + sum(memory) for name, memory in used.items()}
