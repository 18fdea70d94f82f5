# Rendered from kgen/templates/attention.py.jinja by `kgen generate`. Do not edit.
"""Attention over bfloat16, for any GPU from sm_80 on.

A program holds ROWS queries, and takes the keys that they see KEYS at a time. No score is written to memory.
kgen.primitives.attention.weights defines acc, row_max, row_sum, lse and lse_rest.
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
    acc, row_max, row_sum = state
    key = start + tl.arange(0, KEYS)
    k, v = heads.load_keys(k, v, rows.group, key, first, end, sizes, STREAM)
    mask = load_mask(rows, key[None, :], sizes, rules)
    # s = mask(cap(scale * q @ k.T))
    scores = masked(capped(dot(q, k.T, None, rules.TF32), rules), mask, rows, key[None, :], start, band, rules)
    # p = exp(s - row_max), under the new row_max
    p, rescale, row_max, row_sum = weights.fold(scores, row_max, row_sum, rules)
    # acc = acc * rescale + dropout(p) @ v
    acc = dot(dropped(p, rows, key[None, :], rules), v, acc * rescale[:, None], rules.TF32)
    return acc, row_max, row_sum


@triton.jit
def attention_one_tile_bf16(q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows = heads.packed_rows(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.initial_state(sizes, ROWS)
    state = _attend(state, q_tile, k, v, rows, band, 0, first, end, sizes, rules, KEYS, False)
    acc, row_max, row_sum = state
    # out = acc / row_sum
    heads.store_rows(out, rows, acc * weights.normaliser(row_sum, rules)[:, None], sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, rows, row_max[:, None], row_sum[:, None], sizes, rules)


@triton.jit
def attention_online_bf16(q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows = heads.packed_rows(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.initial_state(sizes, ROWS)
    for tile in range(first // KEYS, tl.cdiv(end, KEYS)):
        state = _attend(state, q_tile, k, v, rows, band, tile * KEYS, first, end, sizes, rules, KEYS, False)
    acc, row_max, row_sum = state
    # out = acc / row_sum
    heads.store_rows(out, rows, acc * weights.normaliser(row_sum, rules)[:, None], sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, rows, row_max[:, None], row_sum[:, None], sizes, rules)


@triton.jit(do_not_specialize=["parts", "waves"])
def attention_split_bf16(
    q, k, v, partials, parts, waves, sizes, rules,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr, STREAM: tl.constexpr,
):
    """For few queries: `parts` programs share the keys. Each leaves its acc, row_max and row_sum in `partials`."""
    if PDL:
        gdc_launch_dependents()
    rows, part = heads.packed_rows(tl.program_id(0) // parts, sizes, ROWS), tl.program_id(0) % parts
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.initial_state(sizes, ROWS)
    tiles = tl.cdiv(end, KEYS) - first // KEYS
    for tile in range(first // KEYS + tiles * part // parts, first // KEYS + tiles * (part + 1) // parts):
        state = _attend(state, q_tile, k, v, rows, band, tile * KEYS, first, end, sizes, rules, KEYS, STREAM)
    acc, row_max, row_sum = state
    WIDTH: tl.constexpr = heads.padded(sizes.VALUE_HEAD)
    partial = partials + (heads.row_number(rows, sizes) * parts + part) * (WIDTH + 4)
    tl.store(partial + tl.arange(0, WIDTH)[None, :], acc, rows.live)
    tl.store(partial + WIDTH, row_max[:, None], rows.live)
    tl.store(partial + WIDTH + 1, row_sum[:, None], rows.live)


@triton.jit(do_not_specialize=["parts"])
def attention_merge_bf16(partials, parts, out, lse, lse_rest, sizes, rules, PDL: tl.constexpr):
    """Merges the parts, with one program for each query of each head.

    With PDL (programmatic dependent launch), it starts while the split kernel still runs.
    """
    head, query = tl.program_id(0) // untag(sizes.queries), tl.program_id(0) % untag(sizes.queries)
    row = heads.rows_of(heads.group_of(head // sizes.GROUP, sizes), head % sizes.GROUP, query, query, query + 1, sizes)
    WIDTH: tl.constexpr = heads.padded(sizes.VALUE_HEAD)
    LANES: tl.constexpr = 32
    # Each lane merges every 32nd part, so that threads meet only at the end.
    acc, maxes, sums = weights.initial_state(sizes, LANES)
    if PDL:
        gdc_wait()
    for start in range(0, parts, LANES):
        part = start + tl.arange(0, LANES)
        partial, live = partials + (heads.row_number(row, sizes) * parts + part) * (WIDTH + 4), part < parts
        part_accs = tl.load(partial[:, None] + tl.arange(0, WIDTH)[None, :], live[:, None], 0.0)
        part_maxes, part_sums = tl.load(partial + WIDTH, live, weights.LOWEST), tl.load(partial + WIDTH + 1, live, 0.0)
        # m = max(m1, m2), and acc = acc1 * exp(m1 - m) + acc2 * exp(m2 - m). The sums merge as acc does.
        new_maxes = tl.maximum(maxes, part_maxes)
        old, new = weights.rescale_factor(maxes, new_maxes, rules), weights.rescale_factor(part_maxes, new_maxes, rules)
        acc = acc * old[:, None] + part_accs * new[:, None]
        maxes, sums = new_maxes, sums * old + part_sums * new
    # The same across the lanes, and then out = acc / row_sum.
    row_max = tl.max(maxes)
    rescale = weights.rescale_factor(maxes, row_max, rules)
    merged, row_sum = tl.sum(acc * rescale[:, None], 0, keep_dims=True), tl.sum(sums * rescale)
    heads.store_rows(out, row, merged * weights.normaliser(row_sum, rules), sizes.VALUE_HEAD)
    weights.store_lse(lse, lse_rest, row, row_max, row_sum, sizes, rules)
