"""Runs a benchmark: compiles on all cores, and then measures on a quiet GPU."""

import importlib.metadata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kgen.autotune import Operator, Workload
from kgen.autotune.operators.jobs import Job, in_processes, precompile, worth_processes
from kgen.autotune.operators.registry import portable_finder
from kgen.bench import (
    attention,
    cross_entropy,
    flex_attention,
    fused,
    linear_cross_entropy,
    pair_attention,
    quantize_float8,
    rms_norm,
    sample,
    softmax,
    varlen_attention,
)
from kgen.bench.benchmark import Benchmark, default_benchmark
from kgen.bench.measure import host_times, measure
from kgen.bench.results import PATCHED, Results, summarise
from kgen.fusion.operator import FusedOperator
from kgen.runtime.compat import INTERPRETING
from kgen.runtime.device import default_device, identify

_ATTENTIONS = attention, varlen_attention, flex_attention, pair_attention
_FAMILIES = softmax, cross_entropy, linear_cross_entropy, *_ATTENTIONS, rms_norm, quantize_float8, sample
BENCHMARKS = {name: benchmark for family in _FAMILIES for name, benchmark in family.BENCHMARKS.items()}
# What a warming process may take: its CUDA context, and several tensors of the largest input's size.
CONTEXT_BYTES, TENSORS_PER_PROCESS = 1 << 30, 3

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Shows progress through so many steps, under a label."""


def benchmark_of(operator: Operator) -> Benchmark:
    if isinstance(operator, FusedOperator):
        return fused.benchmark_of(operator)
    return BENCHMARKS.get(operator.name) or default_benchmark(operator)


def run_benchmark(jobs: Sequence[Job], track: Track, *, suites: Collection[str] = ()) -> Results:
    """`suites` names the benchmarks of whole models to run too."""
    operators = dict.fromkeys(job.operator for job in jobs)
    host_jobs = [Job(one, work) for one in operators if not INTERPRETING and (work := benchmark_of(one).host_workload)]
    opted_in = filter(None, (benchmark_of(job.operator).opted_in(job) for job in jobs))
    untuned = [job for job in (*jobs, *opted_in, *host_jobs) if not job.is_tuned()]
    list(track(precompile(untuned, portable_finder()), len(untuned), "Compiling kgen"))
    jobs, host_jobs = ([job for job in own if benchmark_of(job.operator).is_timed] for own in (jobs, host_jobs))
    cold = [
        job
        for job in (*jobs, *host_jobs)
        if any(one.compiles_ahead for one in benchmark_of(job.operator).peers.values())
    ]
    list(track(_warm_peers(cold), len(cold), "Compiling peers"))
    cases = [measure(job, benchmark_of(job.operator)) for job in track(jobs, len(jobs), "Measuring")]
    packages = [
        "torch",
        "triton",
        *(
            peer.distribution or peer.package
            for operator in operators
            for peer in benchmark_of(operator).peers.values()
        ),
    ]
    report = Results(
        gpu=identify(default_device()).name,
        versions=_versions(packages),
        cases=cases,
        summaries=summarise(cases),
        host_microseconds={job.operator.name: host_times(job, benchmark_of(job.operator)) for job in host_jobs},
    )
    if not suites:
        return report
    from kgen.bench import generation, models, training

    if "generate" in suites:  # first, so that no other model has run its lengths
        report = replace(report, generate=generation.measure())
    if "models" in suites:
        timed = [models.measure(*case) for case in track(models.CASES.items(), len(models.CASES), "Running models")]
        report = replace(report, models=timed, losses=models.loss_curves())
    if "training" in suites:
        trained = [training.measure(name) for name in track(training.MODELS, len(training.MODELS), "Training models")]
        curves = {} if PATCHED in trained[0].notes else training.loss_curves()
        report = replace(report, training=trained, patched_losses=curves)
    return replace(report, versions=_versions([*packages, "transformers", *["liger_kernel"] * ("training" in suites)]))


def _versions(packages: Iterable[str]) -> dict[str, str]:
    versions, distributions = {}, importlib.metadata.packages_distributions()
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(distributions.get(package, [package])[0])
    return versions


def _warm_peers(jobs: Sequence[Job]) -> Iterator[None]:
    """Only a head start: a peer that fails here fails again when it is measured, and is reported then."""
    if not worth_processes(jobs):
        return
    largest = max(tensor.numel() * tensor.element_size() for tensor in map(Job.largest_tensor, jobs))
    that_fit = torch.cuda.mem_get_info()[0] // (CONTEXT_BYTES + TENSORS_PER_PROCESS * largest)
    yield from in_processes(partial(_warm, portable_finder()), jobs, at_most=that_fit)


def _warm(find_operator: Callable[[str], Operator], name: str, workload: Workload) -> None:
    from torch._inductor import config

    config.compile_threads = 1  # this process is already one of many
    job = Job(find_operator(name), workload)
    args = benchmark_of(job.operator).arguments(job)
    for peer in benchmark_of(job.operator).peers.values():
        with suppress(Exception):
            if peer.compiles_ahead and peer.is_installed and (run := peer.prepare(*args)):
                run()
    del args
    torch.cuda.empty_cache()
