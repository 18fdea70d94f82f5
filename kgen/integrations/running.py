"""Runs a torch call on kgen. A repeated signature goes from torch's arguments straight to the operator's plan."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from kgen.autotune.operators.plan import Plan
from kgen.autotune.operators.replay import Replays
from kgen.integrations import memory_order
from kgen.integrations.overrides import Override
from kgen.runtime.cache import BoundedCache

_replays = Replays()
_plans: BoundedCache[Plan] = BoundedCache()
_reorderings: BoundedCache[memory_order.Order | None] = BoundedCache()


def on_kgen(override: Override, key: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    """`key` holds the arguments' signature and the override's settings."""
    if override.composite is None:
        ours = override.convert(*args, **kwargs)
        if (plan := _plans.get(key)) is None:
            prepared = override.operator.prepared(ours)
            plan = prepared.plan  # torch's own derivative is already in autograd's graph
            if prepared.settled:
                _plans.remember(key, plan)
        return plan(ours)
    if replay := _replays.get(key):
        run, constants = replay
        return run(args + constants)
    return _replays.learn(key, args, partial(_in_full, override, key, override.convert(*args, **kwargs)))


def _in_full(override: Override, key: Hashable, ours: Sequence[Any]) -> Tensor:
    assert override.composite is not None
    result = override.composite(*ours)
    if override.order is None:
        return result
    try:
        order = _reorderings[key]
    except KeyError:
        torchs = override.order(*ours)
        _reorderings.remember(key, order := None if memory_order.is_in(result, torchs) else torchs)
    return result if order is None else memory_order.copied_into(result, order)
