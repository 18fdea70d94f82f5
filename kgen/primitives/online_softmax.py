"""The statistics of a softmax: `row_max`, and `row_sum`, which is the sum of exp(score - row_max).

Every module of statistics for the row template has this interface, in which `stats` is a tuple of values for each row:

    COUNT                   the length of that tuple
    initial(ROWS, DTYPE)    the statistics of no elements
    fold(stats, tile)       the statistics after one more tile; `stats` may be None for the first
    combine(parts, live)    merges the statistics of a row's parts, each [ROWS, PARTS], where they are `live`
"""

import triton
import triton.language as tl

from kgen.primitives.tiles import full_per_row, max_per_row, sum_per_row

COUNT = tl.constexpr(2)
LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT64_MAX = tl.constexpr(1.7976931348623157e308)


@triton.jit
def exp(x):
    # In float32, exp2 is one instruction; exp adds three to keep subnormal results.
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * LOG2_E)


@triton.jit
def finite(row_max):
    """Keeps `score - row_max` from being inf - inf, so that tiles of -inf add nothing instead of NaN."""
    largest = tl.full([], FLOAT64_MAX if row_max.dtype == tl.float64 else FLOAT32_MAX, row_max.dtype)
    return tl.minimum(tl.maximum(row_max, -largest), largest)


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return full_per_row(-float("inf"), ROWS, DTYPE), full_per_row(0.0, ROWS, DTYPE)


@triton.jit
def fold(stats, scores):
    """Takes in a tile of scores. What was summed so far, unless `stats` is None, is rescaled to the new maximum."""
    if stats is None:
        row_max = finite(max_per_row(scores))
        row_sum = sum_per_row(exp(scores - row_max))
    else:
        old_max, old_sum = stats
        row_max = finite(tl.maximum(old_max, max_per_row(scores)))
        row_sum = old_sum * exp(old_max - row_max) + sum_per_row(exp(scores - row_max))
    return row_max, row_sum


@triton.jit
def combine(parts, live):
    """Merges the [ROWS, PARTS] statistics of a row's parts."""
    maxes, sums = tl.where(live, parts[0], -float("inf")), tl.where(live, parts[1], 0.0)
    row_max = finite(max_per_row(maxes))
    return row_max, sum_per_row(sums * exp(maxes - row_max))


@triton.jit
def nan_if_infinite(row_sum):
    """A row that holds +inf is NaN throughout, as in torch."""
    return tl.where(row_sum == float("inf"), float("nan"), row_sum)
