"""The sums of an entropy, a KL divergence or a soft-label loss, found in the same pass as the maxima that they need.

    weights = exp(x - max x) * factor        weight_sum = sum(weights)        centred_sum = sum(weights * (y - max y))

The statistics are (max x, max y, weight_sum, centred_sum), and any of x, y and factor may be None. When the maxima grow
by dx and dy, the weights shrink by exp(-dx), and each y - max y by dy.
kgen.primitives.online_softmax explains the interface.
"""

import triton
import triton.language as tl

from kgen.primitives.online_softmax import FLOAT32_MAX, exp, finite
from kgen.primitives.tiles import full_per_row, max_per_row, sum_per_row

COUNT = tl.constexpr(4)


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    lowest, zero = full_per_row(-FLOAT32_MAX, ROWS, DTYPE), full_per_row(0.0, ROWS, DTYPE)
    return lowest, lowest, zero, zero


@triton.jit
def _moved(stats, x_max, y_max):
    """The two sums, for greater maxima."""
    scale = exp(stats[0] - x_max)
    weight_sum = stats[2] * scale
    return weight_sum, stats[3] * scale + weight_sum * finite(stats[1] - y_max)


@triton.jit
def fold(stats, x, y, factor, tile):
    """Where the tile is not live, x and y are -inf and factor is 0."""
    # By the tile's own maxima, so that sums over the same x share its exps.
    if x is None:
        weights = tile.live.to(tl.float32)
    else:
        x_max = finite(max_per_row(x))
        weights = exp(x - x_max)
    if factor is not None:
        weights *= factor
    weight_sum = sum_per_row(weights)
    if x is None:
        x_max = tl.zeros_like(weight_sum)
    if y is None:
        y_max, centred_sum = tl.zeros_like(weight_sum), tl.zeros_like(weight_sum)
    else:
        y_max = finite(max_per_row(y))
        centred_sum = sum_per_row(weights * tl.where(tile.live, y - y_max, 0.0))
    own = x_max, y_max, weight_sum, centred_sum
    if stats is not None:
        x_max, y_max = tl.maximum(stats[0], x_max), tl.maximum(stats[1], y_max)
        old, new = _moved(stats, x_max, y_max), _moved(own, x_max, y_max)
        own = x_max, y_max, old[0] + new[0], old[1] + new[1]
    return own


@triton.jit
def combine(parts, live):
    x_max = max_per_row(tl.where(live, parts[0], -FLOAT32_MAX))
    y_max = max_per_row(tl.where(live, parts[1], -FLOAT32_MAX))
    weight_sums, centred_sums = _moved(parts, x_max, y_max)
    return x_max, y_max, sum_per_row(tl.where(live, weight_sums, 0.0)), sum_per_row(tl.where(live, centred_sums, 0.0))
