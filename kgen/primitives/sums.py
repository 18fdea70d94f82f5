"""The statistic of a backward pass: one sum per row. It has the interface of `online`."""

import triton
import triton.language as tl

from kgen.primitives.tiles import per_row, row_sum

COUNT = tl.constexpr(1)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return (per_row(0.0, ROWS, DTYPE),)


@triton.jit
def fold(stats, terms):
    return (row_sum(terms) if stats is None else stats[0] + row_sum(terms),)


@triton.jit
def combine(parts, live):
    return (row_sum(tl.where(live, parts[0], 0.0)),)
