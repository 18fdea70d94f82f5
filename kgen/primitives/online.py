"""The online softmax statistics: a row's maximum `top`, and `total`, the sum of exp(score - top)."""

import triton
import triton.language as tl

from kgen.primitives.tiles import per_row, row_max, row_sum

COUNT = tl.constexpr(2)
LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT64_MAX = tl.constexpr(1.7976931348623157e308)


@triton.jit
def exp(x):
    # In float32, exp2 is one instruction; exp adds three to keep subnormal results.
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * LOG2_E)


@triton.jit
def finite(top):
    """Keeps `score - top` from being inf - inf, so that tiles of -inf add nothing instead of NaN."""
    largest = tl.full([], FLOAT64_MAX if top.dtype == tl.float64 else FLOAT32_MAX, top.dtype)
    return tl.minimum(tl.maximum(top, -largest), largest)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return per_row(-float("inf"), ROWS, DTYPE), per_row(0.0, ROWS, DTYPE)


@triton.jit
def fold(stats, scores):
    """Takes in a tile of scores. What was summed so far, unless `stats` is None, is rescaled to the new maximum."""
    if stats is None:
        top = finite(row_max(scores))
        total = row_sum(exp(scores - top))
    else:
        old_top, old_total = stats
        top = finite(tl.maximum(old_top, row_max(scores)))
        total = old_total * exp(old_top - top) + row_sum(exp(scores - top))
    return top, total


@triton.jit
def combine(parts, live):
    """Merges the [ROWS, PARTS] statistics of a row's parts."""
    tops, totals = tl.where(live, parts[0], -float("inf")), tl.where(live, parts[1], 0.0)
    top = finite(row_max(tops))
    return top, row_sum(totals * exp(tops - top))


@triton.jit
def nan_if_infinite(total):
    """A row that holds +inf is NaN throughout, as in torch."""
    return tl.where(total == float("inf"), float("nan"), total)
