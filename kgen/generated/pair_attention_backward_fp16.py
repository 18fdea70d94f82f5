# Rendered from kgen/templates/pair_attention_backward.py.jinja by `kgen generate`. Do not edit.
"""Pair attention's gradients over float16. The maths is that of attention_backward, with a gate and a bias.

With o the attention before the gate, so that out = o * sigmoid(gate):

    do = dout * sigmoid(gate)                       delta = do . o = dout . out
    dgate = dout * out * (1 - sigmoid(gate))        dbias = the sum of ds over the bias's sharers

So o need not be kept. But out is rounded, and where one key has most of the weight, the error in delta is as large as
dp - delta. An exact row of ds sums to 0, so the row's actual sum is that error. The dq kernel finds it, and corrects
both its own result and the delta that the other kernels read.

Each kernel owns the gradient that it sums: there are no atomics, and results repeat.
"""

import triton
import triton.language as tl

from kgen.primitives.attention import heads, pairs, weights
from kgen.primitives.attention.pairs import dot
from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import untag

NO_WEIGHT = tl.constexpr(-float("inf"))
"""The mark of a masked key where only ds is needed. A replaced score has no gradient, and p = 0 makes ds 0."""


@triton.jit
def _p_and_ds(q, k, v, do, terms, bias, marks, rules):
    """p = exp(s - lse), and ds = p * (dp - delta), where dp = do @ v.T."""
    lse, delta, lse_rest = terms
    products, dp = dot(q, k.T, None, rules), dot(do, v.T, None, rules)
    p = pairs.recomputed(pairs.scored(products, bias, marks, rules), lse, lse_rest)
    return p, p * (dp - delta)


@triton.jit
def pair_attention_dq_fp16(
    q, k, v, gate, dout, out, lse, lse_rest, do, terms, dq, dgate, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr
):
    """A program holds ROWS queries. It runs first, and stores `do` and the padded `terms` for the other kernels."""
    block = pairs.block_of(tl.program_id(0), weights.term_pitch(sizes), sizes, ROWS, 1)
    group, query, key = pairs.group_of(block, 0, sizes), tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[None, :]
    rows = pairs.queries_from(block.start, query, group, sizes)
    q_tile, do_tile = heads.load_rows(q, rows, sizes.HEAD), heads.load_rows(dout, rows, sizes.HEAD)
    dout_out = do_tile.to(tl.float32) * heads.load_rows(out, rows, sizes.HEAD).to(tl.float32)
    row_terms = weights.terms_of(lse, lse_rest, tl.sum(dout_out, 1, keep_dims=True), rows, sizes, rules)
    if gate is not None:
        sigmoid, complement = pairs.sigmoids(heads.load_rows(gate, rows, sizes.HEAD))
        do_tile = narrowed(do_tile * sigmoid, do_tile.dtype)
        heads.store_rows(dgate, rows, dout_out * complement, sizes.HEAD)
        heads.store_rows(do, rows, do_tile.to(tl.float32), sizes.HEAD)
    dq_tile, mean_key = tl.zeros(q_tile.shape, tl.float32), tl.zeros(q_tile.shape, tl.float32)
    delta_error = tl.zeros([ROWS, 1], tl.float32)
    for start in range(0, tl.where(rows.first < rows.end, untag(sizes.keys), 0), KEYS):
        k_tile, v_tile = pairs.load_both(k, v, group, start, untag(sizes.keys), sizes, KEYS)
        bias = pairs.load_bias(group, block.start, start, query, key, sizes, rules)
        marks = pairs.load_marks(group, start, key, sizes, rules, NO_WEIGHT)
        p, ds = _p_and_ds(q_tile, k_tile, v_tile, do_tile, row_terms, bias, marks, rules)
        # dq += ds @ k, and mean_key += p @ k
        dq_tile, mean_key = dot(ds, k_tile, dq_tile, rules), dot(p, k_tile, mean_key, rules)
        delta_error += tl.sum(ds, 1, keep_dims=True)
    # With delta corrected, ds is less by p * delta_error, and so dq by delta_error * mean_key.
    heads.store_rows(dq, rows, (dq_tile - delta_error * mean_key) * rules.scale, sizes.HEAD)
    weights.store_terms(terms, rows, (row_terms[0], row_terms[1] + delta_error, row_terms[2]), sizes)


