"""The statistic of float8 scaling: a row's largest magnitude, or NaN if it has one. It has the interface of `online`.

Magnitudes are compared as integers, among which NaN is the largest. A maximum of floats that keeps NaN has been
miscompiled beside a float8 store.
"""

import triton
import triton.language as tl

from kgen.primitives.tiles import per_row, row_max

COUNT = tl.constexpr(1)


@triton.jit
def magnitude(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return (per_row(0.0, ROWS, DTYPE),)


@triton.jit
def fold(stats, values):
    peak = row_max(magnitude(values))
    return ((peak if stats is None else tl.maximum(peak, magnitude(stats[0]))).to(tl.float32, bitcast=True),)


@triton.jit
def combine(parts, live):
    return fold(None, tl.where(live, parts[0], 0.0))
