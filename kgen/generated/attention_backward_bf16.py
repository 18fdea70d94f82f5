# Rendered from kgen/templates/attention_backward.py.jinja by `kgen generate`. Do not edit.
"""Attention's gradients over bfloat16, for any GPU from sm_80 on.

With s the scores, and delta = dout . out - dlse for each query:

    p = exp(s - lse)        dp = dout @ v.T             ds = p * (dp - delta)        dmask = ds
    dv = p.T @ dout         dq = scale * ds @ k         dk = scale * ds.T @ q

Each kernel recomputes p and owns the gradient that it sums. So there are no atomics, and results repeat exactly.
"""

import triton
import triton.language as tl

from kgen.primitives.attention import captured, heads, tile_lists, weights, work
from kgen.primitives.attention.band import band_of, keys_seen, queries_seeing
from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.matmul import dot
from kgen.primitives.attention.scores import load_mask, masked, modified, positions, through
from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import offset, unravel, untag


@triton.jit
def _find_terms(dout, dlse, out, lse, lse_rest, terms, dsinks, group, head, start, sizes, rules, ROWS: tl.constexpr):
    rows = heads.rows_of(group, head % sizes.GROUP, start + tl.arange(0, ROWS)[:, None], start, start + ROWS, sizes)
    dout_tile, out_tile = heads.load_rows(dout, rows, sizes.VALUE_HEAD), heads.load_rows(out, rows, sizes.VALUE_HEAD)
    # delta = dout . out - dlse
    delta = tl.sum(dout_tile.to(tl.float32) * out_tile.to(tl.float32), 1, keep_dims=True)
    if dlse is not None:
        delta -= tl.load(dlse + heads.row_number(rows, sizes), rows.live)
    row_terms = weights.terms_of(lse, lse_rest, delta, rows, sizes, rules)
    weights.store_terms(terms, rows, row_terms, sizes)
    if dsinks is not None:
        tl.store(dsinks + heads.row_number(rows, sizes), weights.sink_gradient(row_terms, rows, rules), rows.live)


