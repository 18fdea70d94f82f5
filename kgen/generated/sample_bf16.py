# Rendered from kgen/templates/sample.py.jinja by `kgen generate`. Do not edit.
"""Draws a token from each row of bfloat16 logits, with no sort. One program takes a row.

Token i is in *lane* i % LANES. A walk over the row leaves one number for each lane, so a draw first picks a lane, and
then one of its DEPTH tokens. Only the first walk reads memory: the later ones find the row in cache.

Top-p is by rejection. A token is kept if those above it weigh no more than p of the whole. If a drawn one is not, then
neither is any at or below it, and the next draw is from those above. Each draw is thus from a set that holds all the
kept tokens, which makes the accepted one exact. It takes 1 + ln(1 / p) draws on average, at most.
"""

import triton
import triton.language as tl

from kgen.primitives import race, ranks
from kgen.primitives.online import FLOAT32_MAX, LOG2_E
from kgen.primitives.ranks import INF
from kgen.primitives.tiles import untag

LEAST_RATE = tl.constexpr(2.0**-126)
"""At 0, a logit infinitely far from the top would weigh NaN."""


@triton.jit
def _load(row, token):
    start, stride, n = row
    return tl.load(start + token.to(tl.int64) * stride, token < n, -INF).to(tl.float32)


@triton.jit
def _option(value, stride, DTYPE: tl.constexpr):
    return tl.cast(value if stride is None else tl.load(value + tl.program_id(0).to(tl.int64) * untag(stride)), DTYPE)


@triton.jit
def _peaks(row, LANES: tl.constexpr, UNROLL: tl.constexpr):
    """Each lane's largest logit, and the first token that has it."""
    lane = tl.arange(0, LANES)
    peaks, starts = tl.full([LANES], -INF, tl.float32), tl.zeros([LANES], tl.int32)
    for start in tl.range(0, row[2], LANES, loop_unroll_factor=UNROLL):
        logits = _load(row, start + lane)
        peaks, starts = tl.where(logits > peaks, logits, peaks), tl.where(logits > peaks, start, starts)
    return peaks, starts + lane


@triton.jit
def _sides_of_peaks(peaks, pivot, LANES: tl.constexpr):
    return ranks.take_sides(ranks.no_sides(LANES), peaks, pivot)


@triton.jit
def _sides_of_row(row, pivot, LANES: tl.constexpr):
    sides = ranks.no_sides(LANES)
    for start in tl.range(0, row[2], LANES, loop_unroll_factor=2):
        sides = ranks.take_sides(sides, _load(row, start + tl.arange(0, LANES)), pivot)
    return sides


@triton.jit
def _weights(logits, least, top, rate):
    """The top weighs 1, even if it or the rate is infinite. NaN weighs nothing."""
    return tl.where(logits >= least, tl.exp2(tl.where(logits == top, 0.0, (logits - top) * rate)), 0.0)


@triton.jit
def _masses(row, least, top, rate, LANES: tl.constexpr, UNROLL: tl.constexpr):
    masses = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, row[2], LANES, loop_unroll_factor=UNROLL):
        masses += _weights(_load(row, start + tl.arange(0, LANES)), least, top, rate)
    return masses


@triton.jit(do_not_specialize=[
    "temperature", "temperature_stride", "top_k", "top_k_stride", "top_p", "top_p_stride",
])
def sample_by_rejection_bf16(
    logits, row_stride, stride, n, temperature, temperature_stride, top_k, top_k_stride, top_p, top_p_stride, seed, out,
    LANES: tl.constexpr, DEPTH: tl.constexpr, UNROLL: tl.constexpr,
):
    """Sizes and strides are tagged. An option with a stride of None is a number."""
    row = logits + tl.program_id(0).to(tl.int64) * untag(row_stride), untag(stride), untag(n)
    heat, p = _option(temperature, temperature_stride, tl.float32), _option(top_p, top_p_stride, tl.float32)
    k = _option(top_k, top_k_stride, tl.int64)
    peaks, firsts = _peaks(row, LANES, UNROLL)
    top = tl.max(peaks)
    token = tl.min(tl.where(peaks == top, firsts, untag(n)))
    if seed is not None:  # noqa: SIM102 (decided when compiling)
        if (heat > 0) & (top > -INF):
            least = tl.full([], -FLOAT32_MAX, tl.float32)
            # Triton 3.8's interpreter cannot take a constexpr on the left of a tensor.
            rate = tl.maximum(tl.full([], LOG2_E, tl.float32) / heat, LEAST_RATE)
            if (k > 0) & (k < untag(n)):
                # The kth largest peak is no larger than the kth largest logit, and for a small k mostly equal.
                low = ranks.kth_largest(_sides_of_peaks, peaks, k.to(tl.int32), tl.min(peaks), top, LANES)
                least = tl.maximum(least, ranks.kth_largest(_sides_of_row, row, k.to(tl.int32), low, top, LANES))
            masses = _masses(row, least, top, rate, LANES, UNROLL)
            allowed = tl.where(p < 1, tl.maximum(p, 0.0) * tl.sum(masses), INF)
            bits, turn, rejected = tl.load(seed), tl.full([], 0, tl.int32), tl.full([], True, tl.int1)
            while rejected:
                lane = race.draw(masses, bits, tl.program_id(0), turn)
                members = _weights(_load(row, lane + tl.arange(0, DEPTH) * LANES), least, top, rate)
                token = lane + race.draw(members, bits, tl.program_id(0), turn + 1) * LANES
                drawn = _load(row, token)
                # The lanes that hold anything above the token weigh a little more than what is above it.
                rejected = tl.sum(tl.where(peaks > drawn, masses, 0.0)) > allowed
                if rejected:
                    least = ranks.next_above(drawn)
                    masses = _masses(row, least, top, rate, LANES, UNROLL)
                    rejected = tl.sum(masses) > allowed
                turn += 2
    tl.store(out + tl.program_id(0), token)
