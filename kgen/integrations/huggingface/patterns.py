"""Recognises transformers' mask functions.

They are closures, and Dynamo cannot look inside one. So each is labelled with its pattern when it is made.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from kgen.integrations.huggingface import hooks


class Pattern(NamedTuple):
    left: int | None = None
    right: int | None = None
    """How many keys a query sees before and after its own position."""
    groups: Tensor | None = None
    """[batch, length]. A query sees only the keys of its own group."""
    needs_groups: bool = False
    """The window counts in `position_ids`, which keep step with the tokens only within a group."""


def pattern_of(function: Any) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if getattr(function, "__wrapped__", None) is not None:  # `wraps` copies the label to what may be another mask
        return None
    return getattr(function, "kgen_pattern", None)


def install() -> None:
    for name, describe in _FACTORIES.items():
        factory = getattr(masking_utils, name, None)
        if factory is not None and not hasattr(factory, "tells_kgen"):
            setattr(masking_utils, name, _labelling(factory, describe))


def _labelling(factory: Callable[..., Any], describe: Callable[..., Pattern | None]) -> Callable[..., Any]:
    @wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        function = factory(*args, **kwargs)
        # Leave the graphs of other implementations as they are.
        if not kwargs and (not torch.compiler.is_compiling() or hooks.running() is not None):
            function.kgen_pattern = describe(*args)
        return function

    make.tells_kgen = True  # type: ignore[attr-defined]
    return make


def _all_of(*functions: Any) -> Pattern | None:
    whole = Pattern()
    for function in functions:
        part = pattern_of(function)
        if part is None or (part.groups is not None and whole.groups is not None):
            return None
        left, right = _tighter(whole.left, part.left), _tighter(whole.right, part.right)
        groups = whole.groups if part.groups is None else part.groups
        whole = Pattern(left, right, groups, whole.needs_groups or part.needs_groups)
    return whole


def _tighter(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)


def _last_keys(count: Any, *others: Any) -> Pattern | None:
    return Pattern(left=count - 1) if not others and isinstance(count, int) and count > 0 else None


def _nearby_keys(distance: Any, *others: Any) -> Pattern | None:
    return Pattern(distance, distance) if not others and isinstance(distance, int) and distance >= 0 else None


def _grouped(groups: Tensor, *others: Any) -> Pattern | None:
    return None if others else Pattern(groups=groups)


def _by_positions(function: Any, positions: Tensor, *others: Any) -> Pattern | None:
    inner = pattern_of(function)
    if others or inner is None or inner.groups is not None:
        return None
    return Pattern(inner.left, inner.right, None, True)


_FACTORIES: dict[str, Callable[..., Pattern | None]] = {
    "and_masks": _all_of,
    "sliding_window_overlay": _last_keys,
    "sliding_window_bidirectional_overlay": _nearby_keys,
    "packed_sequence_mask_function": _grouped,
    "remap_positions_for_packed_sequence": _by_positions,
}
