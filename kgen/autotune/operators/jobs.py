"""Tunes many workloads ahead of time."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kgen.autotune.operators.declaration import Workload
from kgen.autotune.operators.operator import Operator, declared
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner import database
from kgen.autotune.tuner.selection import Choice
from kgen.runtime import compat, compiler
from kgen.runtime.buffer import Buffer
from kgen.runtime.device import default_device
from kgen.runtime.serial import from_json
from kgen.runtime.threads import compile_jobs, end_with_parent

# Starting the processes takes seconds. Fewer jobs than this compile sooner on the tuner's own threads.
FEWEST_JOBS_FOR_PROCESSES = 5
MOST_PROCESSES = 32
TIME_LIMIT_SECONDS = 600


@dataclass(frozen=True)
class StoredCall:
    """A call as a record or a miss has it."""

    arguments: str
    summary: str

    def __str__(self) -> str:
        return self.summary


@dataclass(frozen=True)
class Job:
    operator: Operator
    workload: Workload | StoredCall

    def task(self, device: torch.device | None = None) -> OperatorTask:
        return OperatorTask(self.operator, self._arguments(), device or default_device())

    def largest_tensor(self) -> Buffer:
        task = self.task()
        buffers = [value for value in task.args if isinstance(value, Buffer)]
        return max([*buffers, *task.problem.outputs], key=Buffer.numel)

    def is_tuned(self, *, by_contest: bool = False) -> bool:
        record = database.find(self.task().key)
        return record is not None and (record.origin != "hint" or not by_contest)

    def tune(self) -> Choice:
        return self.operator._selector.choose(self.task(), must_tune=True)

    def _arguments(self) -> Sequence[Any]:
        operator, workload = self.operator, self.workload
        if isinstance(workload, StoredCall):
            return operator.completed(from_json(workload.arguments))
        # A backward operator may pass its options on to its forward one.
        forward = declared.get(operator.name.partition(".")[0], operator)
        known = forward.option_names() if (own := operator.option_names()) is None else own
        if known is not None and (unknown := [name for name in workload.options if name not in known]):
            choices = f"choose from {', '.join(known)}" if known else "it takes none"
            raise ValueError(f"{operator.name} has no option {unknown[0]!r}; {choices}")
        return operator.arguments(workload, **workload.options)


def worth_processes(jobs: Sequence[Job]) -> bool:
    return not compat.INTERPRETING and len(jobs) >= FEWEST_JOBS_FOR_PROCESSES


def in_processes(
    work: Callable[[str, Any], None],
    jobs: Sequence[Job],
    *,
    at_most: int = MOST_PROCESSES,
    initializer: Callable[[], None] | None = None,
    deadline: float | None = None,
    time_limit: float = TIME_LIMIT_SECONDS,
) -> Iterator[None]:
    """Calls `work(operator's name, workload)` on all cores, and yields as each call ends, whether or not it raised.

    It gives up at the `deadline`, by `time.monotonic`, or when none has ended for `time_limit` seconds.
    """
    workers = max(1, min(len(jobs), compile_jobs(), MOST_PROCESSES, at_most))
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start, (initializer,))
    pending = {pool.submit(work, job.operator.name, job.workload) for job in jobs}
    ours = set(multiprocessing.active_children()) - others
    try:
        while pending:
            seconds = time_limit if deadline is None else min(time_limit, deadline - time.monotonic())
            ended, pending = wait(pending, max(seconds, 0), FIRST_COMPLETED)
            yield from (None for _ in ended)
            if not ended or seconds <= 0:
                break
    finally:
        for process in ours if pending else ():
            process.kill()
        pool.shutdown()


def _start(initializer: Callable[[], None] | None) -> None:
    end_with_parent()
    if initializer:
        initializer()


def precompile(jobs: Sequence[Job], find_operator: Callable[[str], Operator], **limits: Any) -> Iterator[None]:
    """Fills Triton's disk cache on all cores, and yields for each job done. Threads would queue for Triton's front end.

    It is only a head start: whatever fails here is compiled again by the tuner, which says why.
    """
    if worth_processes(jobs):
        driver = compiler.CompileOnlyDriver(compat.active_driver().get_current_target())
        yield from in_processes(partial(_compile, find_operator), jobs, initializer=driver.activate, **limits)


def _compile(find_operator: Callable[[str], Operator], name: str, workload: Workload | StoredCall) -> None:
    for candidate in Job(find_operator(name), workload).task(torch.device("cpu")).candidates:
        for call in candidate.calls:
            with suppress(Exception):
                call.compile()
