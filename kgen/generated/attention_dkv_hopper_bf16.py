# Rendered from kgen/templates/attention_dkv_hopper.py.jinja by `kgen generate`. Do not edit.
"""The gradients of K and V over bfloat16 in Gluon, for Hopper. The maths is that of attention_backward.

A block of keys stays in shared memory while tiles of queries stream by. Tiles of scores are transposed, so that p and
ds are left operands. A *token* stands for a matrix product that is under way. kgen.primitives.attention.hopper explains
the producer, the consumers and their pipelines.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import blocks, dq_sums, heads, hopper, weights
from kgen.primitives.attention.band import keys_seen
from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.hopper import CONSUMER_ROWS, held, produce, release, wait_for
from kgen.primitives.attention.scores import load_mask, masked, modified, through
from kgen.primitives.tiles import untag


@gluon.jit
def _producer(
    q, k, v, dout, terms, pipes, section, sizes, rules, SLICES: gl.constexpr, ROWS: gl.constexpr, PARTS: gl.constexpr,
):
    """A block is SLICES times 64 keys."""
    block_pipe, q_pipe = pipes
    step = 0
    for iteration in range(blocks.key_iterations(sizes, SLICES, PARTS)):
        block = blocks.key_block(iteration, section, sizes, rules, SLICES, ROWS, PARTS)
        for i in gl.static_range(SLICES):
            origin = blocks.of_keys(block.group, block.start + i * CONSUMER_ROWS)
            produce(block_pipe, iteration * SLICES + i, [k, v], [origin, origin])
        for tile in range(block.tiles):
            member, start, _ = blocks.query_tile(block, iteration, tile, sizes, ROWS, PARTS)
            place = blocks.of_queries(block.group, member, start, sizes)
            head, column = block.group.number * sizes.GROUP + member, weights.term_column(block.group, start)
            produce(q_pipe, step + tile, [q, dout, terms], [place, place, (head, 0, 0, column)])
        step += block.tiles


@gluon.jit
def _rows_of(block, iteration, tile, sizes, ROWS: gl.constexpr, PARTS: gl.constexpr):
    """The tile's queries, and whether it is partial."""
    member, start, is_partial = blocks.query_tile(block, iteration, tile, sizes, ROWS, PARTS)
    query = start + hopper.column_indices(ROWS)[None, :]
    return heads.rows_of(block.group, member, query, start, start + ROWS, sizes), is_partial


@gluon.jit
def _wait_for_queries(pipe, step, rows, sizes):
    """Tiles of q, dout and the terms. Past a packed sequence's end lie another's terms, or none, and they are zeroed.

    q and dout are zeros there too, so those rows add nothing.
    """
    tiles = wait_for(pipe, step)
    if sizes.work is not None:
        hopper.zero_columns_from(tiles[2], rows.end - rows.first)
    return tiles


@gluon.jit
def _term(terms, TERM: gl.constexpr):
    return terms.slice(TERM, 1).load(hopper.accumulator_layout(terms.shape[1]))


@gluon.jit
def _weights(qk_token, PENDING: gl.constexpr, terms, rows, key, first_key, is_partial, band, sizes, rules):
    """Waits for k @ q.T. Returns p = exp(s - lse), and p times the derivative of `modified`."""
    mask = load_mask(rows, key, is_partial, sizes, rules)
    if rules.SCORE_MOD is None:
        shifts = _term(terms, weights.LSE), _term(terms, weights.LSE_REST)
    scores, slope = modified(warpgroup_mma_wait(PENDING, deps=[qk_token]), rows, key, rules)
    scores = masked(scores, mask, rows, key, first_key, band, rules)
    if rules.SCORE_MOD is not None:  # which has needed the registers until now
        shifts = _term(terms, weights.LSE), _term(terms, weights.LSE_REST)
    p = weights.recomputed(scores, *shifts, rules)
    return p, through(p, slope, rules)


