"""Makes a task's record. It touches no database, so a worker on another machine can do it too."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

import torch

from kgen import modes
from kgen.autotune.tuner.candidates import Candidate, Name
from kgen.autotune.tuner.contest import Monitor, NoWinner, hold_contest, load_error, ranked
from kgen.autotune.tuner.hints import hints_for
from kgen.autotune.tuner.task import Task
from kgen.cache.records import Origin, Record, Trial


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """For references, which must not be sent back to kgen."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), modes.taking("torch"):
        yield


def make_record(
    task: Task,
    stored: Sequence[Record],
    *,
    in_a_hurry: bool,
    monitor: Monitor | None = None,
    trials_of: Callable[[Record], Sequence[Trial]] | None = None,
) -> tuple[Record, list[Trial]]:
    """`in_a_hurry`, this GPU's winner under another Triton or source is only checked, if `kgen tune` can redo it.

    With `trials_of`, a record from another list of candidates spares those that lost in it their timing.
    """
    key, arena = task.key, task.stand_in()
    hints = [(record, candidate.name) for record, candidate in hints_for(task, stored) if record.key.sizes == key.sizes]
    proven = [name for record, name in hints if (record.key.gpu, record.key.candidates) == (key.gpu, key.candidates)]
    pinned = _pinned(task, stored)
    trials: list[Trial] = []
    with plain_torch(task.device):
        if in_a_hurry and proven and task.as_json() and not pinned:
            with suppress(NoWinner):
                trials = hold_contest(arena, proven[:1], monitor, 1)
        origin: Origin = "hint" if trials else "contest"
        if not trials and trials_of:
            with suppress(NoWinner):
                trials = _against_the_new(arena, _earlier_trials(task, stored, trials_of), pinned, monitor)
        trials = trials or hold_contest(arena, [*pinned, *(name for _, name in hints)], monitor)
    best, now = trials[0], datetime.now(UTC).isoformat(timespec="seconds")
    if kept := next((trial for trial in trials if trial.name in pinned and trial.microseconds is not None), None):
        best, origin = kept, "pinned"
    winner = best.variant, best.config, best.microseconds or 0.0
    return Record(key, *winner, task.summary(), now, arguments=task.as_json(), origin=origin), trials


def _against_the_new(task: Task, earlier: list[Trial], pinned: list[Name], monitor: Monitor | None) -> list[Trial]:
    """The best of the earlier trials meets the candidates that have none. The others stand as they were."""
    if not earlier:
        return []
    defenders = [earlier[0].name, *pinned]
    excused = {trial.name: trial for trial in earlier if trial.name not in defenders}
    return ranked([*hold_contest(task, defenders, monitor, None, excused), *excused.values()])


def _newest(records: Iterable[Record]) -> Record | None:
    return max(records, key=lambda record: (record.tuned_at, record.id or 0), default=None)


def _pinned(task: Task, stored: Sequence[Record]) -> list[Name]:
    """A pin outlasts a change of Triton, of the source or of the list, while its config is a candidate."""
    last = _newest(record for record in stored if record.key[:5] == task.key[:5])
    candidate = last and last.origin == "pinned" and task.find(last.variant, last.config)
    return [candidate.name] if candidate else []


def _earlier_trials(
    task: Task, stored: Sequence[Record], trials_of: Callable[[Record], Sequence[Trial]]
) -> list[Trial]:
    """Of the last record whose key differs in the candidates alone, those that are candidates still, the best first."""
    last = _newest(record for record in stored if record.key._replace(candidates=task.key.candidates) == task.key)
    return [
        replace(trial, config=candidate.config, note=trial.note or "in an earlier contest")
        for trial in (trials_of(last) if last else ())
        if trial.status != "failed" and (candidate := task.find(trial.variant, trial.config))
    ]


def adopt(task: Task, record: Record) -> Candidate | None:
    """The record's winner, loaded, unless the code does not declare it or it no longer compiles."""
    candidate = task.find(record.variant, record.config)
    return candidate if candidate and load_error(candidate) is None else None
