"""Compiles and loads winners before traffic comes. It never times anything."""

import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kgen import modes
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.autotune.operators.operator import declared
from kgen.autotune.operators.registry import operator_of_record
from kgen.autotune.tuner import database
from kgen.autotune.tuner.contest import describe_error
from kgen.autotune.tuner.siblings import load_for_siblings
from kgen.cache.records import Record
from kgen.runtime import compiler
from kgen.runtime.device import default_device, goes_to_torch, identify, made_current, same_generation
from kgen.runtime.threads import submit


def warmup(workload: str | os.PathLike[str] | None = None) -> int:
    """Compiles and loads kernels for the current GPU, and says for how many buckets.

    Args:
        workload: A workload file, whose buckets get their winners or else their guesses. By default, every bucket that
            has a record from a GPU of this generation.
    """
    if workload is None:
        return warm(recorded_jobs(database.everything()))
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
    if unknown:
        message = (
            f"kgen does not warm up {', '.join(sorted(unknown))}: import the module first, or name it with --import"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return [*jobs.values()]


def warm(jobs: Sequence[Job]) -> int:
    device = default_device()
    if goes_to_torch(device):
        return 0

    def load(job: Job) -> str | None:
        try:
            with modes.warming(), made_current(device):
                task = job.task(device)
                load_for_siblings(task, job.operator._selector.choose(task).candidate)
        except Exception as error:
            return f"{job.operator.name} {job.workload}: {describe_error(error)}"
        return None

    modes.forget_guesses()  # records may have come since
    compiler.wait_for_triton()
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "kgen-warm")
    try:
        faults = [fault for attempt in [submit(pool, load, job) for job in jobs] if (fault := attempt.result())]
    finally:
        pool.shutdown(cancel_futures=True)  # on Ctrl-C
    if faults:
        warnings.warn(
            f"kgen could not warm up {len(faults)} buckets, such as {faults[0]}", RuntimeWarning, stacklevel=1
        )
    return len(jobs) - len(faults)
