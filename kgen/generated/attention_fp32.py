# Rendered from kgen/templates/attention.py.jinja by `kgen generate`. Do not edit.
"""Attention over float32, for any GPU from sm_80 on.

A program holds ROWS queries, and takes the keys that they see KEYS at a time. No score is written to memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kgen.primitives.attention import heads, weights
from kgen.primitives.attention.band import band_of, keys_seen
from kgen.primitives.attention.dropout import dropped
from kgen.primitives.attention.matmul import dot
from kgen.primitives.attention.scores import capped, load_mask, masked
from kgen.primitives.tiles import untag


@triton.jit
def _attend(state, q, k, v, rows, band, start, first, end, sizes, rules, KEYS: tl.constexpr, STREAM: tl.constexpr):
    """Takes in the tile of keys at `start`. STREAM is for keys that no other program reads: L2 need not keep them."""
    weighted, top, total = state
    key = start + tl.arange(0, KEYS)
    k, v = heads.load_keys(k, v, rows.group, key, first, end, sizes, STREAM)
    mask = load_mask(rows, key[None, :], sizes, rules)
    scores = masked(capped(dot(q, k.T, None, rules.TF32), rules), mask, rows, key[None, :], start, band, rules)
    p, rescale, top, total = weights.fold(scores, top, total, rules)
    return dot(dropped(p, rows, key[None, :], rules), v, weighted * rescale[:, None], rules.TF32), top, total


@triton.jit
def attention_one_tile_fp32(q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows = heads.packed_rows(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.nothing_seen(sizes, ROWS)
    state = _attend(state, q_tile, k, v, rows, band, 0, first, end, sizes, rules, KEYS, False)
    weighted, top, total = state
    heads.store_rows(out, rows, weighted * weights.normaliser(total, rules)[:, None], sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, rows, top[:, None], total[:, None], sizes, rules)


@triton.jit
def attention_online_fp32(q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows = heads.packed_rows(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.nothing_seen(sizes, ROWS)
    for tile in range(first // KEYS, tl.cdiv(end, KEYS)):
        state = _attend(state, q_tile, k, v, rows, band, tile * KEYS, first, end, sizes, rules, KEYS, False)
    weighted, top, total = state
    heads.store_rows(out, rows, weighted * weights.normaliser(total, rules)[:, None], sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, rows, top[:, None], total[:, None], sizes, rules)


@triton.jit(do_not_specialize=["parts", "waves"])
def attention_split_fp32(
    q, k, v, partials, parts, waves, sizes, rules,
    ROWS: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr, STREAM: tl.constexpr,
):
    """For few queries: `parts` programs share the keys. Each leaves its sums, then its top and total, in `partials`."""
    if EARLY:
        gdc_launch_dependents()
    rows, part = heads.packed_rows(tl.program_id(0) // parts, sizes, ROWS), tl.program_id(0) % parts
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.nothing_seen(sizes, ROWS)
    tiles = tl.cdiv(end, KEYS) - first // KEYS
    for tile in range(first // KEYS + tiles * part // parts, first // KEYS + tiles * (part + 1) // parts):
        state = _attend(state, q_tile, k, v, rows, band, tile * KEYS, first, end, sizes, rules, KEYS, STREAM)
    weighted, top, total = state
    WIDTH: tl.constexpr = heads.padded(sizes.VALUE_HEAD)
    partial = partials + (heads.row_number(rows, sizes) * parts + part) * (WIDTH + 4)
    tl.store(partial + tl.arange(0, WIDTH)[None, :], weighted, rows.live)
    tl.store(partial + WIDTH, top[:, None], rows.live)
    tl.store(partial + WIDTH + 1, total[:, None], rows.live)


@triton.jit(do_not_specialize=["parts"])
def attention_merge_fp32(partials, parts, out, lse, lse_rest, sizes, rules, EARLY: tl.constexpr):
    """One program for each query of each head. If EARLY, it is launched while the split still runs."""
    head, query = tl.program_id(0) // untag(sizes.queries), tl.program_id(0) % untag(sizes.queries)
    row = heads.rows_of(heads.group_of(head // sizes.GROUP, sizes), head % sizes.GROUP, query, query, query + 1, sizes)
    WIDTH: tl.constexpr = heads.padded(sizes.VALUE_HEAD)
    LANES: tl.constexpr = 32
    # Each lane merges every 32nd part, so that threads meet only at the end.
    weighted, tops, totals = weights.nothing_seen(sizes, LANES)
    if EARLY:
        gdc_wait()
    for start in range(0, parts, LANES):
        part = start + tl.arange(0, LANES)
        partial, live = partials + (heads.row_number(row, sizes) * parts + part) * (WIDTH + 4), part < parts
        sums = tl.load(partial[:, None] + tl.arange(0, WIDTH)[None, :], live[:, None], 0.0)
        part_tops, part_totals = tl.load(partial + WIDTH, live, weights.LOWEST), tl.load(partial + WIDTH + 1, live, 0.0)
        new_tops = tl.maximum(tops, part_tops)
        old, new = weights.decay(tops, new_tops, rules), weights.decay(part_tops, new_tops, rules)
        weighted = weighted * old[:, None] + sums * new[:, None]
        tops, totals = new_tops, totals * old + part_totals * new
    top = tl.max(tops)
    rescale = weights.decay(tops, top, rules)
    merged, total = tl.sum(weighted * rescale[:, None], 0, keep_dims=True), tl.sum(totals * rescale)
    heads.store_rows(out, row, merged * weights.normaliser(total, rules), sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, row, top, total, sizes, rules)
