"""A row's count, mean and sum of squares around that mean. kgen.primitives.online_softmax explains the interface.

Parts merge by Chan's formula, which subtracts no large sums: squares = sum(squares_i + count_i * (mean_i - mean)^2).
"""

import triton
import triton.language as tl

from kgen.primitives.tiles import full_per_row, sum_per_row

COUNT = tl.constexpr(3)


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return full_per_row(0.0, ROWS, DTYPE), full_per_row(0.0, ROWS, DTYPE), full_per_row(0.0, ROWS, DTYPE)


@triton.jit
def fold(stats, values, tile):
    """`values` are 0 where the tile is not live."""
    total = sum_per_row(values)
    count = tl.zeros_like(total) + tile.width
    mean = total / tl.maximum(count, 1.0)
    centred = tl.where(tile.live, values - mean, 0.0)
    squares = sum_per_row(centred * centred)
    if stats is not None:
        old_count, old_mean, old_squares = stats
        share, step = count / tl.maximum(old_count + count, 1.0), mean - old_mean
        count += old_count
        mean = old_mean + step * share
        squares += old_squares + (step * old_count) * (step * share)
    return count, mean, squares


@triton.jit
def combine(parts, live):
    counts, means, squares = tl.where(live, parts[0], 0.0), tl.where(live, parts[1], 0.0), tl.where(live, parts[2], 0.0)
    count = sum_per_row(counts)
    mean = sum_per_row(counts * means) / tl.maximum(count, 1.0)
    return count, mean, sum_per_row(squares + counts * (means - mean) * (means - mean))
