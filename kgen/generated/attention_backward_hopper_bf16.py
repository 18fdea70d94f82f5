# Rendered from kgen/templates/attention_backward_hopper.py.jinja by `kgen generate`. Do not edit.
"""Attention's gradients over bfloat16 in Gluon, for Hopper. The maths is that of attention_backward.

Each product is started as soon as its operands exist, which gives a *token*, and awaited only when its result is
needed. kgen.primitives.attention.hopper explains the producer, the consumers and their pipelines.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import blocks, heads, hopper, weights
from kgen.primitives.attention.band import keys_seen
from kgen.primitives.attention.dropout import boosted, dropped
from kgen.primitives.attention.hopper import CONSUMER_ROWS, produce, release, wait_for
from kgen.primitives.attention.scores import capped, load_mask, masked, through_cap
from kgen.primitives.tiles import untag


@gluon.jit
def _dq_producer(q, k, v, dout, pipes, section, sizes, rules, CONSUMERS: gl.constexpr, KEYS: gl.constexpr):
    block_pipe, kv_pipe = pipes
    step = 0
    for iteration in range(blocks.query_iterations(sizes, CONSUMERS)):
        block = blocks.query_block(iteration, section, sizes, rules, CONSUMERS, KEYS)
        for consumer in gl.static_range(CONSUMERS):
            block_step = iteration * CONSUMERS + consumer
            produce(block_pipe, block_step, [q, dout], [blocks.consumer_origin(block, consumer, sizes)] * 2)
        for tile in range(block.tiles):
            produce(kv_pipe, step + tile, [k, v], [blocks.of_keys(block.group, block.first + tile * KEYS)] * 2)
        step += block.tiles


@gluon.jit
def _dq_consumer(
    dq, dq_buffers, terms, pipes, section, sizes, rules,
    CONSUMERS: gl.constexpr, KEYS: gl.constexpr, CONSUMER: gl.constexpr,
):
    block_pipe, kv_pipe = pipes
    step = 0
    for iteration in range(blocks.query_iterations(sizes, CONSUMERS)):
        block = blocks.query_block(iteration, section, sizes, rules, CONSUMERS, KEYS)
        block_step = iteration * CONSUMERS + CONSUMER
        rows = blocks.consumer_rows(block, CONSUMER, hopper.row_indices(KEYS)[:, None], sizes)
        lse, delta, lse_rest = weights.load_terms(terms, rows, sizes)
        q, dout = wait_for(block_pipe, block_step)
        dq_tile = hopper.zeros(q.shape[1])
        for tile in range(block.tiles):
            start = block.first + tile * KEYS
            key = start + hopper.column_indices(KEYS)[None, :]
            k_tile, v_tile = blocks.wait_for_keys(kv_pipe, step + tile, start, block.band, rules)
            # q @ k.T, and dp = dout @ v.T
            qk_token, dp_token = hopper.start_product(q, k_tile), hopper.start_product(dout, v_tile)
            mask = load_mask(rows, key, sizes, rules)
            scores = capped(warpgroup_mma_wait(1, deps=[qk_token]), rules)
            # p = exp(s - lse)
            p = weights.recomputed(masked(scores, mask, rows, key, start, block.band, rules), lse, lse_rest, rules)
            p = through_cap(p, scores, rules)
            hopper.keep_order(kv_pipe, step + tile)
            # ds = p * (dp - delta)
            ds = weights.score_gradient(p, warpgroup_mma_wait(0, deps=[dp_token]), delta, rows, key, rules)
            ds = hopper.as_left_operand(ds, k_tile)
            dq_token = warpgroup_mma(ds, k_tile, dq_tile, is_async=True)  # dq += ds @ k
            dq_tile, ds = warpgroup_mma_wait(0, deps=[dq_token, ds])
            release(kv_pipe, step + tile)
        release(block_pipe, block_step)
        dq_tile *= rules.scale
        hopper.start_store(dq_tile, dq_buffers.index(CONSUMER), dq, blocks.consumer_origin(block, CONSUMER, sizes))
        step += block.tiles
    tma.store_wait(0)


_start_dq = hopper.warp_specialized(_dq_producer, _dq_consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_dq_hopper_bf16(
    q, k, v, dout, terms, dq, section, sizes, rules,
    CONSUMERS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, BLOCK_STAGES: gl.constexpr,
):
    """A block is 64 queries for each consumer. The pipelines hold BLOCK_STAGES blocks, and STAGES tiles of keys."""
    block_pipe = hopper.pipeline_for([q, dout], CONSUMERS * BLOCK_STAGES, 1)
    pipes = block_pipe, hopper.pipeline_for([k, v], STAGES, CONSUMERS)
    _start_dq(
        (q, k, v, dout, pipes, section, sizes, rules, CONSUMERS, KEYS),
        (dq, hopper.buffers_for(dq, CONSUMERS), terms, pipes, section, sizes, rules, CONSUMERS, KEYS),
        CONSUMERS,
    )


@gluon.jit
def _dkv_producer(q, k, v, dout, terms, pipes, section, sizes, rules, CONSUMERS: gl.constexpr, ROWS: gl.constexpr):
    block_pipe, q_pipe = pipes
    step = 0
    for iteration in range(blocks.key_iterations(sizes, CONSUMERS)):
        block = blocks.key_block(iteration, section, sizes, rules, CONSUMERS, ROWS)
        for consumer in gl.static_range(CONSUMERS):
            origin = blocks.of_keys(block.group, block.start + consumer * CONSUMER_ROWS)
            produce(block_pipe, iteration * CONSUMERS + consumer, [k, v], [origin, origin])
        for visit in range(block.tiles * sizes.GROUP):
            member, start = _visited(block, visit, sizes, ROWS)
            place = blocks.of_queries(block.group, member, start, sizes)
            head = block.group.number * sizes.GROUP + member
            produce(q_pipe, step + visit, [q, dout, terms], [place, place, (head, 0, 0, start)])
        step += block.tiles * sizes.GROUP


@gluon.jit
def _visited(block, visit, sizes, ROWS: gl.constexpr):
    """A tile's head and first query. Going back from the last query, causal blocks read the same tiles, from L2."""
    return visit % sizes.GROUP, block.first + (block.tiles - 1 - visit // sizes.GROUP) * ROWS


@gluon.jit
def _term(tile, TERM: gl.constexpr):
    return tile.slice(TERM, 1).load(hopper.accumulator_layout(tile.shape[1]))


@gluon.jit
def _dkv_consumer(
    dk, dv, dk_buffers, dv_buffers, pipes, section, sizes, rules,
    CONSUMERS: gl.constexpr, ROWS: gl.constexpr, CONSUMER: gl.constexpr,
):
    block_pipe, q_pipe = pipes
    step = 0
    for iteration in range(blocks.key_iterations(sizes, CONSUMERS)):
        block = blocks.key_block(iteration, section, sizes, rules, CONSUMERS, ROWS)
        block_step = iteration * CONSUMERS + CONSUMER
        first_key = block.start + CONSUMER * CONSUMER_ROWS
        key = first_key + hopper.row_indices(ROWS)[:, None]
        k, v = wait_for(block_pipe, block_step)
        dk_tile, dv_tile = hopper.zeros(k.shape[1]), hopper.zeros(v.shape[1])
        for visit in range(block.tiles * sizes.GROUP):
            member, start = _visited(block, visit, sizes, ROWS)
            query = start + hopper.column_indices(ROWS)[None, :]
            rows = heads.rows_of(block.group, member, query, start, start + ROWS, sizes)
            q_tile, dout_tile, terms = wait_for(q_pipe, step + visit)
            # k @ q.T, and dp.T = v @ dout.T
            qk_token, dp_token = hopper.start_product(k, q_tile), hopper.start_product(v, dout_tile)
            mask = load_mask(rows, key, sizes, rules)
            lse, lse_rest = _term(terms, weights.LSE), _term(terms, weights.LSE_REST)
            scores = capped(warpgroup_mma_wait(1, deps=[qk_token]), rules)
            # p = exp(s - lse)
            p = weights.recomputed(masked(scores, mask, rows, key, first_key, block.band, rules), lse, lse_rest, rules)
            kept = hopper.as_left_operand(dropped(p, rows, key, rules), dout_tile)
            p = through_cap(p, scores, rules)
            dv_token = warpgroup_mma(kept, dout_tile, dv_tile, is_async=True)  # dv += dropout(p).T @ dout
            delta = _term(terms, weights.DELTA)
            # ds = p * (dp - delta)
            ds = weights.score_gradient(p, warpgroup_mma_wait(1, deps=[dp_token]), delta, rows, key, rules)
            ds = hopper.as_left_operand(ds, q_tile)
            dk_token = warpgroup_mma(ds, q_tile, dk_tile, is_async=True)  # dk += ds.T @ q
            dv_tile, dk_tile, kept, ds = warpgroup_mma_wait(0, deps=[dv_token, dk_token, kept, ds])
            release(q_pipe, step + visit)
        release(block_pipe, block_step)
        # A key that no query sees may hold NaN, and then so does its row here.
        first_seen, end_seen = keys_seen(block.band, 0, untag(sizes.queries), rules)
        dk_key = first_key + hopper.row_indices(dk_tile.shape[1])[:, None]
        dk_tile = gl.where((dk_key >= first_seen) & (dk_key < end_seen), dk_tile * rules.scale, 0.0)
        hopper.start_store(dk_tile, dk_buffers.index(CONSUMER), dk, blocks.of_keys(block.group, first_key))
        dv_tile = boosted(dv_tile, rules)
        hopper.start_store(dv_tile, dv_buffers.index(CONSUMER), dv, blocks.of_keys(block.group, first_key))
        step += block.tiles * sizes.GROUP
    tma.store_wait(0)


_start_dkv = hopper.warp_specialized(_dkv_producer, _dkv_consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_dkv_hopper_bf16(
    q, k, v, dout, terms, dk, dv, section, sizes, rules,
    CONSUMERS: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr, BLOCK_STAGES: gl.constexpr,
):
    """A block is 64 keys for each consumer. Tiles are transposed, so that p and ds are left operands."""
    block_pipe = hopper.pipeline_for([k, v], CONSUMERS * BLOCK_STAGES, 1)
    pipes = block_pipe, hopper.pipeline_for([q, dout, terms], STAGES, CONSUMERS)
    dk_buffers, dv_buffers = hopper.buffers_for(dk, CONSUMERS), hopper.buffers_for(dv, CONSUMERS)
    _start_dkv(
        (q, k, v, dout, terms, pipes, section, sizes, rules, CONSUMERS, ROWS),
        (dk, dv, dk_buffers, dv_buffers, pipes, section, sizes, rules, CONSUMERS, ROWS),
        CONSUMERS,
    )
