"""Compiles a winner for the other lengths in its bucket, so that none of them stalls a later call."""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from typing import Any

from kgen.autotune import compat
from kgen.autotune.call import Call
from kgen.autotune.candidates import Candidate, candidate_with
from kgen.autotune.device import made_current
from kgen.autotune.kernel_task import KernelTask
from kgen.autotune.threads import submit

MOST_COMBINATIONS, MOST_BINARIES = 4096, 32


def compile_for_bucket(task: KernelTask, winner: Candidate) -> None:
    """It is only a head start: what fails here fails again, and is reported, in the call that needs it."""
    if compat.INTERPRETING:
        return
    calls = {_specialisation(winner.calls[0]): winner.calls[0]}
    for call in _other_calls(task, winner):
        calls.setdefault(_specialisation(call), call)
        if len(calls) == MOST_BINARIES:
            break

    def load(call: Call) -> None:
        with suppress(Exception), made_current(task.device):
            call.load()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "kgen-compile") as pool:
        for call in list(calls.values())[1:]:
            submit(pool, load, call)


def _other_calls(task: KernelTask, winner: Candidate) -> Iterator[Call]:
    given, constexprs = task.call.given, _constexprs(task.call)
    lengths = {
        name: _lengths_like(given[name], round_up)
        for name, round_up in task.rounding.items()
        if round_up and type(given.get(name)) is int and name not in constexprs
    }
    for values in islice(product(*lengths.values()), 1, MOST_COMBINATIONS):
        with suppress(Exception):  # a heuristic may refuse a length that does not fit the tensors
            call = replace(task.call, given=given | dict(zip(lengths, values, strict=True)), supplied={})
            for layer in task.origin.heuristics:
                call = layer._step(call)
            walk = KernelTask(task.autotuner, call, task.origin).walk(winner.variant)
            if candidate := candidate_with(winner.variant, walk, winner.configs):
                yield candidate.calls[0]


def _lengths_like(length: int, round_up: Callable[[int], Any]) -> list[int]:
    """The length, then 1 and an odd multiple of each power of two, as far as its bucket has them.

    Triton only asks whether 16 divides a length, but heuristics ask the same of their block sizes.
    """
    bucket = round_up(length)

    def in_bucket(other: int) -> bool:
        with suppress(Exception):
            return other > 0 and round_up(other) == bucket
        return False

    lengths = [length, *filter(in_bucket, [1])]
    for step in (1 << power for power in range(length.bit_length() + 2)):
        nearest = (length // step | 1) * step
        near = (nearest, nearest - 2 * step, nearest + 2 * step)
        lengths += islice((other for other in near if other != 1 and in_bucket(other)), 1)
    return list(dict.fromkeys(lengths))


def _specialisation(call: Call) -> Hashable:
    """Calls that differ only in lengths, and agree in this, share a binary."""
    constexprs = _constexprs(call)

    def kind(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(kind, value))
        if compat.is_descriptor(value):
            return tuple(value.block_shape)
        return (value == 1, value % 16 == 0, value.bit_length() > 31) if type(value) is int else type(value)

    return tuple(
        repr(value) if name in constexprs or name not in call.kernel.arg_names else kind(value)
        for name, value in call.arguments.items()
    )


def _constexprs(call: Call) -> set[str]:
    return {parameter.name for parameter in call.kernel.params if parameter.is_constexpr}
