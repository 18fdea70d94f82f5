"""Finds the kth largest of some float32 values without sorting them. NaN counts as absent."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
# With so few values to shed, taking off the lowest each time beats halving the range.
NEARLY = tl.constexpr(4)


@triton.jit
def next_above(x):
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return (bits + tl.where(bits < 0, -1, 1)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """Between a float's bits and an integer of the same order, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _halfway(low, high):
    """By the count of floats between them, so that 32 halvings are enough for any range. It is below `high`."""
    one, other = _ordered(low.to(tl.int32, bitcast=True)), _ordered(high.to(tl.int32, bitcast=True))
    middle = _ordered((one >> 1) + (other >> 1) + (one & other & 1)).to(tl.float32, bitcast=True)
    return tl.where(middle < high, middle, low)


@triton.jit
def no_sides(LANES: tl.constexpr):
    """For each lane: how many values are above a pivot, the least of those, and the greatest of the others."""
    return tl.zeros([LANES], tl.int32), tl.full([LANES], INF, tl.float32), tl.full([LANES], -INF, tl.float32)


@triton.jit
def take_sides(sides, values, pivot):
    count, above, below = sides
    above = tl.minimum(above, tl.where(values > pivot, values, INF))
    return count + (values > pivot), above, tl.maximum(below, tl.where(values <= pivot, values, -INF))


@triton.jit
def kth_largest(SIDES: tl.constexpr, source, k, low, high, LANES: tl.constexpr):
    """It lies from `low` to `high`, and is -inf if there are too few. `SIDES(source, pivot, LANES)` sees every value.

    Each step moves an end of the range to a value that exists. The first tries `low`, which is often the answer.
    """
    pivot = low
    while low < high:
        counts, above, below = SIDES(source, pivot, LANES)
        surplus = tl.sum(counts) - k
        if surplus >= 0:
            low = tl.min(above)
        else:
            high = tl.max(below)
        pivot = tl.where((surplus >= 0) & (surplus < NEARLY), low, _halfway(low, high))
    return low
