"""From scores to weights: the online softmax, and what the backward pass rebuilds of it.

`top` is a row's largest score so far, and `total` the sum of exp(score - top). With `rules.UNSCALED`, `top` is
scaled and in base 2, so that a weight costs one fma and one exp2. Otherwise the subtraction comes first: a mask may
hold the lowest finite value, which times log2(e) would overflow.
"""

import triton
import triton.language as tl

from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.heads import padded, row_number
from kgen.primitives.online_softmax import FLOAT32_MAX, LOG2_E
from kgen.primitives.tiles import untag

LOWEST = tl.constexpr(-FLOAT32_MAX.value)
"""Where `top` starts. From -inf, a tile of -inf would give NaN."""

# What the backward pass keeps for each row.
TOP, DELTA, REST, TERMS = (tl.constexpr(index) for index in range(4))
TERM_ROWS = tl.constexpr(128)


@triton.jit
def nothing_seen(sizes, ROWS: tl.constexpr):
    """The weighted sum of values, `top` and `total`, before the first key."""
    weighted = tl.zeros([ROWS, padded(sizes.VALUE_HEAD)], tl.float32)
    return weighted, tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def weights_of(scores, top, rules):
    return tl.exp2(scores * (rules.scale * LOG2_E) - top if rules.UNSCALED else (scores - top) * LOG2_E)


@triton.jit
def decay(old_top, top, rules):
    return tl.exp2(old_top - top if rules.UNSCALED else (old_top - top) * LOG2_E)


@triton.jit
def fold(scores, old_top, total, rules):
    """The tile's weights, the factor for what was summed before it, and the new `top` and `total`."""
    peak = tl.max(scores, 1)
    top = tl.maximum(old_top, peak * (rules.scale * LOG2_E) if rules.UNSCALED else peak)
    weights, rescale = weights_of(scores, top[:, None], rules), decay(old_top, top, rules)
    return weights, rescale, top, total * rescale + tl.sum(weights, 1)


@triton.jit
def normaliser(total, rules):
    """A row with no keys gets zeros."""
    return boosted(tl.where(total == 0, 0.0, 1 / total), rules)


@triton.jit
def store_lse(lse, lse_rest, rows, top, total, sizes, rules):
    if rules.UNSCALED:
        top = top * (1 / LOG2_E)
    log_total = tl.log(total)
    tl.store(lse + row_number(rows, sizes), top + log_total, rows.live)
    if lse_rest is not None:
        # Beside a huge mask, the sum above rounds log_total away. The backward pass needs it.
        rest = tl.where(total == 0, 0.0, (top - (top + log_total)) + log_total)
        tl.store(lse_rest + row_number(rows, sizes), rest, rows.live)


@triton.jit
def term_pitch(sizes):
    return tl.cdiv(untag(sizes.queries), TERM_ROWS) * TERM_ROWS


@triton.jit
def term_pointers(terms, rows, TERM: tl.constexpr, sizes):
    """`terms` is [heads, TERMS, queries], with the queries padded to whole tiles."""
    return terms + (rows.head_number * TERMS + TERM) * term_pitch(sizes) + rows.query


@triton.jit
def terms_of(lse, lse_rest, delta, rows, sizes, rules):
    """A top of +inf gives weights of 0 to padding and to rows with no keys."""
    top = tl.load(lse + row_number(rows, sizes), rows.live, -float("inf"))
    is_empty = top == -float("inf")
    top = tl.where(is_empty, float("inf"), top * LOG2_E if rules.UNSCALED else top)
    rest = 0.0 if lse_rest is None else tl.load(lse_rest + row_number(rows, sizes), rows.live, 0.0)
    return top, tl.where(is_empty, 0.0, delta), rest


@triton.jit
def store_terms(terms, rows, values, sizes):
    for term in tl.static_range(TERMS):
        tl.store(term_pointers(terms, rows, term, sizes), values[term])


@triton.jit
def load_terms(terms, rows, sizes):
    return (
        tl.load(term_pointers(terms, rows, TOP, sizes), rows.live, float("inf")),
        tl.load(term_pointers(terms, rows, DELTA, sizes), rows.live, 0.0),
        tl.load(term_pointers(terms, rows, REST, sizes), rows.live, 0.0),
    )


@triton.jit
def load_padded_terms(terms, rows, sizes):
    """For a tile of one head that starts at a multiple of its size. With no bounds, the loads are wide."""
    return (
        tl.load(term_pointers(terms, rows, TOP, sizes)),
        tl.load(term_pointers(terms, rows, DELTA, sizes)),
        tl.load(term_pointers(terms, rows, REST, sizes)),
    )


@triton.jit
def rebuilt(scores, top, rest, rules):
    """The normalised weights. `rest` matters only under an additive mask."""
    if rules.mask is not None and rules.mask.ptr.dtype.element_ty.is_floating():
        scores, top = scores - top, rest
    return weights_of(scores, top, rules)


@triton.jit
def score_gradient(weights, weight_gradient, delta, rows, key, rules):
    """`weight_gradient` is dout . v, and `delta` its mean under the weights."""
    return weights * (boosted(dropped(weight_gradient, rows, key, rules), rules) - delta)
