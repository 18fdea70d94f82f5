# Rendered from kgen/templates/attention_sliced.py.jinja by `kgen generate`. Do not edit.
"""Attention and its gradients over wide float32 heads. The maths is that of attention and attention_backward.

A float32 product takes each operand in three pieces, and whole rows of those do not fit on an SM. So a first launch
for each input writes its pieces to memory. A program then holds nothing but one result, and reads the pieces a *slice*
of columns at a time.
"""

import triton
import triton.language as tl

from kgen.primitives.attention import heads, matmul, slices, tile_lists, weights
from kgen.primitives.attention.band import band_of, keys_seen, queries_seeing
from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.scores import load_mask, masked, modified, through
from kgen.primitives.tiles import untag


@triton.jit
def attention_pieces_fp32(x, pieces, length, sizes, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):
    """`x` has HEADS heads in each group, of `length` rows."""
    blocks = tl.cdiv(untag(length), ROWS)
    head, row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    group = heads.group_of(head // HEADS, sizes)
    column = tl.program_id(1) * slices.SLICE + tl.arange(0, slices.SLICE)[None, :]
    place, live = heads.pointers(x, group, group.kv_head * HEADS + head % HEADS, row, column), row < untag(length)
    values = matmul.pieces_of(tl.load(place, live & (column < SIZE), 0.0))
    places = slices.pointers(pieces, head.to(tl.int64) * untag(length) + row, column, SIZE)
    for i in tl.static_range(3):
        tl.store(places[i], values[i], live)


@triton.jit
def attention_sliced_fp32(
    q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    rows = heads.query_block(tl.program_id(0), sizes, ROWS)
    band, acc = band_of(rows.group, sizes, rules), slices.zeros(ROWS, sizes.VALUE_HEAD)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    _, row_max, row_sum = weights.initial_state(sizes, ROWS)
    entries = tile_lists.list_of(rows.group, tl.program_id(0), rules)
    for step in range(tile_lists.count(entries, tl.cdiv(end, KEYS) - first // KEYS)):
        start, is_partial = tile_lists.start_at(entries, step, first, KEYS)
        key = start + tl.arange(0, KEYS)
        keys = slices.of_keys(rows.group, key[:, None], first, end, sizes)
        products = slices.product(q, slices.of_queries(rows, sizes), k, keys, sizes.HEAD)
        mask = load_mask(rows, key[None, :], is_partial, sizes, rules)
        scores = modified(products, rows, key[None, :], rules)[0]
        scores = masked(scores, mask, rows, key[None, :], start, band, rules)
        p, rescale, row_max, row_sum = weights.fold(scores, row_max, row_sum, rules)
        # acc = acc * rescale + dropout(p) @ v
        acc = slices.scaled(acc, rescale[:, None])
        acc = slices.add_product(acc, dropped(p, rows, key[None, :], rules), v, keys, sizes.VALUE_HEAD)
    factor, row_max, row_sum = weights.finish(row_max[:, None], row_sum[:, None], rows, rules)
    acc = slices.scaled(acc, factor)
    slices.store(out, rows.group, rows.head, rows.query, rows.live, acc, sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, rows, row_max, row_sum, sizes, rules)


@triton.jit
def _weights(products, terms, rows, key, first_key, is_partial, band, sizes, rules):
    """p = exp(s - lse), and p times the derivative of `modified`."""
    scores, slope = modified(products, rows, key, rules)
    mask = load_mask(rows, key, is_partial, sizes, rules)
    scores_seen = masked(scores, mask, rows, key, first_key, band, rules)
    p = weights.recomputed(scores_seen, terms[weights.LSE], terms[weights.LSE_REST], rules)
    return p, through(p, slope, rules)


@triton.jit
def attention_dq_sliced_fp32(
    q, k, v, dout, terms, dq, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    rows = heads.query_block(tl.program_id(0), sizes, ROWS)
    band, queries = band_of(rows.group, sizes, rules), slices.of_queries(rows, sizes)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    row_terms, acc = weights.load_terms(terms, rows, sizes), slices.zeros(ROWS, sizes.HEAD)
    entries = tile_lists.list_of(rows.group, tl.program_id(0), rules)
    for step in range(tile_lists.count(entries, tl.cdiv(end, KEYS) - first // KEYS)):
        start, is_partial = tile_lists.start_at(entries, step, first, KEYS)
        key = start + tl.arange(0, KEYS)
        keys = slices.of_keys(rows.group, key[:, None], first, end, sizes)
        products = slices.product(q, queries, k, keys, sizes.HEAD)
        _, p = _weights(products, row_terms, rows, key[None, :], start, is_partial, band, sizes, rules)
        dp = slices.product(dout, queries, v, keys, sizes.VALUE_HEAD)
        ds = weights.score_gradient(p, dp, row_terms[weights.DELTA], rows, key[None, :], rules)
        acc = slices.add_product(acc, ds, k, keys, sizes.HEAD)  # dq += ds @ k
    slices.store(dq, rows.group, rows.head, rows.query, rows.live, slices.scaled(acc, rules.scale), sizes.HEAD)


@triton.jit
def attention_dk_sliced_fp32(
    q, k, v, dout, terms, dk, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    blocks = tl.cdiv(untag(sizes.keys), KEYS)
    group, start = heads.group_of(tl.program_id(0) // blocks, sizes), tl.program_id(0) % blocks * KEYS
    band, key = band_of(group, sizes, rules), start + tl.arange(0, KEYS)[:, None]
    keys = slices.of_keys(group, key, *keys_seen(band, 0, untag(sizes.queries), rules), sizes)
    acc = slices.zeros(KEYS, sizes.HEAD)
    first, end = queries_seeing(band, start, start + KEYS, rules)
    entries = tile_lists.list_of(group, tl.program_id(0), rules)
    for member in range(sizes.GROUP):
        for step in range(tile_lists.count(entries, tl.cdiv(end, ROWS) - first // ROWS)):
            first_query, is_partial = tile_lists.start_at(entries, step, first, ROWS)
            query, bounds = first_query + tl.arange(0, ROWS), (first_query, first_query + ROWS)
            queries = slices.of_queries(heads.rows_of(group, member, query[:, None], *bounds, sizes), sizes)
            rows = heads.rows_of(group, member, query[None, :], *bounds, sizes)
            products = slices.product(k, keys, q, queries, sizes.HEAD)
            row_terms = weights.load_terms(terms, rows, sizes)
            _, p = _weights(products, row_terms, rows, key, start, is_partial, band, sizes, rules)
            dp = slices.product(v, keys, dout, queries, sizes.VALUE_HEAD)
            ds = weights.score_gradient(p, dp, row_terms[weights.DELTA], rows, key, rules)
            acc = slices.add_product(acc, ds, q, queries, sizes.HEAD)  # dk += ds.T @ q
    slices.store(dk, group, group.kv_head, key, key < untag(sizes.keys), slices.scaled(acc, rules.scale), sizes.HEAD)


@triton.jit
def attention_dv_sliced_fp32(
    q, k, v, dout, terms, dv, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    blocks = tl.cdiv(untag(sizes.keys), KEYS)
    group, start = heads.group_of(tl.program_id(0) // blocks, sizes), tl.program_id(0) % blocks * KEYS
    band, key = band_of(group, sizes, rules), start + tl.arange(0, KEYS)[:, None]
    keys = slices.of_keys(group, key, *keys_seen(band, 0, untag(sizes.queries), rules), sizes)
    acc = slices.zeros(KEYS, sizes.VALUE_HEAD)
    first, end = queries_seeing(band, start, start + KEYS, rules)
    entries = tile_lists.list_of(group, tl.program_id(0), rules)
    for member in range(sizes.GROUP):
        for step in range(tile_lists.count(entries, tl.cdiv(end, ROWS) - first // ROWS)):
            first_query, is_partial = tile_lists.start_at(entries, step, first, ROWS)
            query, bounds = first_query + tl.arange(0, ROWS), (first_query, first_query + ROWS)
            queries = slices.of_queries(heads.rows_of(group, member, query[:, None], *bounds, sizes), sizes)
            rows = heads.rows_of(group, member, query[None, :], *bounds, sizes)
            products = slices.product(k, keys, q, queries, sizes.HEAD)
            row_terms = weights.load_terms(terms, rows, sizes)
            p, _ = _weights(products, row_terms, rows, key, start, is_partial, band, sizes, rules)
            # dv += dropout(p).T @ dout
            acc = slices.add_product(acc, dropped(p, rows, key, rules), dout, queries, sizes.VALUE_HEAD)
    acc = slices.scaled(acc, boosted(1.0, rules))
    slices.store(dv, group, group.kv_head, key, key < untag(sizes.keys), acc, sizes.VALUE_HEAD)
