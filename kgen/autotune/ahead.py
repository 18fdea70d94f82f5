"""Tunes many workloads ahead of time."""

import inspect
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from kgen.autotune import compat, database
from kgen.autotune.declaration import Workload
from kgen.autotune.device import default_device
from kgen.autotune.operator import Operator
from kgen.autotune.operator_task import OperatorTask
from kgen.autotune.selection import Choice

# Starting the processes takes seconds. Fewer jobs than this compile sooner on the tuner's own threads.
FEWEST_JOBS_FOR_PROCESSES = 5
MOST_PROCESSES = 32


@dataclass(frozen=True)
class Job:
    operator: Operator
    workload: Workload

    def task(self, device: torch.device | None = None) -> OperatorTask:
        operator, options = self.operator, self.workload.options
        known = list(inspect.signature(operator.arguments).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            choices = f"choose from {', '.join(known)}" if known else "it takes none"
            raise ValueError(f"{operator.name} has no option {unknown[0]!r}; {choices}")
        return OperatorTask(operator, operator.arguments(self.workload, **options), device or default_device())

    def is_tuned(self) -> bool:
        return database.find(self.task().key) is not None

    def tune(self, *, force: bool = False) -> Choice:
        """Also compiles a winner that was tuned before, so that a later process has nothing left to do."""
        task, selector = self.task(), self.operator._selector
        return selector.tune(task, overwrite=True) if force else selector.choose(task, must_tune=True)


def worth_processes(jobs: Sequence[Job]) -> bool:
    return not compat.INTERPRETING and len(jobs) >= FEWEST_JOBS_FOR_PROCESSES


def in_processes(
    work: Callable[[str, Workload], None],
    jobs: Sequence[Job],
    *,
    at_most: int = MOST_PROCESSES,
    initializer: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Calls `work(operator's name, workload)` on all cores, and yields as each call ends, whether or not it raised."""
    workers = max(1, min(len(jobs), len(os.sched_getaffinity(0)), MOST_PROCESSES, at_most))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer)
    try:
        for _ in as_completed([pool.submit(work, job.operator.name, job.workload) for job in jobs]):
            yield
    finally:
        pool.shutdown(cancel_futures=True)


def precompile(jobs: Sequence[Job], find_operator: Callable[[str], Operator]) -> Iterator[None]:
    """Fills Triton's disk cache on all cores, and yields for each job done. Threads would queue for Triton's front end.

    It is only a head start: whatever fails here is compiled again by the tuner, which says why.
    """
    if worth_processes(jobs):
        driver = compat.CompileOnlyDriver(compat.current_target())
        yield from in_processes(partial(_compile, find_operator), jobs, initializer=driver.activate)


def _compile(find_operator: Callable[[str], Operator], name: str, workload: Workload) -> None:
    for candidate in Job(find_operator(name), workload).task(torch.device("cpu")).candidates:
        for call in candidate.calls:
            with suppress(Exception):
                call.compile()
