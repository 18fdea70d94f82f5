"""Chooses a task's candidate: from memory, from the database, or by a contest."""

import os
import threading
import warnings
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import torch
from triton import Config

from kgen.autotune import compat, database
from kgen.autotune.candidates import Candidate, candidate_with
from kgen.autotune.contest import hold_contest, load_error
from kgen.autotune.device import Gpu, identify, is_capturing
from kgen.autotune.signature import remember
from kgen.autotune.task import Task
from kgen.cache.records import Bucket, Record

# One contest at a time: two would spoil each other's timings.
_contest_lock = threading.RLock()


def _renew_lock() -> None:
    global _contest_lock
    _contest_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    record: Record | None = None
    settled: bool = True
    """False for a guess that a later call should improve on."""
    just_tuned: bool = False


class Winner(NamedTuple):
    variant: str
    configs: tuple[Config, ...]
    record: Record | None


class Selector:
    """Keeps the winners of one kernel or operator. Its methods are called with the task's device current."""

    def __init__(self) -> None:
        self._winners: dict[tuple[Bucket, Gpu], Winner] = {}

    def choose(self, task: Task, *, must_tune: bool = False) -> Choice:
        """With `must_tune`, running out of memory is an error, and not a reason to guess."""
        if compat.deterministic():
            return Choice(_first_that_loads(task))
        if (choice := self.recall(task)) and load_error(choice.candidate) is None:
            return choice
        if len(task.candidates) == 1 and not task.has_reference:
            return self._keep(task, Choice(task.candidates[0]))
        with _contest_lock:
            if (choice := self.recall(task)) and load_error(choice.candidate) is None:
                return choice  # another thread has just tuned it
            compat.start_triton()
            record = database.find(task.key)
            compat.wait_for_triton()
            if record and (choice := _adopt(task, record)):
                return self._keep(task, choice)
            if is_capturing(task.device):
                return Choice(_first_that_loads(task), settled=False)
            try:
                return self.tune(task, overwrite=record is not None)
            except torch.OutOfMemoryError:
                if must_tune:
                    raise
                message = f"kgen has no memory to tune {task.bucket.operator} on {task.summary()}, and runs it untuned"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return self._keep(task, Choice(_first_that_loads(task)))

    def recall(self, task: Task) -> Choice | None:
        """The bucket's winner from memory, if this call is offered it."""
        winner = self._winners.get((task.bucket, identify(task.device)))
        if winner is None or (walk := task.walk(winner.variant)) is None:
            return None
        candidate = candidate_with(winner.variant, walk, winner.configs)
        return Choice(candidate, winner.record) if candidate else None

    def tune(self, task: Task, *, overwrite: bool) -> Choice:
        with _contest_lock, torch.no_grad(), torch.autocast(task.device.type, enabled=False):
            trials = hold_contest(task.stand_in())
        best, now = trials[0], datetime.now(UTC).isoformat(timespec="seconds")
        ours = Record(task.key, best.variant, best.config, best.microseconds or 0.0, task.summary(), now)
        # If another process stored a winner meanwhile, take that one, so that all agree.
        standing = database.save(ours, trials, overwrite=overwrite)
        choice = _adopt(task, standing) or _adopt(task, ours) or Choice(_first_that_loads(task))
        return self._keep(task, Choice(choice.candidate, choice.record, just_tuned=True))

    def _keep(self, task: Task, choice: Choice) -> Choice:
        winner = Winner(choice.candidate.variant, choice.candidate.configs, choice.record)
        remember(self._winners, (task.bucket, identify(task.device)), winner)
        return choice


def _adopt(task: Task, record: Record) -> Choice | None:
    candidate = task.find(record.variant, record.config)
    return Choice(candidate, record) if candidate and load_error(candidate) is None else None


def _first_that_loads(task: Task) -> Candidate:
    for candidate in task.candidates[:-1]:
        if load_error(candidate) is None:
            return candidate
    task.candidates[-1].load()
    return task.candidates[-1]