@gluon.jit
def _finished_dk(dk_tile, first_key, band, rules):
    """A key that no query sees may hold NaN, and then so does its row here."""
    first_seen, end_seen = keys_seen(band, 0, band.queries, rules)
    key = first_key + hopper.row_indices(dk_tile.shape[1])[:, None]
    return gl.where((key >= first_seen) & (key < end_seen), dk_tile * rules.scale, 0.0)


@gluon.jit
def _dkv_consumer(
    dk, dv, dk_buffers, dv_buffers, pipes, section, sizes, rules,
    ROWS: gl.constexpr, PARTS: gl.constexpr, CONSUMER: gl.constexpr,
):
    block_pipe, q_pipe = pipes
    step = 0
    for iteration in range(blocks.key_iterations(sizes, 2, PARTS)):
        block = blocks.key_block(iteration, section, sizes, rules, 2, ROWS, PARTS)
        block_step, first_key = 2 * iteration + CONSUMER, block.start + CONSUMER * CONSUMER_ROWS
        key = first_key + hopper.row_indices(ROWS)[:, None]
        dk_tile, dv_tile = [hopper.zeros(tile.shape[1]) for tile in wait_for(block_pipe, block_step)]
        for tile in range(block.tiles):
            rows, is_partial = _rows_of(block, iteration, tile, sizes, ROWS, PARTS)
            k, v = held(block_pipe, block_step, tile)
            q_tile, dout_tile, terms = _wait_for_queries(q_pipe, step + tile, rows, sizes)
            # k @ q.T, and dp.T = v @ dout.T
            qk_token, dp_token = hopper.start_product(k, q_tile), hopper.start_product(v, dout_tile)
            p, p_sloped = _weights(qk_token, 1, terms, rows, key, first_key, is_partial, block.band, sizes, rules)
            if ROWS <= 64:
                kept = hopper.as_left_operand(dropped(p, rows, key, rules), dout_tile)
                dv_token = warpgroup_mma(kept, dout_tile, dv_tile, is_async=True)  # dv += dropout(p).T @ dout
                delta = _term(terms, weights.DELTA)
                dp = warpgroup_mma_wait(1, deps=[dp_token])
            else:  # there are no registers for `kept` until ds has replaced dp
                hopper.keep_order(q_pipe, step + tile)
                dp = warpgroup_mma_wait(0, deps=[dp_token])
                delta = _term(terms, weights.DELTA)
            ds = weights.score_gradient(p_sloped, dp, delta, rows, key, rules)  # ds = p * (dp - delta)
            if ROWS > 64:
                kept = hopper.as_left_operand(dropped(p, rows, key, rules), dout_tile)
                dv_token = warpgroup_mma(kept, dout_tile, dv_tile, is_async=True)  # dv += dropout(p).T @ dout
            ds = hopper.as_left_operand(ds, q_tile)
            dk_token = warpgroup_mma(ds, q_tile, dk_tile, is_async=True)  # dk += ds.T @ q
            dv_tile, dk_tile, kept, ds = warpgroup_mma_wait(0, deps=[dv_token, dk_token, kept, ds])
            release(q_pipe, step + tile)
        release(block_pipe, block_step)
        origin = blocks.of_key_gradients(block, first_key, PARTS)
        dk_tile = _finished_dk(dk_tile, first_key, block.band, rules)
        hopper.start_store(dk_tile, dk_buffers.index(CONSUMER), dk, origin)
        hopper.start_store(boosted(dv_tile, rules), dv_buffers.index(CONSUMER), dv, origin)
        step += block.tiles
    tma.store_wait(0)


