"""A row's *amax*: its largest magnitude, or NaN if it holds one. kgen.primitives.online_softmax explains the interface.

Magnitudes are compared as integers, among which NaN is the largest. A maximum of floats that keeps NaN has been
miscompiled beside a float8 store.
"""

import triton
import triton.language as tl

from kgen.primitives.tiles import full_per_row, max_per_row

COUNT = tl.constexpr(1)


@triton.jit
def magnitude(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def initial(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return (full_per_row(0.0, ROWS, DTYPE),)


@triton.jit
def fold(stats, values):
    amax = max_per_row(magnitude(values))
    return ((amax if stats is None else tl.maximum(amax, magnitude(stats[0]))).to(tl.float32, bitcast=True),)


@triton.jit
def combine(parts, live):
    return fold(None, tl.where(live, parts[0], 0.0))
