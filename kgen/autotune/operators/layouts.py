"""Checks a bucket's winner on each new kind of layout.

A bucket is tuned on one input. If an operator's `describe` leaves the strides out of the bucket, then a kernel that
ignores them would go on to serve a transposed input, and be wrong.
"""

import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch

from kgen import modes
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.contest import NoWinner, fault_of, load_error
from kgen.autotune.tuner.selection import Choice
from kgen.autotune.tuner.tuning import plain_torch
from kgen.runtime.buffer import Buffer
from kgen.runtime.cache import BoundedCache
from kgen.runtime.device import is_capturing
from kgen.runtime.serial import from_json


class CheckedLayouts:
    def __init__(self) -> None:
        self._right: BoundedCache[tuple[str, str]] = BoundedCache()
        """For a winner on a kind of layout, the candidate to run: that one, unless it was wrong."""
        self._has_warned = False

    def checked(self, task: OperatorTask, choice: Choice) -> Choice:
        kind = kind_of(task.args)
        key = task.bucket, task.device, choice.candidate.name, kind
        if choice.just_tuned or kind == _kind_in_record(choice):
            self._right.remember(key, choice.candidate.name)
        if key not in self._right and (obstacle := self._check(task, choice.candidate, key)):
            if choice.record is not None or any(kind):  # a guess on plain tensors is logged as a miss already
                self._warn(task, obstacle)
            return choice._replace(settled=choice.settled and not is_capturing(task.device))
        if self._right[key] == choice.candidate.name:
            return choice
        return choice._replace(candidate=task.find(*self._right[key]) or _first_right(task, task.candidates))

    def _check(self, task: OperatorTask, winner: Candidate, key: Hashable) -> str | None:
        """What kept it from checking, if anything did."""
        if is_capturing(task.device):
            return "a CUDA graph is being captured"
        if (mode := modes.current()) != "tune":
            return f"the mode is {mode}"
        try:
            others = (candidate for candidate in task.candidates if candidate.name != winner.name)
            self._right.remember(key, _first_right(task, [winner, *others]).name)
        except torch.OutOfMemoryError:
            return "there is no memory for that"
        return None

    def _warn(self, task: OperatorTask, obstacle: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"kgen has not checked {task.bucket.operator} on tensors laid out as {task.summary()}, since "
                f"{obstacle}. Name the strides in the Problem's `layout`, so that they are tuned and checked ahead."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def kind_of(args: Sequence[Any]) -> tuple[Hashable, ...]:
    """For each tensor, all that a kernel could take for granted. It is None for a contiguous, aligned one."""
    return tuple([_kind_of(value) for value in args if isinstance(value, Buffer)])


def _kind_of(buffer: Buffer) -> Hashable:
    steps, end = [], 1
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(buffer.stride()) if buffer.shape[dim] > 1):
        step = "expanded" if not stride else "dense" if stride == end else "gap" if stride > end else "overlap"
        steps.append((dim - buffer.ndim, step, step != "dense" and stride % 16 == 0))
        end = stride * buffer.shape[dim] or end
    is_contiguous = all(step == "dense" for _, step, _ in steps) and steps == sorted(steps, reverse=True)
    return None if is_contiguous and not buffer.misalignment else (*steps, bool(buffer.misalignment))


def _kind_in_record(choice: Choice) -> Hashable:
    with suppress(ValueError):
        return choice.record and kind_of(from_json(choice.record.arguments))
    return None


def _first_right(task: OperatorTask, candidates: Sequence[Candidate]) -> Candidate:
    arena, notes = task.stand_in(), ""
    with plain_torch(task.device):
        for candidate in candidates:
            same = arena.find(*candidate.name) or candidate
            if not (fault := load_error(same) or fault_of(arena, same)):
                return candidate
            notes += f"\n  {candidate.variant} {candidate.config}: {fault}"
    raise NoWinner(f"no candidate of {task.bucket.operator} works on {task.summary()}:{notes}")
