"""One sum for each row. kgen.primitives.online_softmax explains the interface."""

import triton
import triton.language as tl

from kgen.primitives.tiles import full_per_row, sum_per_row

COUNT = tl.constexpr(1)


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return (full_per_row(0, ROWS, DTYPE),)


@triton.jit
def fold(stats, terms):
    return (sum_per_row(terms) if stats is None else stats[0] + sum_per_row(terms),)


@triton.jit
def combine(parts, live):
    return (sum_per_row(tl.where(live, parts[0], 0)),)
