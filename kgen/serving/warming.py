"""Compiles and loads winners before traffic comes. It never times anything."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from kgen import modes
from kgen.autotune.decorators.autotuner import Autotuner
from kgen.autotune.decorators.call_log import decides, source_of, stored_call
from kgen.autotune.decorators.layers import Layer, live_layers
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.autotune.operators.operator import declared
from kgen.autotune.operators.registry import operator_of_record
from kgen.autotune.tuner import database
from kgen.autotune.tuner.contest import describe_error
from kgen.autotune.tuner.siblings import load_for_siblings
from kgen.cache.records import Record, Specialisation
from kgen.runtime import compiler
from kgen.runtime.device import default_device, goes_to_torch, identify, made_current, same_generation
from kgen.runtime.threads import compile_jobs, submit


def warmup(workload: str | os.PathLike[str] | None = None) -> int:
    """Compiles and loads kernels for the current GPU, and says for how many buckets.

    Args:
        workload: A workload file, whose buckets get their winners or else their guesses. By default, every bucket that
            has a record from a GPU of this generation, and every specialisation of a decorated kernel on one.
    """
    if workload is None:
        return warm([*recorded_jobs(database.everything()), *recorded_launches(database.specialisations())])
    from kgen.serving.workload_file import read_workloads

    return warm(read_workloads(Path(workload)))


def recorded_jobs(stored: Iterable[Record]) -> list[Job]:
    gpu = identify(default_device())
    jobs, unknown = {}, set()
    for record in stored:
        if record.arguments and same_generation(record.key.capability, gpu.capability):
            if operator := operator_of_record(name := record.key.operator) or declared.get(name):
                bucket = record.key[:4], operator.takes_code and record.key.source
                jobs[bucket] = Job(operator, StoredCall(record.arguments, record.tuned_on))
            else:
                unknown.add(name)
    _warn_of_unknown(unknown)
    return [*jobs.values()]


class KernelJob(NamedTuple):
    """A decorated kernel's specialisation, and each layer that may have noted it."""

    layers: Sequence[Layer]
    call: Specialisation


def recorded_launches(stored: Iterable[Specialisation]) -> list[KernelJob]:
    """Those of a kernel that has been edited since are passed over."""
    gpu, by_name = identify(default_device()), defaultdict(list)
    for layer in list(live_layers):
        if decides(layer):
            by_name[layer.__name__].append(layer)
    calls = {(one.source, one.digest): one for one in stored if same_generation(one.capability, gpu.capability)}
    _warn_of_unknown({call.operator for call in calls.values()} - by_name.keys())
    source = cache(source_of)
    launches = (
        KernelJob([layer for layer in by_name[call.operator] if source(layer) == call.source], call)
        for call in calls.values()
    )
    return [launch for launch in launches if launch.layers]


def _warn_of_unknown(names: set[str]) -> None:
    if names:
        message = f"kgen does not warm up {', '.join(sorted(names))}: import the module first, or name it with --import"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def warm(jobs: Sequence[Job | KernelJob]) -> int:
    device = default_device()
    if goes_to_torch(device):
        return 0

    def load(job: Job | KernelJob) -> str | None:
        with modes.warming(), made_current(device):
            return _load_job(job, device) if isinstance(job, Job) else _load_launch(job, device)

    modes.forget_guesses()  # records may have come since
    compiler.wait_for_triton()
    pool = ThreadPoolExecutor(compile_jobs(), "kgen-warm")
    try:
        faults = [fault for attempt in [submit(pool, load, job) for job in jobs] if (fault := attempt.result())]
    finally:
        pool.shutdown(cancel_futures=True)  # on Ctrl-C
    if faults:
        warnings.warn(
            f"kgen could not warm up {len(faults)} buckets, such as {faults[0]}", RuntimeWarning, stacklevel=1
        )
    return len(jobs) - len(faults)


def _load_job(job: Job, device: torch.device) -> str | None:
    """Says what went wrong, if anything."""
    try:
        task = job.task(device)
        load_for_siblings(task, job.operator._selector_of_calls().choose(task).candidate)
    except Exception as error:
        return f"{job.operator.name} {job.workload}: {describe_error(error)}"
    return None


def _load_launch(launch: KernelJob, device: torch.device) -> str | None:
    faults = []
    for layer in launch.layers:
        try:
            call, arrival = stored_call(layer, launch.call.arguments, device)
            if arrival and isinstance(layer, Autotuner):
                task = layer._task(call, arrival)
                load_for_siblings(task, winner := layer._selector.choose(task).candidate)
                (call,) = winner.calls
            call.load()
        except Exception as error:
            faults.append(f"{launch.call.operator}: {describe_error(error)}")
    return faults[0] if len(faults) == len(launch.layers) else None