_start_dkv = hopper.warp_specialized(_producer, _dkv_consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_dkv_hopper_bf16(
    q, k, v, dout, terms, dk, dv, section, sizes, rules,
    CONSUMERS: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr, BLOCK_STAGES: gl.constexpr,
    PARTS: gl.constexpr = 1,
):
    """Each of two consumers has 64 keys of a block."""
    gl.static_assert(CONSUMERS == 2)
    block_pipe = hopper.pipeline_for([k, v], 2 * BLOCK_STAGES, 1)
    pipes = block_pipe, hopper.pipeline_for([q, dout, terms], STAGES, 2)
    dk_buffers, dv_buffers = hopper.buffers_for(dk, 2), hopper.buffers_for(dv, 2)
    _start_dkv(
        (q, k, v, dout, terms, pipes, section, sizes, rules, 2, ROWS, PARTS),
        (dk, dv, dk_buffers, dv_buffers, pipes, section, sizes, rules, ROWS, PARTS),
        2,
    )


@gluon.jit
def _unordered_consumer(
    dk, dv, dk_buffers, dv_buffers, dq, dq_buffers, ds_pipe, pipes, section, sizes, rules,
    ROWS: gl.constexpr, PARTS: gl.constexpr, CONSUMER: gl.constexpr,
):
    block_pipe, q_pipe = pipes
    step = 0
    for iteration in range(blocks.key_iterations(sizes, 2, PARTS)):
        block = blocks.key_block(iteration, section, sizes, rules, 2, ROWS, PARTS)
        block_step, first_key = 2 * iteration + CONSUMER, block.start + CONSUMER * CONSUMER_ROWS
        key = first_key + hopper.row_indices(ROWS)[:, None]
        dk_tile, dv_tile = [hopper.zeros(tile.shape[1]) for tile in wait_for(block_pipe, block_step)]
        wait_for(block_pipe, block_step ^ 1)
        for tile in range(block.tiles):
            rows, is_partial = _rows_of(block, iteration, tile, sizes, ROWS, PARTS)
            k, v = held(block_pipe, block_step, tile)
            q_tile, dout_tile, terms = _wait_for_queries(q_pipe, step + tile, rows, sizes)
            # k @ q.T, and dp.T = v @ dout.T
            qk_token, dp_token = hopper.start_product(k, q_tile), hopper.start_product(v, dout_tile)
            p, p_sloped = _weights(qk_token, 1, terms, rows, key, first_key, is_partial, block.band, sizes, rules)
            if ROWS <= 64:
                kept = hopper.as_left_operand(dropped(p, rows, key, rules), dout_tile)
                dv_token = warpgroup_mma(kept, dout_tile, dv_tile, is_async=True)  # dv += dropout(p).T @ dout
                delta = _term(terms, weights.DELTA)
                dp = warpgroup_mma_wait(1, deps=[dp_token])
            else:  # there are no registers for `kept` until ds has replaced dp
                hopper.keep_order(q_pipe, step + tile)
                dp = warpgroup_mma_wait(0, deps=[dp_token])
                delta = _term(terms, weights.DELTA)
            ds = weights.score_gradient(p_sloped, dp, delta, rows, key, rules)  # ds = p * (dp - delta)
            if ROWS > 64:
                kept = hopper.as_left_operand(dropped(p, rows, key, rules), dout_tile)
                dv_token = warpgroup_mma(kept, dout_tile, dv_tile, is_async=True)  # dv += dropout(p).T @ dout
            hopper.hand_over(ds_pipe, step + tile, ds.to(k.dtype), CONSUMER)
            ds = hopper.as_left_operand(ds, q_tile)
            # dq needs both consumers' ds. It is one tile behind, so that neither has to wait for the other.
            ds_before = wait_for(ds_pipe, step + tile - 1, tile > 0)
            dq_token = dq_sums.start_product(ds_before, block_pipe, iteration, tile, CONSUMER)
            dk_token = warpgroup_mma(ds, q_tile, dk_tile, is_async=True)  # dk += ds.T @ q
            dv_tile, dq_tile, kept = warpgroup_mma_wait(1, deps=[dv_token, dq_token, kept])
            release(ds_pipe, step + tile - 1, tile > 0)
            if tile > 0:
                rows_before = _rows_of(block, iteration, tile - 1, sizes, ROWS, PARTS)[0]
                dq_sums.start_add(dq_tile, dq_buffers, dq, rows_before, sizes, CONSUMER)
            dk_tile, ds = warpgroup_mma_wait(0, deps=[dk_token, ds])
            release(q_pipe, step + tile)
        if block.tiles > 0:
            last = block.tiles - 1
            last_token = dq_sums.start_product(wait_for(ds_pipe, step + last), block_pipe, iteration, last, CONSUMER)
            last_dq = warpgroup_mma_wait(0, deps=[last_token])
            last_rows = _rows_of(block, iteration, last, sizes, ROWS, PARTS)[0]
            release(ds_pipe, step + last)
            dq_sums.start_add(last_dq, dq_buffers, dq, last_rows, sizes, CONSUMER)
        release(block_pipe, block_step ^ 1)
        release(block_pipe, block_step)
        origin = blocks.of_key_gradients(block, first_key, PARTS)
        dk_tile = _finished_dk(dk_tile, first_key, block.band, rules)
        hopper.start_store(dk_tile, dk_buffers.index(CONSUMER), dk, origin)
        hopper.start_store(boosted(dv_tile, rules), dv_buffers.index(CONSUMER), dv, origin)
        step += block.tiles
    tma.store_wait(0)


_start_unordered = hopper.warp_specialized(_producer, _unordered_consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_unordered_hopper_bf16(
    q, k, v, dout, terms, dk, dv, dq, section, sizes, rules,
    CONSUMERS: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr, BLOCK_STAGES: gl.constexpr,
    PARTS: gl.constexpr = 1,
):
    """Each of two consumers has 64 keys of a block. They also add the block's share of dQ into `dq`."""
    gl.static_assert(CONSUMERS == 2)
    block_pipe = hopper.pipeline_for([k, v], 2 * BLOCK_STAGES, 2)
    pipes = block_pipe, hopper.pipeline_for([q, dout, terms], STAGES, 2)
    dq_buffers, ds_pipe = hopper.buffers_for(dq, 2), hopper.pipeline_between(q.dtype, ROWS, 2, 2, 2)
    dk_buffers, dv_buffers = hopper.buffers_for(dk, 2), hopper.buffers_for(dv, 2)
    _start_unordered(
        (q, k, v, dout, terms, pipes, section, sizes, rules, 2, ROWS, PARTS),
        (dk, dv, dk_buffers, dv_buffers, dq, dq_buffers, ds_pipe, pipes, section, sizes, rules, ROWS, PARTS),
        2,
    )


@gluon.jit
def _wide_consumer(
    gradients, buffers, p_pipe, pipes, section, sizes, rules,
    ROWS: gl.constexpr, PARTS: gl.constexpr, CONSUMER: gl.constexpr,
):
    block_pipe, q_pipe = pipes
    step = 0
    for iteration in range(blocks.key_iterations(sizes, 1, PARTS)):
        block = blocks.key_block(iteration, section, sizes, rules, 1, ROWS, PARTS)
        key = block.start + hopper.row_indices(ROWS)[:, None]
        acc = hopper.zeros(wait_for(block_pipe, iteration)[1 - CONSUMER].shape[1])
        for tile in range(block.tiles):
            rows, is_partial = _rows_of(block, iteration, tile, sizes, ROWS, PARTS)
            k, v = held(block_pipe, iteration, tile)
            q_tile, dout_tile, terms = _wait_for_queries(q_pipe, step + tile, rows, sizes)
            if CONSUMER == 0:
                qk_token = hopper.start_product(k, q_tile)
                p, p_sloped = _weights(qk_token, 0, terms, rows, key, block.start, is_partial, block.band, sizes, rules)
                left = hopper.as_left_operand(dropped(p, rows, key, rules), dout_tile)
                token = warpgroup_mma(left, dout_tile, acc, is_async=True)  # dv += dropout(p).T @ dout
                hopper.hand_over(p_pipe, step + tile, p_sloped, 0)
            else:
                dp_token, delta = hopper.start_product(v, dout_tile), _term(terms, weights.DELTA)
                p_sloped = wait_for(p_pipe, step + tile)[0].load(hopper.accumulator_layout(ROWS))
                # ds = p * (dp - delta)
                ds = weights.score_gradient(p_sloped, warpgroup_mma_wait(0, deps=[dp_token]), delta, rows, key, rules)
                left = hopper.as_left_operand(ds, q_tile)
                token = warpgroup_mma(left, q_tile, acc, is_async=True)  # dk += ds.T @ q
                release(p_pipe, step + tile)
            acc, left = warpgroup_mma_wait(0, deps=[token, left])
            release(q_pipe, step + tile)
        release(block_pipe, iteration)
        acc = _finished_dk(acc, block.start, block.band, rules) if CONSUMER else boosted(acc, rules)
        origin = blocks.of_key_gradients(block, block.start, PARTS)
        hopper.start_store(acc, buffers[CONSUMER].index(0), gradients[CONSUMER], origin)
        step += block.tiles
    tma.store_wait(0)


_start_wide = hopper.warp_specialized(_producer, _wide_consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_wide_hopper_bf16(
    q, k, v, dout, terms, dk, dv, section, sizes, rules,
    ROWS: gl.constexpr, STAGES: gl.constexpr, PARTS: gl.constexpr = 1,
):
    """Past a head size of 128, dK and dV together do not fit in one consumer's registers.

    So both consumers have the block's 64 keys. The first finds p and sums dV. The second takes that p, and sums dK.
    """
    pipes = hopper.pipeline_for([k, v], 1, 2), hopper.pipeline_for([q, dout, terms], STAGES, 2)
    buffers = hopper.buffers_for(dv, 1), hopper.buffers_for(dk, 1)
    p_pipe = hopper.pipeline_between(gl.float32, ROWS, 1, 1, 1)
    _start_wide(
        (q, k, v, dout, terms, pipes, section, sizes, rules, 1, ROWS, PARTS),
        ((dv, dk), buffers, p_pipe, pipes, section, sizes, rules, ROWS, PARTS),
        2,
    )


@triton.jit
def attention_dq_from_sums_bf16(sums, dq, sizes, rules):
    """After the unordered kernel. A program takes 64 queries."""
    count = tl.cdiv(untag(sizes.queries), CONSUMER_ROWS)
    head, start = tl.program_id(0) // count, tl.program_id(0) % count * CONSUMER_ROWS
    group, query = heads.group_of(head // sizes.GROUP, sizes), start + tl.arange(0, CONSUMER_ROWS)[:, None]
    rows = heads.rows_of(group, head % sizes.GROUP, query, start, start + CONSUMER_ROWS, sizes)
    heads.store_rows(dq, rows, dq_sums.load(sums, rows, sizes) * rules.scale, sizes.HEAD)


@triton.jit
def _add_parts(parts, gradient, group, key, sizes, SIZE: tl.constexpr, PARTS: tl.constexpr):
    keys, column = untag(sizes.keys), tl.arange(0, heads.padded(SIZE))[None, :]
    total = tl.zeros([key.shape[0], heads.padded(SIZE)], tl.float32)
    for part in tl.static_range(PARTS):
        row = (group.number.to(tl.int64) * PARTS + part) * keys + key
        total += tl.load(parts + row * SIZE + column, (key < keys) & (column < SIZE), 0.0)
    heads.store(gradient, group, group.kv_head, key, key < keys, total, SIZE)


@triton.jit
def attention_dkv_from_parts_bf16(dk_parts, dv_parts, dk, dv, sizes, KEYS: tl.constexpr, PARTS: tl.constexpr):
    """After a kernel with several PARTS, which leaves float32 [groups, PARTS, keys, head size]."""
    count = tl.cdiv(untag(sizes.keys), KEYS)
    group, key = heads.group_of(tl.program_id(0) // count, sizes), tl.program_id(0) % count * KEYS + tl.arange(0, KEYS)
    _add_parts(dk_parts, dk, group, key[:, None], sizes, sizes.HEAD, PARTS)
    _add_parts(dv_parts, dv, group, key[:, None], sizes, sizes.VALUE_HEAD, PARTS)
