"""The inputs on which candidates are checked.

Errors are judged relative to the result, so the inputs must not let it cancel to nearly nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from kgen.autotune.buffer import memory_of
from kgen.autotune.operator import Part
from kgen.ops.softmax.problems import wrap_dims

ELEMENTS_IN_A_CORNER = 1 << 18


def make_probabilities(y: Tensor, dy: Tensor, dim: int, *options: Any) -> None:
    """Rows sum to a half at most. At 1, a constant dy would have no gradient."""
    memory_of(y).abs_().clamp_(0.2, 1).div_(2 * _row_length(y, dim))


def make_log_probabilities(y: Tensor, dy: Tensor, dim: int, *options: Any) -> None:
    memory_of(y).abs_().neg_().sub_(math.log(2 * _row_length(y, dim)))


def make_positive(x: Tensor, *options: Any) -> None:
    memory_of(x).add_(4)


def _row_length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.ndim else 1


def corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    """The first rows and the last, where the ragged tile is. Rows are taken whole, and at least one.

    In every operator here the first argument has the full shape, and the first that is no tensor is `dim`.
    """
    shape = args[0].shape
    dims = wrap_dims(next(value for value in args if not isinstance(value, Tensor)), len(shape))
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    rows = max(1, ELEMENTS_IN_A_CORNER // max(1, math.prod(shape[dim] for dim in range(len(shape)) if dim in dims)))
    lengths = {}
    for dim in reversed(kept):
        lengths[dim] = min(shape[dim], rows)
        rows //= lengths[dim]

    def corner(value: Any, last: bool, broadcast: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        if broadcast:
            value = value.expand(shape)
        for position, dim in enumerate(kept):
            axis = dim if value.ndim == len(shape) else position
            value = value.narrow(axis, shape[dim] - lengths[dim] if last else 0, lengths[dim])
        return value

    # Only a mask comes after `dim`, and only a mask is broadcast. Other tensors have all of the kept dimensions.
    first_option = next(place for place, value in enumerate(args) if not isinstance(value, Tensor))
    for last in (False, True) if any(lengths[dim] < shape[dim] for dim in kept) else (False,):
        yield (
            [corner(value, last, place > first_option) for place, value in enumerate(args)],
            [corner(output, last, False) for output in outputs],
        )
