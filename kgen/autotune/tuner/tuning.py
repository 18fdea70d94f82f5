"""Makes a task's record. It touches no database, so a worker on another machine can do it too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import torch

from kgen import modes
from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.contest import Monitor, NoWinner, hold_contest, load_error
from kgen.autotune.tuner.hints import hints_for
from kgen.autotune.tuner.task import Task
from kgen.cache.records import Origin, Record, Trial


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """For references, which must not be sent back to kgen."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), modes.taking("torch"):
        yield


def make_record(
    task: Task, stored: Iterable[Record], *, in_a_hurry: bool, monitor: Monitor | None = None
) -> tuple[Record, list[Trial]]:
    """`in_a_hurry`, this GPU's winner under another Triton or source is only checked, if `kgen tune` can redo it."""
    key, arena = task.key, task.stand_in()
    hints = [(record, candidate.name) for record, candidate in hints_for(task, stored) if record.key.sizes == key.sizes]
    proven = [name for record, name in hints if (record.key.gpu, record.key.candidates) == (key.gpu, key.candidates)]
    trials: list[Trial] = []
    with plain_torch(task.device):
        if in_a_hurry and proven and task.as_json():
            with suppress(NoWinner):
                trials = hold_contest(arena, proven[:1], monitor, 1)
        origin: Origin = "hint" if trials else "contest"
        trials = trials or hold_contest(arena, [name for _, name in hints], monitor)
    best, now = trials[0], datetime.now(UTC).isoformat(timespec="seconds")
    winner = best.variant, best.config, best.microseconds or 0.0
    return Record(key, *winner, task.summary(), now, arguments=task.as_json(), origin=origin), trials


def adopt(task: Task, record: Record) -> Candidate | None:
    """The record's winner, loaded, unless the code does not declare it or it no longer compiles."""
    candidate = task.find(record.variant, record.config)
    return candidate if candidate and load_error(candidate) is None else None
