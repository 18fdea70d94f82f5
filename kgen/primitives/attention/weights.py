"""From scores s to weights p: the online softmax, and how the backward pass recomputes it.

Each query has three running values, which every tile of keys updates:

    row_max = max(s)        row_sum = sum(exp(s - row_max))        acc = sum(exp(s - row_max) * v)

At the end, out = acc / row_sum, and the log-sum-exp is lse = row_max + log(row_sum).

`lse_rest` is the rounding error of that last addition. If a mask adds -1e9 to all of a row's scores, float32 rounds lse
to -1e9, and log(row_sum) is lost. The backward pass needs it, so it takes p = exp(s - lse - lse_rest).

With `rules.UNSCALED`, s is the bare product, while row_max is scaled and in base 2, so that a weight costs one fma and
one exp2. Otherwise the subtraction comes first: a mask may hold the lowest finite value, which times log2(e) would
overflow.
"""

import triton
import triton.language as tl

from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.heads import padded, row_number
from kgen.primitives.attention.scores import of_head
from kgen.primitives.online_softmax import FLOAT32_MAX, LOG2_E
from kgen.primitives.tiles import untag

LOWEST = tl.constexpr(-FLOAT32_MAX.value)
"""Where `row_max` starts. From -inf, a tile of -inf would give NaN."""

# The *terms*: what the backward pass keeps for each query. delta = dout . out - dlse.
LSE, DELTA, LSE_REST, TERMS = (tl.constexpr(index) for index in range(4))
TERM_ROWS = tl.constexpr(128)
TERM_STEP = tl.constexpr(4)
"""The TMA unit starts a tile on a multiple of 16 bytes, and so each sequence of a packed batch does."""


@triton.jit
def initial_state(sizes, ROWS: tl.constexpr):
    """`acc`, `row_max` and `row_sum`, before the first key."""
    acc = tl.zeros([ROWS, padded(sizes.VALUE_HEAD)], tl.float32)
    return acc, tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def weights_of(scores, row_max, rules):
    """p = exp(s - row_max)"""
    return tl.exp2(scores * (rules.scale * LOG2_E) - row_max if rules.UNSCALED else (scores - row_max) * LOG2_E)


@triton.jit
def rescale_factor(old_max, row_max, rules):
    """exp(old_max - row_max), which turns a sum of exp(s - old_max) into one of exp(s - row_max)."""
    return tl.exp2(old_max - row_max if rules.UNSCALED else (old_max - row_max) * LOG2_E)


@triton.jit
def fold(scores, old_max, row_sum, rules):
    """One step of the online softmax. The caller finishes it with acc = acc * rescale + p @ v.

    row_max = max(old_max, max(s))        p = exp(s - row_max)
    rescale = exp(old_max - row_max)      row_sum = row_sum * rescale + sum(p)
    """
    weights, rescale, row_max = step(scores, tl.max(scores, 1), old_max, rules)
    return weights, rescale, row_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def step(scores, tile_max, old_max, rules):
    """`fold`, without its two reductions."""
    row_max = tl.maximum(old_max, tile_max * (rules.scale * LOG2_E) if rules.UNSCALED else tile_max)
    return weights_of(scores, row_max[:, None], rules), rescale_factor(old_max, row_max, rules), row_max


@triton.jit
def normaliser(row_sum, rules):
    """1 / row_sum, times dropout's boost. It is 0 for a row with no keys, whose output is then zeros."""
    return boosted(tl.where(row_sum == 0, 0.0, 1 / row_sum), rules)


@triton.jit
def finish(row_max, row_sum, rows, rules):
    """The factor that makes the output of acc, and then row_max and row_sum. A sink is one more score, of no value."""
    if rules.sinks is None:
        factor = normaliser(row_sum, rules)
    else:
        sink, old_max = _sink(rows, rules), row_max
        row_max = tl.maximum(old_max, sink)
        rescale = rescale_factor(old_max, row_max, rules)
        row_sum = row_sum * rescale + rescale_factor(sink, row_max, rules)
        factor = normaliser(row_sum, rules) * rescale
    if rules.v_scale is not None:
        factor *= of_head(rules.v_scale, rows.group.kv_head)
    return factor, row_max, row_sum


@triton.jit
def _sink(rows, rules):
    """In the units of row_max."""
    return of_head(rules.sinks, rows.head) * (LOG2_E if rules.UNSCALED else 1.0)


