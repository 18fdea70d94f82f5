"""The inputs on which candidates are checked.

Errors are judged relative to the result, so the inputs must not let it cancel to nearly nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from kgen.autotune.buffer import memory_of
from kgen.autotune.operator import Part
from kgen.ops.rows.corners import corners_of
from kgen.ops.softmax.problems import wrap_dims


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
    """In every operator here the first argument has the full shape, and the first that is no tensor is `dim`."""
    shape, first_option = (
        args[0].shape,
        next(place for place, value in enumerate(args) if not isinstance(value, Tensor)),
    )
    for corner in corners_of(shape, wrap_dims(args[first_option], len(shape))):
        # Only a mask comes after `dim`, and only a mask is broadcast.
        options = [corner.cut(one.expand(shape)) if isinstance(one, Tensor) else one for one in args[first_option:]]
        yield [*map(corner.cut, args[:first_option]), *options], [*map(corner.cut, outputs)]
