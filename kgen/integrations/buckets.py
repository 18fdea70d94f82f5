"""Finds the bucket of a torch call. For a new shape, guards traced from a similar one spare describing it in full."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.autotune.operators.autograd import is_differentiated
from kgen.autotune.operators.formulas import MOST_TRACES
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.operators.wrapper import first_task
from kgen.cache.records import Bucket
from kgen.integrations.overrides import Override
from kgen.runtime.buffer import Buffer
from kgen.runtime.cache import BoundedCache
from kgen.runtime.symbols import Trace


class Place(NamedTuple):
    """The calls that share one comparison of kgen with torch."""

    bucket: Bucket
    device: torch.device
    with_backward: bool


@dataclass
class _Family:
    guards: list[Callable[..., Place | None]] = field(default_factory=list)
    """Each takes a call's sizes and strides."""
    traces: int = 0


_families: BoundedCache[_Family] = BoundedCache()


def task_of(override: Override, ours: Sequence[Any]) -> OperatorTask:
    """Raises TypeError, ValueError or IndexError for a call that kgen does not take."""
    task = first_task(override.composite or override.operator, *ours)
    if not all(one.numel() for one in ours if isinstance(one, Tensor)):
        raise ValueError("the input is empty")
    return task


def place_of(override: Override, ours: Sequence[Any], family: Hashable, sizes: Sequence[int]) -> Place:
    """Raises as `task_of` does, though a guard does not repeat a wrapper's check that the shapes fit each other."""
    for guard in known.guards if (known := _families.get(family)) else ():
        if place := guard(*sizes):
            return place
    task = task_of(override, ours)
    # With dropout, a checkpoint's two forward passes must take one side, though only one has gradients.
    with_backward = override.composite is not None and bool(is_differentiated(ours) or override.draws(*ours))
    place = Place(task.bucket, task.device, with_backward)
    if known is None:  # a program whose shapes are fixed pays for no trace
        _families.remember(family, _Family())
    elif known.traces < MOST_TRACES:
        known.traces += 1
        if traced := _guard(task, sizes, place):
            known.guards.append(traced)
    return place


def _guard(task: OperatorTask, sizes: Sequence[int], place: Place) -> Callable[..., Place | None] | None:
    """None if the operator did not get the call's tensors as they are, or cannot be traced."""
    own = [size for one in task.args if type(one) is Buffer for size in (*one.shape, *one.stride())]
    if own != sizes or not task.operator.takes_traced_sizes:
        return None
    trace = Trace(sizes)
    symbols: Any = iter(trace.inputs)
    args = [
        replace(one, shape=tuple(islice(symbols, one.ndim)), strides=tuple(islice(symbols, one.ndim)))
        if type(one) is Buffer
        else one
        for one in task.args
    ]
    try:
        is_same = OperatorTask(task.operator, args, task.device).bucket == task.bucket
    except Exception:  # an operator's code may insist on real integers in any way
        return None
    is_same = is_same and all(all(one.shape) for one in args if type(one) is Buffer)
    return trace.function(trace.name_of(place)) if is_same else None