@triton.jit
def attention_terms_bf16(dout, dlse, out, lse, lse_rest, terms, dsinks, sizes, rules, ROWS: tl.constexpr):
    """Stores each query's lse, delta and lse_rest, which the other kernels read, and its share of a sink's gradient."""
    SLICES: tl.constexpr = weights.TERM_ROWS // ROWS
    if sizes.work is None:
        blocks = tl.cdiv(untag(sizes.queries), weights.TERM_ROWS) * SLICES
        head, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS
        group = heads.group_of(head // sizes.GROUP, sizes)
        _find_terms(dout, dlse, out, lse, lse_rest, terms, dsinks, group, head, start, sizes, rules, ROWS)
    else:
        count = work.item_count(sizes.work) * untag(sizes.kv_heads) * sizes.GROUP * SLICES
        for turn in range(tl.cdiv(count - tl.program_id(0), tl.num_programs(0))):
            number = turn * tl.num_programs(0) + tl.program_id(0)
            group, item = heads.listed_block(number // SLICES // sizes.GROUP, sizes)
            head, start = number // SLICES, (item.block * SLICES + number % SLICES) * ROWS
            _find_terms(dout, dlse, out, lse, lse_rest, terms, dsinks, group, head, start, sizes, rules, ROWS)


@triton.jit
def _gradients(products, dp, terms, rows, key, first_key, is_partial, band, sizes, rules):
    """p, ds, and ds taken back through `modified`."""
    lse, delta, lse_rest = terms
    scores, slope = modified(products, rows, key, rules)
    mask = load_mask(rows, key, is_partial, sizes, rules)
    # p = exp(s - lse), and ds = p * (dp - delta)
    p = weights.recomputed(masked(scores, mask, rows, key, first_key, band, rules), lse, lse_rest, rules)
    ds = weights.score_gradient(p, dp, delta, rows, key, rules)
    return p, ds, through(ds, slope, rules)


@triton.jit
def attention_dq_bf16(q, k, v, dout, terms, dq, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """A program holds ROWS queries, as in the forward pass."""
    rows = heads.query_block(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, dout_tile = heads.load_rows(q, rows, sizes.HEAD), heads.load_rows(dout, rows, sizes.VALUE_HEAD)
    row_terms, dq_tile = weights.load_terms(terms, rows, sizes), tl.zeros(q_tile.shape, tl.float32)
    entries = tile_lists.list_of(rows.group, tl.program_id(0), rules)
    for step in range(tile_lists.count(entries, tl.cdiv(end, KEYS) - first // KEYS)):
        start, is_partial = tile_lists.start_at(entries, step, first, KEYS)
        key = start + tl.arange(0, KEYS)
        k_tile, v_tile = heads.load_keys(k, v, rows.group, key, first, end, sizes)
        # q @ k.T, and dp = dout @ v.T
        products, dp = dot(q_tile, k_tile.T, None, rules.TF32), dot(dout_tile, v_tile.T, None, rules.TF32)
        _, _, ds = _gradients(products, dp, row_terms, rows, key[None, :], start, is_partial, band, sizes, rules)
        dq_tile = dot(ds, k_tile, dq_tile, rules.TF32)  # dq += ds @ k
    heads.store_rows(dq, rows, dq_tile * rules.scale, sizes.HEAD)


@triton.jit
def attention_dkv_bf16(q, k, v, dout, terms, dk, dv, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """A program holds KEYS keys. Its tiles are transposed, so that p and ds are left operands and stay in registers."""
    group, start = heads.key_block(tl.program_id(0), sizes, KEYS)
    band, key = band_of(group, sizes, rules), start + tl.arange(0, KEYS)
    first_key, end_key = keys_seen(band, 0, band.queries, rules)
    k_tile, v_tile = heads.load_keys(k, v, group, key, first_key, end_key, sizes)
    dk_tile, dv_tile = tl.zeros(k_tile.shape, tl.float32), tl.zeros(v_tile.shape, tl.float32)
    first, end = queries_seeing(band, start, start + KEYS, rules)
    entries = tile_lists.list_of(group, tl.program_id(0), rules)
    for member in range(sizes.GROUP):
        for step in range(tile_lists.count(entries, tl.cdiv(end, ROWS) - first // ROWS)):
            first_query, is_partial = tile_lists.start_at(entries, step, first, ROWS)
            query, bounds = first_query + tl.arange(0, ROWS), (first_query, first_query + ROWS)
            down = heads.rows_of(group, member, query[:, None], *bounds, sizes)
            rows = heads.rows_of(group, member, query[None, :], *bounds, sizes)
            q_tile, dout_tile = heads.load_rows(q, down, sizes.HEAD), heads.load_rows(dout, down, sizes.VALUE_HEAD)
            # k @ q.T, and dp.T = v @ dout.T
            products, dp = dot(k_tile, q_tile.T, None, rules.TF32), dot(v_tile, dout_tile.T, None, rules.TF32)
            row_terms = weights.load_terms(terms, rows, sizes)
            p, _, ds = _gradients(products, dp, row_terms, rows, key[:, None], start, is_partial, band, sizes, rules)
            # dv += dropout(p).T @ dout, and dk += ds.T @ q
            dv_tile = dot(dropped(p, rows, key[:, None], rules), dout_tile, dv_tile, rules.TF32)
            dk_tile = dot(ds, q_tile, dk_tile, rules.TF32)
    heads.store_keys(dk, group, key[:, None], dk_tile * rules.scale, sizes, sizes.HEAD)
    heads.store_keys(dv, group, key[:, None], boosted(dv_tile, rules), sizes, sizes.VALUE_HEAD)


@triton.jit(do_not_specialize=["count", "copies"])
def attention_dcaptured_bf16(
    q, k, v, dout, terms, sums, starts, count, copies, sizes, rules,
    ADD_GRADIENTS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    """Takes ds back through a score_mod, to the tensors that it captures. A program holds ROWS queries of one head."""
    head_count = untag(sizes.groups) * sizes.GROUP
    head, rank = tl.program_id(0) % head_count, tl.program_id(0) // head_count
    group = heads.group_of(head // sizes.GROUP, sizes)
    first_query = (tl.cdiv(untag(sizes.queries), ROWS) - 1 - rank) * ROWS
    query = first_query + tl.arange(0, ROWS)[:, None]
    rows = heads.rows_of(group, head % sizes.GROUP, query, first_query, first_query + ROWS, sizes)
    band, entries = band_of(group, sizes, rules), tile_lists.list_of(group, rank, rules)
    q_tile, dout_tile = heads.load_rows(q, rows, sizes.HEAD), heads.load_rows(dout, rows, sizes.VALUE_HEAD)
    row_terms = weights.load_terms(terms, rows, sizes)
    copy = (tl.program_id(0) + rank) % copies * count.to(tl.int64)
    for step in range(tile_lists.count(entries, tl.cdiv(band.length, KEYS))):
        start, is_partial = tile_lists.start_at(entries, step, 0, KEYS)
        key = start + tl.arange(0, KEYS)
        k_tile, v_tile = heads.load_keys(k, v, group, key, 0, band.length, sizes)
        products, dp = dot(q_tile, k_tile.T, None, rules.TF32), dot(dout_tile, v_tile.T, None, rules.TF32)
        p, ds, _ = _gradients(products, dp, row_terms, rows, key[None, :], start, is_partial, band, sizes, rules)
        target = captured.Target(sums, starts, copy, rows.live & (p != 0))
        ADD_GRADIENTS(ds, products * rules.scale, *positions(rows, key[None, :]), rules.score_values, target)


@triton.jit
def attention_dmask_bf16(q, k, v, dout, terms, dmask, sharing, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """A program holds one tile of the mask, and sums ds over the heads, and perhaps the queries, that share it."""
    queries, keys = untag(sizes.queries), untag(sizes.keys)
    query_tiles, key_tiles = tl.cdiv(queries, ROWS), tl.cdiv(keys, KEYS)
    matrix, start = tl.program_id(0) // key_tiles, tl.program_id(0) % key_tiles * KEYS
    if sharing.ONE_ROW:
        first_tile, tiles = 0, query_tiles
    else:
        matrix, first_tile, tiles = matrix // query_tiles, matrix % query_tiles, 1
    key, acc = start + tl.arange(0, KEYS), tl.zeros([ROWS, KEYS], tl.float32)
    first_head = offset(unravel(matrix, sharing.own), sharing.head_strides)
    for step in range(untag(sharing.sharers) * tiles):
        head = (first_head + offset(unravel(step // tiles, sharing.shared), sharing.head_strides)).to(tl.int32)
        group, first_query = heads.group_of(head // sizes.GROUP, sizes), (first_tile + step % tiles) * ROWS
        query = first_query + tl.arange(0, ROWS)[:, None]
        rows = heads.rows_of(group, head % sizes.GROUP, query, first_query, first_query + ROWS, sizes)
        band = band_of(group, sizes, rules)
        first, end = keys_seen(band, rows.first, rows.end, rules)
        if (first < start + KEYS) & (start < end):
            k_tile, v_tile = heads.load_keys(k, v, group, key, first, end, sizes)
            products = dot(heads.load_rows(q, rows, sizes.HEAD), k_tile.T, None, rules.TF32)
            dp = dot(heads.load_rows(dout, rows, sizes.VALUE_HEAD), v_tile.T, None, rules.TF32)
            row_terms = weights.load_terms(terms, rows, sizes)
            # dmask += ds
            acc += _gradients(products, dp, row_terms, rows, key[None, :], start, True, band, sizes, rules)[1]
    if sharing.ONE_ROW:
        acc, row, live = tl.sum(acc, 0, keep_dims=True), matrix.to(tl.int64), key[None, :] < keys
    else:
        own_query = first_tile * ROWS + tl.arange(0, ROWS)[:, None]
        row, live = matrix.to(tl.int64) * queries + own_query, (own_query < queries) & (key[None, :] < keys)
    tl.store(dmask + row * keys + key[None, :], narrowed(acc, dmask.dtype.element_ty), live)
