"""Runs a benchmark: compiles on all cores, and then measures on a quiet GPU."""

import importlib.metadata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from kgen.autotune import Workload
from kgen.autotune.ahead import Job, in_processes, precompile, worth_processes
from kgen.autotune.compat import INTERPRETING
from kgen.autotune.device import default_device, identify
from kgen.bench.measure import host_times, measure
from kgen.bench.peers import peers_of
from kgen.bench.results import Report, summarise
from kgen.ops.registry import operator_named

HOST_WORKLOAD = Workload((8, 128), torch.float32)
# What a warming process may take: its CUDA context, and several tensors of the largest input's size.
CONTEXT_BYTES, TENSORS_PER_PROCESS = 1 << 30, 3

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Shows progress through so many steps, under a label."""


def run_benchmark(jobs: Sequence[Job], track: Track) -> Report:
    operators = dict.fromkeys(job.operator for job in jobs)
    host_jobs = [] if INTERPRETING else [Job(operator, HOST_WORKLOAD) for operator in operators]
    untuned = [job for job in (*jobs, *host_jobs) if not job.is_tuned()]
    list(track(precompile(untuned, operator_named), len(untuned), "Compiling kgen"))
    list(track(_warm_peers(jobs), len(jobs), "Compiling peers"))
    cases = [measure(job) for job in track(jobs, len(jobs), "Measuring")]
    packages = ["torch", "triton", *(peer.package for operator in operators for peer in peers_of(operator).values())]
    return Report(
        gpu=identify(default_device()).name,
        versions=_versions(packages),
        cases=cases,
        summaries=summarise(cases),
        host_microseconds={job.operator.name: host_times(job) for job in host_jobs},
    )


def _versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _warm_peers(jobs: Sequence[Job]) -> Iterator[None]:
    """Only a head start: a peer that fails here fails again when it is measured, and is reported then."""
    if not worth_processes(jobs):
        return
    largest = max(torch.Size(job.workload.shape).numel() * job.workload.dtype.itemsize for job in jobs)
    that_fit = torch.cuda.mem_get_info()[0] // (CONTEXT_BYTES + TENSORS_PER_PROCESS * largest)
    yield from in_processes(_warm, jobs, at_most=that_fit)


def _warm(name: str, workload: Workload) -> None:
    from torch._inductor import config

    config.compile_threads = 1  # this process is already one of many
    job = Job(operator_named(name), workload)
    args = job.task().random_arguments()
    for peer in peers_of(job.operator).values():
        with suppress(Exception):
            if peer.compiles_ahead and peer.is_installed and (run := peer.prepare(*args)):
                run()
    del args
    torch.cuda.empty_cache()
