"""Draws an index in proportion to its weight: each weight is divided by an exponential variate, and the largest wins.

Unlike a search in a running sum, this cannot land on a weight of 0, and is as fair to one of 1e-9 as to one of 1.
"""

import triton
import triton.language as tl


@triton.jit
def _exponential(bits):
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # The small variates decide the race, and there 1 - uniform has lost their digits.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def draw(weights, seed, offset, counter):
    """`weights` has 4 or more. The random numbers depend only on `seed`, the int64 `offset` and `counter`."""
    quad = tl.arange(0, weights.shape[0] // 4).to(tl.uint32)
    low, high = quad * 0 + offset.to(tl.uint32), quad * 0 + (offset >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, quad, low, quad * 0 + counter.to(tl.uint32), high)
    variates = _exponential(tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))
    # The low half of the key is the index, so that one maximum finds the winner.
    speeds = tl.where(weights > 0, (weights / variates).to(tl.int32, bitcast=True), -1)
    return tl.max(speeds.to(tl.int64) << 32 | tl.arange(0, weights.shape[0])).to(tl.int32)
