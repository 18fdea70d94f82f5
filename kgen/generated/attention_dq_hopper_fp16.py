# Rendered from kgen/templates/attention_dq_hopper.py.jinja by `kgen generate`. Do not edit.
"""The query's gradient over float16 in Gluon, for Hopper. The maths is that of attention_backward.

Each product is started as soon as its operands exist, which gives a *token*, and awaited only when its result is
needed. kgen.primitives.attention.hopper explains the producer, the consumers and their pipelines.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import blocks, hopper, weights
from kgen.primitives.attention.hopper import produce, release, wait_for
from kgen.primitives.attention.scores import load_mask, masked, modified, through


@gluon.jit
def _producer(q, k, v, dout, pipes, section, sizes, rules, CONSUMERS: gl.constexpr, KEYS: gl.constexpr):
    block_pipe, kv_pipe = pipes
    step = 0
    for iteration in range(blocks.query_iterations(sizes, CONSUMERS)):
        block = blocks.query_block(iteration, section, sizes, rules, CONSUMERS, KEYS)
        for consumer in gl.static_range(CONSUMERS):
            block_step = iteration * CONSUMERS + consumer
            produce(block_pipe, block_step, [q, dout], [blocks.consumer_origin(block, consumer, sizes)] * 2)
        for tile in range(block.tiles):
            start = blocks.key_tile(block, tile, KEYS)[0]
            produce(kv_pipe, step + tile, [k, v], [blocks.of_keys(block.group, start)] * 2)
        step += block.tiles


@gluon.jit
def _consumer(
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
            start, is_partial = blocks.key_tile(block, tile, KEYS)
            key = start + hopper.column_indices(KEYS)[None, :]
            k_tile, v_tile = blocks.wait_for_keys(kv_pipe, step + tile, start, block.band, sizes, rules)
            # q @ k.T, and dp = dout @ v.T
            qk_token, dp_token = hopper.start_product(q, k_tile), hopper.start_product(dout, v_tile)
            mask = load_mask(rows, key, is_partial, sizes, rules)
            scores, slope = modified(warpgroup_mma_wait(1, deps=[qk_token]), rows, key, rules)
            # p = exp(s - lse)
            p = weights.recomputed(masked(scores, mask, rows, key, start, block.band, rules), lse, lse_rest, rules)
            p = through(p, slope, rules)
            hopper.keep_order(kv_pipe, step + tile)
            # ds = p * (dp - delta)
            ds = weights.score_gradient(p, warpgroup_mma_wait(0, deps=[dp_token]), delta, rows, key, rules)
            ds = hopper.as_left_operand(ds, k_tile)
            dq_token = warpgroup_mma(ds, k_tile, dq_tile, is_async=True)  # dq += ds @ k
            dq_tile, ds = warpgroup_mma_wait(0, deps=[dq_token, ds])
            release(kv_pipe, step + tile)
        release(block_pipe, block_step)
        dq_tile = blocks.zeros_if_no_keys(dq_tile * rules.scale, block, sizes, rules)
        hopper.start_store(dq_tile, dq_buffers.index(CONSUMER), dq, blocks.consumer_origin(block, CONSUMER, sizes))
        step += block.tiles
    tma.store_wait(0)


_start = hopper.warp_specialized(_producer, _consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_dq_hopper_fp16(
    q, k, v, dout, terms, dq, section, sizes, rules,
    CONSUMERS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, BLOCK_STAGES: gl.constexpr,
):
    """A block is 64 queries for each consumer. The pipelines hold BLOCK_STAGES blocks, and STAGES tiles of keys."""
    block_pipe = hopper.pipeline_for([q, dout], CONSUMERS * BLOCK_STAGES, 1)
    pipes = block_pipe, hopper.pipeline_for([k, v], STAGES, CONSUMERS)
    _start(
        (q, k, v, dout, pipes, section, sizes, rules, CONSUMERS, KEYS),
        (dq, hopper.buffers_for(dq, CONSUMERS), terms, pipes, section, sizes, rules, CONSUMERS, KEYS),
        CONSUMERS,
    )
