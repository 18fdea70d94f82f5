"""A row's maximum, or NaN if it holds one. kgen.primitives.online_softmax explains the interface."""

import triton
import triton.language as tl

from kgen.primitives.rounding import INTERPRETING
from kgen.primitives.tiles import full_per_row, max_per_row

COUNT = tl.constexpr(1)


@triton.constexpr_function
def lowest(dtype):
    return -float("inf") if dtype.is_floating() else -(2**63)


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _of_tile(values):
    if values.dtype != tl.float32:
        row_max = max_per_row(values)
    elif INTERPRETING:  # which would call `_maximum` for each element
        row_max = tl.where(max_per_row((values != values).to(tl.int32)) > 0, float("nan"), max_per_row(values))
    elif values.shape[0] > 1:
        row_max = tl.reduce(values, 1, _maximum, keep_dims=True)
    else:
        row_max = tl.reduce(tl.reduce(values, 1, _maximum), 0, _maximum)
    return row_max


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return (full_per_row(lowest(DTYPE), ROWS, DTYPE),)


@triton.jit
def fold(stats, values):
    return (_of_tile(values) if stats is None else _maximum(stats[0], _of_tile(values)),)


@triton.jit
def combine(parts, live):
    return fold(None, tl.where(live, parts[0], lowest(parts[0].dtype)))
