"""The statistics of a cross-entropy with label smoothing: a softmax's two, then `gap` and `mass`.

`gap` is the sum of weight * (row_max - score) over a row's classes, and `mass` the sum of their weights. Measured from
the maximum, no term of `gap` cancels another, however far from 0 the scores lie. The interface is online_softmax.py's.
"""

import triton
import triton.language as tl

from kgen.primitives import online_softmax
from kgen.primitives.tiles import columns_of, full_per_row, sum_per_row

COUNT = tl.constexpr(4)


@triton.jit
def weights_of(weight, tile):
    """For a tile of the row template: 1 if `weight` is None, and 0 outside the rows."""
    weights = 1.0 if weight is None else tl.load(weight + columns_of(tile), tile.in_row).to(tl.float32)
    return tl.where(tile.live, weights, 0.0)


@triton.jit
def _weighted(weights, distances):
    """What is not in the row has no weight, and is infinitely far away."""
    return tl.where(weights != 0, weights * distances, 0.0)


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    row_max, row_sum = online_softmax.initial(ROWS, DTYPE)
    return row_max, row_sum, full_per_row(0.0, ROWS, DTYPE), full_per_row(0.0, ROWS, DTYPE)


@triton.jit
def fold(stats, scores, weights):
    if stats is None:
        row_max, row_sum = online_softmax.fold(None, scores)
        gap, mass = sum_per_row(_weighted(weights, row_max - scores)), sum_per_row(weights)
    else:
        row_max, row_sum = online_softmax.fold((stats[0], stats[1]), scores)
        gap = stats[2] + _weighted(stats[3], row_max - stats[0]) + sum_per_row(_weighted(weights, row_max - scores))
        mass = stats[3] + sum_per_row(weights)
    return row_max, row_sum, gap, mass


@triton.jit
def combine(parts, live):
    row_max, row_sum = online_softmax.combine(parts, live)
    masses = tl.where(live, parts[3], 0.0)
    gaps = tl.where(live, parts[2], 0.0) + _weighted(masses, row_max - parts[0])
    return row_max, row_sum, sum_per_row(gaps), sum_per_row(masses)


@triton.jit
def uniform_loss(stats, log_sum):
    """The sum of weight * (logsumexp - score) over the classes, given the log of `row_sum`."""
    return stats[2] + stats[3] * log_sum
