# Rendered from kgen/templates/attention.py.jinja by `kgen generate`. Do not edit.
"""Attention over float32, for any GPU from sm_80 on.

A program holds ROWS queries, and takes the keys that they see KEYS at a time. No score is written to memory.
kgen.primitives.attention.weights defines acc, row_max, row_sum, lse and lse_rest.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kgen.primitives.attention import heads, tile_lists, weights, work
from kgen.primitives.attention.band import band_of, keys_seen
from kgen.primitives.attention.dropout import dropped
from kgen.primitives.attention.matmul import dot, widened, widened_first
from kgen.primitives.attention.scores import load_mask, masked, modified, of_head
from kgen.primitives.tiles import untag


@triton.jit
def _attend(
    state, q, k, v, rows, band, start, is_partial, first, end, sizes, rules, KEYS: tl.constexpr,
    STREAM: tl.constexpr = False, pages=None, gain=None,
):
    """Takes in the tile of keys at `start`. STREAM is for keys that no other program reads: L2 need not keep them."""
    acc, row_max, row_sum = state
    key = start + tl.arange(0, KEYS)
    k, v = heads.load_keys(k, v, rows.group, key, first, end, sizes, STREAM, pages)
    # Few rows have little mask to read, and a branch around it takes so many registers that fewer programs fit.
    mask = load_mask(rows, key[None, :], is_partial, sizes, rules, EVERY_TILE=q.shape[0] <= 32)
    products = dot(q, widened(k, q.dtype).T, None, rules.TF32)
    if gain is not None:
        products *= gain
    # s = mask(modify(scale * q @ k.T))
    scores = modified(products, rows, key[None, :], rules)[0]
    scores = masked(scores, mask, rows, key[None, :], start, band, rules)
    # p = exp(s - row_max), under the new row_max
    p, rescale, row_max, row_sum = weights.fold(scores, row_max, row_sum, rules)
    # acc = acc * rescale + dropout(p) @ v
    acc = dot(dropped(p, rows, key[None, :], rules), widened_first(v, q.dtype), acc * rescale[:, None], rules.TF32)
    return acc, row_max, row_sum


@triton.jit
def _attend_to_part(q, k, v, rows, entries, part, parts, sizes, rules, KEYS: tl.constexpr, STREAM: tl.constexpr):
    """The state after one of several equal shares of the keys that these rows see."""
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.initial_state(sizes, rows.query.shape[0])
    gain = None if rules.k_scale is None else of_head(rules.k_scale, rows.group.kv_head)
    steps = tile_lists.count(entries, tl.cdiv(end, KEYS) - first // KEYS)
    # The table is read one tile ahead, so that K and V do not wait for it.
    ahead = heads.pages_of(rows.group, (first // KEYS + steps * part // parts) * KEYS, end, sizes, KEYS)
    for step in range(steps * part // parts, steps * (part + 1) // parts):
        start, is_partial = tile_lists.start_at(entries, step, first, KEYS)
        pages, ahead = ahead, heads.pages_of(rows.group, start + KEYS, end, sizes, KEYS)
        state = _attend(
            state, q_tile, k, v, rows, band, start, is_partial, first, end, sizes, rules, KEYS, STREAM, pages, gain
        )
    return state


@triton.jit
def _store(out, lse, lse_rest, rows, acc, row_max, row_sum, sizes, rules):
    factor, row_max, row_sum = weights.finish(row_max, row_sum, rows, rules)
    heads.store_rows(out, rows, acc * factor, sizes.VALUE_HEAD)  # out = acc / row_sum
    weights.store_lse(lse, lse_rest, rows, row_max, row_sum, sizes, rules)


@triton.jit
def attention_one_tile_fp32(q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows = heads.query_block(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.initial_state(sizes, ROWS)
    state = _attend(state, q_tile, k, v, rows, band, 0, True, first, end, sizes, rules, KEYS)
    acc, row_max, row_sum = state
    _store(out, lse, lse_rest, rows, acc, row_max[:, None], row_sum[:, None], sizes, rules)


@triton.jit
def attention_online_fp32(q, k, v, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows = heads.query_block(tl.program_id(0), sizes, ROWS)
    band = band_of(rows.group, sizes, rules)
    first, end = keys_seen(band, rows.first, rows.end, rules)
    q_tile, state = heads.load_rows(q, rows, sizes.HEAD), weights.initial_state(sizes, ROWS)
    entries = tile_lists.list_of(rows.group, tl.program_id(0), rules)
    for step in range(tile_lists.count(entries, tl.cdiv(end, KEYS) - first // KEYS)):
        start, is_partial = tile_lists.start_at(entries, step, first, KEYS)
        state = _attend(state, q_tile, k, v, rows, band, start, is_partial, first, end, sizes, rules, KEYS)
    acc, row_max, row_sum = state
    _store(out, lse, lse_rest, rows, acc, row_max[:, None], row_sum[:, None], sizes, rules)


@triton.jit
def _store_partial(partials, number, live, state):
    """`partials` has a row for each part of each query: its acc, row_max and row_sum, and padding."""
    acc, row_max, row_sum = state
    WIDTH: tl.constexpr = acc.shape[1]
    partial = partials + number * (WIDTH + 4)
    tl.store(partial + tl.arange(0, WIDTH)[None, :], acc, live)
    tl.store(partial + WIDTH, row_max[:, None], live)
    tl.store(partial + WIDTH + 1, row_sum[:, None], live)


@triton.jit
def _merged(partials, first, parts, sizes, rules, LANES: tl.constexpr):
    """The state of one query, from its partials, which start at `first`."""
    WIDTH: tl.constexpr = heads.padded(sizes.VALUE_HEAD)
    # Each lane merges its own share of the parts, so that threads meet only at the end.
    acc, maxes, sums = weights.initial_state(sizes, LANES)
    for start in range(0, parts, LANES):
        part = start + tl.arange(0, LANES)
        partial, live = partials + (first + part) * (WIDTH + 4), part < parts
        part_accs = tl.load(partial[:, None] + tl.arange(0, WIDTH)[None, :], live[:, None], 0.0)
        part_maxes, part_sums = tl.load(partial + WIDTH, live, weights.LOWEST), tl.load(partial + WIDTH + 1, live, 0.0)
        # m = max(m1, m2), and acc = acc1 * exp(m1 - m) + acc2 * exp(m2 - m). The sums merge as acc does.
        new_maxes = tl.maximum(maxes, part_maxes)
        old, new = weights.rescale_factor(maxes, new_maxes, rules), weights.rescale_factor(part_maxes, new_maxes, rules)
        acc = acc * old[:, None] + part_accs * new[:, None]
        maxes, sums = new_maxes, sums * old + part_sums * new
    # The same across the lanes.
    row_max = tl.max(maxes)
    rescale = weights.rescale_factor(maxes, row_max, rules)
    return tl.sum(acc * rescale[:, None], 0, keep_dims=True), row_max, tl.sum(sums * rescale)


@triton.jit(do_not_specialize=["parts", "waves"])
def attention_split_fp32(
    q, k, v, partials, parts, waves, sizes, rules,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr, STREAM: tl.constexpr,
):
    """For few queries: `parts` programs share the keys."""
    if PDL:
        gdc_launch_dependents()
    rows, part = heads.query_block(tl.program_id(0) // parts, sizes, ROWS), tl.program_id(0) % parts
    entries = tile_lists.list_of(rows.group, tl.program_id(0) // parts, rules)
    state = _attend_to_part(q, k, v, rows, entries, part, parts, sizes, rules, KEYS, STREAM)
    _store_partial(partials, heads.row_number(rows, sizes) * parts + part, rows.live, state)


@triton.jit(do_not_specialize=["parts"])
def attention_merge_fp32(partials, parts, out, lse, lse_rest, sizes, rules, PDL: tl.constexpr):
    """Merges the parts, with one program for each query of each head.

    With PDL (programmatic dependent launch), it starts while the split kernel still runs.
    """
    head, query = tl.program_id(0) // untag(sizes.queries), tl.program_id(0) % untag(sizes.queries)
    row = heads.rows_of(heads.group_of(head // sizes.GROUP, sizes), head % sizes.GROUP, query, query, query + 1, sizes)
    if PDL:
        gdc_wait()
    acc, row_max, row_sum = _merged(partials, heads.row_number(row, sizes) * parts, parts, sizes, rules, 32)
    _store(out, lse, lse_rest, row, acc, row_max, row_sum, sizes, rules)


@triton.jit
def _first_partial(item, kv_head, row, sizes, ROWS: tl.constexpr):
    return (item.first_partial.to(tl.int64) * untag(sizes.kv_heads) + kv_head * item.parts) * ROWS + row * item.parts


@triton.jit(do_not_specialize=["waves"])
def attention_listed_fp32(
    q, k, v, out, lse, partials, waves, sizes, rules,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):
    """For a packed batch: a program takes one item of the work list, for one group."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    group, item = heads.listed_block(tl.program_id(0), sizes)
    if group.sequence.queries > 0:
        rows = heads.rows_in_block(group, item.block, sizes, ROWS)
        acc, row_max, row_sum = _attend_to_part(q, k, v, rows, (), item.part, item.parts, sizes, rules, KEYS, False)
        if item.parts == 1:
            _store(out, lse, None, rows, acc, row_max[:, None], row_sum[:, None], sizes, rules)
        else:
            first = _first_partial(item, group.kv_head, tl.arange(0, ROWS)[:, None], sizes, ROWS)
            _store_partial(partials, first + item.part, rows.live, (acc, row_max, row_sum))


@triton.jit(do_not_specialize=["most_rows"])
def attention_listed_merge_fp32(
    partials, out, lse, most_rows, sizes, rules, ROWS: tl.constexpr, LANES: tl.constexpr, PDL: tl.constexpr,
):
    """Merges the blocks that were cut into parts, one row at a time. No block has more than `most_rows`."""
    kv_heads = untag(sizes.kv_heads)
    if PDL:
        gdc_wait()
    for index in range(tl.program_id(0), work.cut_count(sizes.work) * kv_heads * most_rows, tl.num_programs(0)):
        item, place = work.cut_at(sizes.work, index // most_rows // kv_heads), index % most_rows
        group = heads.group_in(item.sequence, index // most_rows % kv_heads)
        number = heads.block_start(group, item.block, sizes, ROWS) + place
        row = heads.rows_of(group, number % sizes.GROUP, number // sizes.GROUP, 0, 0, sizes)
        if row.live:
            first = _first_partial(item, group.kv_head, place, sizes, ROWS)
            acc, row_max, row_sum = _merged(partials, first, item.parts, sizes, rules, LANES)
            _store(out, lse, None, row, acc, row_max, row_sum, sizes, rules)
