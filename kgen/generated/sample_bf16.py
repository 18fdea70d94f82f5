# Rendered from kgen/templates/sample.py.jinja by `kgen generate`. Do not edit.
"""Draws a token from each row of bfloat16 logits, with no sort. One program takes a row.

Token i is in *lane* i % LANES. A pass over the row leaves one number for each lane, so a draw first picks a lane, and
then one of its DEPTH tokens. Only the first pass reads memory: the later ones find the row in cache.

Top-p is by rejection. A token is kept if those above it weigh no more than p of the whole. If a drawn one is not, then
neither is any at or below it, and the next draw is from those above. Each draw is thus from a set that holds all the
kept tokens, which makes the accepted one exact. It takes 1 + ln(1 / p) draws on average, at most.
"""

import triton
import triton.language as tl

from kgen.primitives import race, ranks
from kgen.primitives.online_softmax import FLOAT32_MAX, LOG2_E
from kgen.primitives.ranks import INF
from kgen.primitives.tiles import untag

LEAST_RATE = tl.constexpr(2.0**-126)
"""At 0, a logit infinitely far from the row max would weigh NaN."""


@triton.jit
def _load(row, token):
    start, stride, n = row
    return tl.load(start + token.to(tl.int64) * stride, token < n, -INF).to(tl.float32)


@triton.jit
def _option(value, stride, DTYPE: tl.constexpr):
    return tl.cast(value if stride is None else tl.load(value + tl.program_id(0).to(tl.int64) * untag(stride)), DTYPE)


@triton.jit
def _lane_maxes(row, LANES: tl.constexpr, UNROLL: tl.constexpr):
    """Each lane's largest logit, and the first token that has it."""
    lane = tl.arange(0, LANES)
    lane_maxes, starts = tl.full([LANES], -INF, tl.float32), tl.zeros([LANES], tl.int32)
    for start in tl.range(0, row[2], LANES, loop_unroll_factor=UNROLL):
        logits = _load(row, start + lane)
        is_larger = logits > lane_maxes
        lane_maxes, starts = tl.where(is_larger, logits, lane_maxes), tl.where(is_larger, start, starts)
    return lane_maxes, starts + lane


@triton.jit
def _sides_of_maxes(lane_maxes, pivot, LANES: tl.constexpr):
    return ranks.take_sides(ranks.no_sides(LANES), lane_maxes, pivot)


@triton.jit
def _sides_of_row(row, pivot, LANES: tl.constexpr):
    sides = ranks.no_sides(LANES)
    for start in tl.range(0, row[2], LANES, loop_unroll_factor=2):
        sides = ranks.take_sides(sides, _load(row, start + tl.arange(0, LANES)), pivot)
    return sides


@triton.jit
def _weights(logits, least, row_max, rate):
    """exp((logit - row_max) / t), or 0 below `least`.

    The row max weighs 1, even if it or the rate is infinite. NaN weighs nothing.
    """
    return tl.where(logits >= least, tl.exp2(tl.where(logits == row_max, 0.0, (logits - row_max) * rate)), 0.0)


@triton.jit
def _masses(row, least, row_max, rate, LANES: tl.constexpr, UNROLL: tl.constexpr):
    """Each lane's sum of weights."""
    masses = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, row[2], LANES, loop_unroll_factor=UNROLL):
        masses += _weights(_load(row, start + tl.arange(0, LANES)), least, row_max, rate)
    return masses


@triton.jit(do_not_specialize=[
    "temperature", "temperature_stride", "top_k", "top_k_stride", "top_p", "top_p_stride", "min_p", "min_p_stride",
    "seed", "seed_stride", "offsets", "offsets_stride",
])
def sample_by_rejection_bf16(
    logits, row_stride, stride, n, temperature, temperature_stride, top_k, top_k_stride, top_p, top_p_stride,
    min_p, min_p_stride, seed, seed_stride, offsets, offsets_stride, out,
    LANES: tl.constexpr, DEPTH: tl.constexpr, UNROLL: tl.constexpr,
):
    """Sizes and strides are tagged. An option with a stride of None is a number."""
    row = logits + tl.program_id(0).to(tl.int64) * untag(row_stride), untag(stride), untag(n)
    t, p = _option(temperature, temperature_stride, tl.float32), _option(top_p, top_p_stride, tl.float32)
    k = _option(top_k, top_k_stride, tl.int64)
    lane_maxes, firsts = _lane_maxes(row, LANES, UNROLL)
    row_max = tl.max(lane_maxes)
    token = tl.min(tl.where(lane_maxes == row_max, firsts, untag(n)))
    if seed is not None:  # noqa: SIM102 (decided when compiling)
        if (t > 0) & (row_max > -INF):
            least = tl.full([], -FLOAT32_MAX, tl.float32)
            # Triton 3.8's interpreter cannot take a constexpr on the left of a tensor.
            rate = tl.maximum(tl.full([], LOG2_E, tl.float32) / t, LEAST_RATE)
            if (k > 0) & (k < untag(n)):
                # The kth largest lane max is no larger than the kth largest logit, and for a small k mostly equal.
                k32 = k.to(tl.int32)
                low = ranks.kth_largest(_sides_of_maxes, lane_maxes, k32, tl.min(lane_maxes), row_max, LANES)
                least = tl.maximum(least, ranks.kth_largest(_sides_of_row, row, k32, low, row_max, LANES))
            # weight >= min_p. Top-p comes first, and so takes its share of the mass without this bound.
            least_weight = tl.minimum(_option(min_p, min_p_stride, tl.float32), 1.0, tl.PropagateNan.ALL)
            likely = tl.where(least_weight > 0, tl.maximum(row_max + tl.log2(least_weight) / rate, least), least)
            least = tl.where(p < 1, least, likely)
            masses = _masses(row, least, row_max, rate, LANES, UNROLL)
            allowed = tl.where(p < 1, tl.maximum(p, 0.0) * tl.sum(masses), INF)
            if least < likely:
                least = likely
                masses = _masses(row, least, row_max, rate, LANES, UNROLL)
            if offsets is None:
                bits, offset = tl.load(seed), tl.program_id(0).to(tl.int64)
            else:
                bits, offset = _option(seed, seed_stride, tl.int64), _option(offsets, offsets_stride, tl.int64)
            counter, rejected = tl.full([], 0, tl.int32), tl.full([], True, tl.int1)
            while rejected:
                lane = race.draw(masses, bits, offset, counter)
                members = _weights(_load(row, lane + tl.arange(0, DEPTH) * LANES), least, row_max, rate)
                token = lane + race.draw(members, bits, offset, counter + 1) * LANES
                drawn = _load(row, token)
                # A cheap upper bound first: the whole mass of each lane that holds a logit above the drawn one.
                rejected = tl.sum(tl.where(lane_maxes > drawn, masses, 0.0)) > allowed
                if rejected:
                    least = ranks.next_above(drawn)
                    masses = _masses(row, least, row_max, rate, LANES, UNROLL)
                    rejected = tl.sum(masses) > allowed
                counter += 2
    tl.store(out + tl.program_id(0), token)