@triton.jit
def pair_attention_dkv_fp16(q, k, v, do, terms, dk, dv, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """A program holds KEYS keys. Its tiles are transposed, so that p and ds are left operands and stay in registers."""
    block = pairs.block_of(tl.program_id(0), untag(sizes.keys), sizes, KEYS, 1)
    group, query, key = pairs.group_of(block, 0, sizes), tl.arange(0, ROWS)[None, :], tl.arange(0, KEYS)[:, None]
    k_tile, v_tile = pairs.load_both(k, v, group, block.start, untag(sizes.keys), sizes, KEYS)
    marks = pairs.load_marks(group, block.start, key, sizes, rules, pairs.PADDED)
    dk_tile, dv_tile = tl.zeros(k_tile.shape, tl.float32), tl.zeros(v_tile.shape, tl.float32)
    for start in range(0, untag(sizes.queries), ROWS):
        q_tile, do_tile = pairs.load_both(q, do, group, start, untag(sizes.queries), sizes, ROWS)
        bias = pairs.load_bias(group, start, block.start, query, key, sizes, rules)
        rows = pairs.queries_from(start, query, group, sizes)
        lse, delta, lse_rest = weights.load_padded_terms(terms, rows, sizes)
        # k @ q.T, dp.T = v @ do.T, and p = exp(s - lse)
        products, dp = dot(k_tile, q_tile.T, None, rules), dot(v_tile, do_tile.T, None, rules)
        p = pairs.recomputed(pairs.scored(products, bias, marks, rules), lse, lse_rest)
        dv_tile = dot(p, do_tile, dv_tile, rules)  # dv += p.T @ do
        dk_tile = dot(p * (dp - delta), q_tile, dk_tile, rules)  # dk += ds.T @ q
    if rules.REPLACES:  # a replaced score does not depend on k
        dk_tile = tl.where(marks == 0, dk_tile, 0.0)
    live = block.start + key < untag(sizes.keys)
    heads.store(dk, group, group.kv_head, block.start + key, live, dk_tile * rules.scale, sizes.HEAD)
    heads.store(dv, group, group.kv_head, block.start + key, live, dv_tile, sizes.HEAD)


@triton.jit(do_not_specialize=["parts"])
def pair_attention_dbias_fp16(
    q, k, v, do, terms, partials, parts, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr
):
    """A program holds a tile of the bias, and sums ds over one of `parts` of its sharers. `partials` is float32."""
    queries, keys, count = untag(sizes.queries), untag(sizes.keys), untag(sizes.batch[1])
    across, down = tl.cdiv(keys, KEYS), tl.cdiv(queries, ROWS)
    first_key, first = tl.program_id(0) % across * KEYS, tl.program_id(0) // across % down * ROWS
    matrix, part = tl.program_id(0) // across // down // parts, tl.program_id(0) // across // down % parts
    block = pairs.PairBlock(matrix // untag(sizes.kv_heads), part, matrix % untag(sizes.kv_heads), first)
    query, key, acc = tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[None, :], tl.zeros([ROWS, KEYS], tl.float32)
    bias = pairs.load_bias(pairs.group_of(block, 0, sizes), first, first_key, query, key, sizes, rules)
    for index in range(0, count - part, parts):
        group = pairs.group_of(block, index, sizes)
        q_tile, do_tile = pairs.load_both(q, do, group, first, queries, sizes, ROWS)
        k_tile, v_tile = pairs.load_both(k, v, group, first_key, keys, sizes, KEYS)
        marks = pairs.load_marks(group, first_key, key, sizes, rules, NO_WEIGHT)
        row_terms = weights.load_padded_terms(terms, pairs.queries_from(first, query, group, sizes), sizes)
        acc += _p_and_ds(q_tile, k_tile, v_tile, do_tile, row_terms, bias, marks, rules)[1]  # dbias += ds
    place = ((matrix.to(tl.int64) * parts + part) * queries + first + query) * keys + first_key + key
    tl.store(partials + place, acc, (first + query < queries) & (first_key + key < keys))


@triton.jit(do_not_specialize=["parts"])
def pair_attention_merge_fp16(partials, parts, dbias, sizes, TILE: tl.constexpr):
    """Sums `partials`, which is [B * H, parts, Q * K]."""
    size = tl.cast(untag(sizes.queries), tl.int64) * untag(sizes.keys)
    matrix, tile = tl.program_id(0) // tl.cdiv(size, TILE), tl.program_id(0) % tl.cdiv(size, TILE)
    place, acc = tile * TILE + tl.arange(0, TILE), tl.zeros([TILE], tl.float32)
    for part in range(parts):
        acc += tl.load(partials + (matrix * parts + part) * size + place, place < size)
    tl.store(dbias + matrix * size + place, narrowed(acc, dbias.dtype.element_ty), place < size)