@triton.jit
def sink_gradient(terms, rows, rules):
    """Each query's share: ds = p * (dp - delta), where dp is 0."""
    return -rescale_factor(_sink(rows, rules) - terms[LSE], terms[LSE_REST], rules) * terms[DELTA]


@triton.jit
def store_lse(lse, lse_rest, rows, row_max, row_sum, sizes, rules):
    """lse = row_max + log(row_sum)"""
    if rules.UNSCALED:
        row_max = row_max * (1 / LOG2_E)
    log_sum = tl.log(row_sum)
    if rules.maxima is not None:
        tl.store(rules.maxima + row_number(rows, sizes), tl.where(row_sum == 0, log_sum, row_max), rows.live)
    tl.store(lse + row_number(rows, sizes), row_max + log_sum, rows.live)
    if lse_rest is not None:
        # lse_rest = (row_max - lse) + log(row_sum), which is 0 in exact arithmetic
        rest = tl.where(row_sum == 0, 0.0, (row_max - (row_max + log_sum)) + log_sum)
        tl.store(lse_rest + row_number(rows, sizes), rest, rows.live)


@triton.jit
def term_pitch(sizes):
    columns = untag(sizes.queries)
    if sizes.work is not None:
        columns += untag(sizes.work.sequences) * TERM_STEP
    return tl.cdiv(columns, TERM_ROWS) * TERM_ROWS


@triton.jit
def term_column(group, query):
    if len(group.sequence):
        query += (group.sequence.first_query // TERM_STEP + group.sequence.number + 1) * TERM_STEP
    return query


@triton.jit
def term_pointers(terms, rows, TERM: tl.constexpr, sizes):
    """`terms` is [heads, TERMS, queries], with the queries padded to whole tiles."""
    return terms + (rows.head_number * TERMS + TERM) * term_pitch(sizes) + term_column(rows.group, rows.query)


@triton.jit
def terms_of(lse, lse_rest, delta, rows, sizes, rules):
    """Padding and rows with no keys get an lse of +inf, so that their weights are 0."""
    row_lse = tl.load(lse + row_number(rows, sizes), rows.live, -float("inf"))
    is_empty = row_lse == -float("inf")
    row_lse = tl.where(is_empty, float("inf"), row_lse * LOG2_E if rules.UNSCALED else row_lse)
    row_rest = 0.0 if lse_rest is None else tl.load(lse_rest + row_number(rows, sizes), rows.live, 0.0)
    return row_lse, tl.where(is_empty, 0.0, delta), row_rest


@triton.jit
def store_terms(terms, rows, values, sizes):
    for term in tl.static_range(TERMS):
        tl.store(term_pointers(terms, rows, term, sizes), values[term], None if sizes.work is None else rows.live)


@triton.jit
def load_terms(terms, rows, sizes):
    return (
        tl.load(term_pointers(terms, rows, LSE, sizes), rows.live, float("inf")),
        tl.load(term_pointers(terms, rows, DELTA, sizes), rows.live, 0.0),
        tl.load(term_pointers(terms, rows, LSE_REST, sizes), rows.live, 0.0),
    )


@triton.jit
def load_padded_terms(terms, rows, sizes):
    """For a tile of one head that starts at a multiple of its size. With no bounds, the loads are wide."""
    return (
        tl.load(term_pointers(terms, rows, LSE, sizes)),
        tl.load(term_pointers(terms, rows, DELTA, sizes)),
        tl.load(term_pointers(terms, rows, LSE_REST, sizes)),
    )


@triton.jit
def recomputed(scores, lse, lse_rest, rules):
    """p = exp(s - lse - lse_rest), which is normalised. Only an additive mask or a score_mod needs `lse_rest`."""
    if rules.SCORE_MOD is not None or (rules.mask is not None and rules.mask.ptr.dtype.element_ty.is_floating()):
        weights = tl.exp2((scores - lse) * LOG2_E - lse_rest * LOG2_E)
    else:
        weights = weights_of(scores, lse, rules)
    return weights


@triton.jit
def score_gradient(weights, weight_gradient, delta, rows, key, rules):
    """ds = p * (dp - delta), where dp = dout . v is the weights' gradient, taken back through dropout."""
    return weights * (boosted(dropped(weight_gradient, rows, key, rules), rules) - delta)
