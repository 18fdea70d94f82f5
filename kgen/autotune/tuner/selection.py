"""Chooses a task's candidate: from memory, from the database, by a contest or by a guess."""

import importlib
import logging
import os
import threading
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from triton import Config

from kgen import modes
from kgen.autotune.tuner import database
from kgen.autotune.tuner.candidates import Candidate, candidate_with
from kgen.autotune.tuner.contest import Monitor, load_error
from kgen.autotune.tuner.hints import hints_for
from kgen.autotune.tuner.siblings import load_for_siblings
from kgen.autotune.tuner.task import Task
from kgen.autotune.tuner.tuning import adopt, make_record
from kgen.cache.records import Bucket, Miss, Record, Trial
from kgen.runtime import compat, compiler
from kgen.runtime.cache import BoundedCache
from kgen.runtime.device import Gpu, identify, is_capturing

# One contest at a time: two would spoil each other's timings.
_contest_lock = threading.RLock()


def _renew_lock() -> None:
    global _contest_lock
    _contest_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Choice(NamedTuple):
    candidate: Candidate
    record: Record | None = None
    settled: bool = True
    """False for a guess that a later call should improve on."""
    is_new: bool = False
    """Whether it comes from the database or a contest, and not from memory."""
    trials: Sequence[Trial] = ()
    """Of a contest that this call held."""

    @property
    def just_tuned(self) -> bool:
        return bool(self.trials)


class Winner(NamedTuple):
    variant: str
    configs: tuple[Config, ...]
    record: Record | None


class _AboutToSave(Monitor):
    def meanwhile(self) -> None:
        importlib.import_module("sqlite_utils")  # a second's work, where it imports pandas


class Selector:
    """Keeps the winners of one kernel or operator. Its methods are called with the task's device current."""

    def __init__(self) -> None:
        self._winners: BoundedCache[Winner] = BoundedCache()
        self._guesses: BoundedCache[Winner] = BoundedCache()

    def choose(self, task: Task, *, must_tune: bool = False, again: bool = False) -> Choice:
        """With `must_tune`, running out of memory is an error, and not a reason to guess.

        `again` passes over a winner that there is, if tuning is allowed.
        """
        if compat.deterministic():
            return Choice(_first_that_loads(task.candidates))
        if not again and (choice := _loaded(self.recall(task))):
            return choice
        if not task.has_reference and len(task.candidates) == 1:
            return self._keep(task, Choice(task.candidates[0]))
        mode = modes.current()
        if mode != "tune" or is_capturing(task.device):
            # Without the lock: a server's other threads must not wait for this one's file or compile.
            guess = None if mode in ("strict", "warming") else self._guesses.get(_moment(task))
            choice = _loaded(_recalled(task, guess)) or self._stored(task)[0] or self._guess(task, mode)
            return choice._replace(settled=mode != "tune" or choice.record is not None)
        with _contest_lock:
            if not again and (choice := _loaded(self.recall(task))):
                return choice  # another thread has just tuned it
            choice, record = self._stored(task)
            try:
                if choice and not again:
                    return choice
                return self.tune(task, overwrite=record is not None, in_a_hurry=not must_tune)
            except torch.OutOfMemoryError:
                if must_tune:
                    raise
                message = f"kgen has no memory to tune {task.bucket.operator} on {task.summary()}, and runs it untuned"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return self._keep(task, Choice(_best_guess(task)))

    def recall(self, task: Task) -> Choice | None:
        """The bucket's winner from memory, if this call is offered it."""
        return _recalled(task, self._winners.get((task.bucket, task.code, identify(task.device))))

    def tune(self, task: Task, *, overwrite: bool, in_a_hurry: bool = False) -> Choice:
        with _contest_lock:
            ours, trials = make_record(
                task,
                database.near(task.bucket),
                in_a_hurry=in_a_hurry,
                monitor=_AboutToSave(),
                trials_of=None if overwrite else database.trials,
            )
        # If another process stored a winner meanwhile, take that one, so that all agree.
        standing = database.save(ours, trials, overwrite=overwrite)
        choice = _adopted(task, standing)
        if standing.origin == "pinned" and not choice:
            message = f"record {standing.id} is pinned to a config that {task.bucket.operator} cannot run; unpin it"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        choice = choice or _adopted(task, ours) or Choice(_first_that_loads(task.candidates))
        load_for_siblings(task, choice.candidate)
        return self._keep(task, choice._replace(trials=trials))

    def _stored(self, task: Task) -> tuple[Choice | None, Record | None]:
        """The winner of the database's record if that is usable, and the record."""
        compiler.start_triton()
        record = database.find(task.key)
        compiler.wait_for_triton()
        choice = None if record is None else _adopted(task, record)
        return choice and self._keep(task, choice), record

    def _guess(self, task: Task, mode: str) -> Choice:
        if mode == "warming":  # not remembered, or the call that it stands for would log no miss
            return Choice(_best_guess(task))
        miss = Miss(*task.bucket, task.key.gpu, task.summary(), task.as_json())
        if failure := database.last_failure():  # the record may well exist, so this is no miss
            what = f"{miss.operator} on {miss.summary} could not be looked up ({failure})"
            mend = "call again when the database can be read"
        else:
            database.log_miss(miss)
            what = f"{miss.operator} on {miss.summary} has no record for {miss.gpu}"
            mend = "run `kgen tune --misses`" if miss.arguments else "run this program once with KGEN_MODE=tune"
        if mode == "strict":
            raise modes.NotTunedError(f"{what}, and the mode is strict: {mend}")
        logging.getLogger("kgen").info("%s, so kgen guesses; to mend that, %s", what, mend)
        guess = _best_guess(task)
        self._guesses.remember(_moment(task), Winner(guess.variant, guess.configs, None))
        return Choice(guess)

    def _keep(self, task: Task, choice: Choice) -> Choice:
        winner = Winner(choice.candidate.variant, choice.candidate.configs, choice.record)
        self._winners.remember((task.bucket, task.code, identify(task.device)), winner)
        return choice


def _moment(task: Task) -> tuple[Bucket, Hashable, Gpu, int]:
    return task.bucket, task.code, identify(task.device), modes.epoch


def _recalled(task: Task, winner: Winner | None) -> Choice | None:
    if winner is None or (walk := task.walk(winner.variant)) is None:
        return None
    candidate = candidate_with(winner.variant, walk, winner.configs)
    return Choice(candidate, winner.record) if candidate else None


def _loaded(choice: Choice | None) -> Choice | None:
    return choice if choice and load_error(choice.candidate) is None else None


def _adopted(task: Task, record: Record) -> Choice | None:
    return Choice(candidate, record, is_new=True) if (candidate := adopt(task, record)) else None


def _best_guess(task: Task) -> Candidate:
    hinted = (candidate for _, candidate in hints_for(task, database.near(task.bucket)))
    return next((one for one in hinted if load_error(one) is None), None) or _first_that_loads(task.candidates)


def _first_that_loads(candidates: Sequence[Candidate]) -> Candidate:
    for candidate in candidates[:-1]:
        if load_error(candidate) is None:
            return candidate
    candidates[-1].load()
    return candidates[-1]
