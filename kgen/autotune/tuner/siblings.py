"""Compiles a winner for the other calls of its bucket, so that none of them stalls later.

Triton compiles again when an integer becomes 1 or a multiple of 16, and a heuristic may ask about any power of two.
"""

import contextvars
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

from kgen.autotune.tuner.candidates import Candidate, candidate_with
from kgen.autotune.tuner.contest import Monitor
from kgen.autotune.tuner.task import Task
from kgen.runtime import compat
from kgen.runtime.call import Call
from kgen.runtime.device import made_current
from kgen.runtime.signature import NoSignature
from kgen.runtime.specialisation import specialisation
from kgen.runtime.threads import compile_jobs, submit

MOST_BINARIES = 32
"""For each launch of the winner."""


def lengths_like(length: int, in_bucket: Callable[[int], bool], kind: Callable[[int], Hashable]) -> list[int]:
    """The length, and a near one of each other kind that its bucket has: 1, and odd multiples of powers of two."""
    nearby = [1]
    for step in (1 << power for power in range(length.bit_length() + 2)):
        nearest = (length // step | 1) * step
        nearby += nearest, nearest - 2 * step, nearest + 2 * step
    by_kind = {kind(length): length}
    for other in nearby:
        with suppress(Exception):  # the length is a guess, which a user's code may refuse in any way
            if other > 0 and kind(other) not in by_kind and in_bucket(other):
                by_kind[kind(other)] = other
    return list(by_kind.values())


def load_for_siblings(task: Task, winner: Candidate, monitor: Monitor | None = None) -> None:
    """It is only a head start: what fails here fails again, and is reported, in the call that needs it."""
    if compat.INTERPRETING:
        return
    known, calls = set(map(_binary_of, winner.calls)), []
    for sibling in task.siblings():
        with suppress(Exception):
            walk = sibling.walk(winner.variant)
            for call in same.calls if walk and (same := candidate_with(winner.variant, walk, winner.configs)) else ():
                if (binary := _binary_of(call)) not in known:
                    known.add(binary)
                    calls.append(call)
        if len(known) >= MOST_BINARIES * len(winner.calls):
            break

    def load(call: Call) -> None:
        with (monitor or Monitor()).watching(None), suppress(Exception), made_current(task.device):
            call.load()

    with ThreadPoolExecutor(compile_jobs(), "kgen-compile") as pool:
        for call in islice(calls, MOST_BINARIES * len(winner.calls)):
            submit(pool, contextvars.copy_context().run, load, call)  # with this thread's mode


def _binary_of(call: Any) -> Hashable:
    with suppress(NoSignature):
        return isinstance(call, Call) and (id(call.kernel), specialisation(call.kernel, call.arguments))
    return id(call)
