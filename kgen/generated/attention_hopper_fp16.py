# Rendered from kgen/templates/attention_hopper.py.jinja by `kgen generate`. Do not edit.
"""Attention over float16 in Gluon, for Hopper. The maths is that of attention.py.jinja.

kgen.primitives.attention.hopper explains the producer, the consumers and their pipelines. A block is 64 queries for
each consumer, and the consumers share every tile of K and V. A *token* stands for a matrix product that is under way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import blocks, hopper, weights
from kgen.primitives.attention.dropout import dropped
from kgen.primitives.attention.hopper import produce, release, wait_for
from kgen.primitives.attention.scores import load_mask, masked, modified


@gluon.jit
def _producer(q, k, v, pipes, section, sizes, rules, CONSUMERS: gl.constexpr, KEYS: gl.constexpr):
    q_pipe, k_pipe, v_pipe = pipes
    step = 0
    for iteration in range(blocks.query_iterations(sizes, CONSUMERS)):
        block = blocks.query_block(iteration, section, sizes, rules, CONSUMERS, KEYS)
        for consumer in gl.static_range(CONSUMERS):
            produce(q_pipe, iteration * CONSUMERS + consumer, [q], [blocks.consumer_origin(block, consumer, sizes)])
        for tile in range(block.tiles):
            start = blocks.key_tile(block, tile, KEYS)[0]
            blocks.produce_keys(k_pipe, step + tile, k, block, start, sizes)
            blocks.produce_keys(v_pipe, step + tile, v, block, start, sizes)
        step += block.tiles


@gluon.jit
def _softmax_step(
    qk_token, PENDING: gl.constexpr, k_pipe, step, start, is_partial, row_max, sums, rows, band, sizes, rules,
):
    """Waits for q @ k.T of the keys at `start`, and makes weights of it. PENDING later products may still run."""
    key = start + hopper.column_indices(k_pipe.buffers[0].shape[-2])[None, :]
    mask = load_mask(rows, key, is_partial, sizes, rules)
    products = warpgroup_mma_wait(PENDING, deps=[qk_token])
    release(k_pipe, step)
    # s = mask(modify(scale * q @ k.T)), and p = exp(s - row_max) under the new row_max
    scores = modified(products, rows, key, rules)[0]
    scores = masked(scores, mask, rows, key, start, band, rules)
    # At small heads the order of this arithmetic decides the speed. Triton 3.8's own would leave exp idle.
    maxima = hopper.reduced_in_threads(scores, "max") if k_pipe.buffers[0].shape[-1] <= 64 else scores
    tile_max = gl.convert_layout(gl.max(maxima, 1), row_max.type.layout)
    p, rescale, row_max = weights.step(scores, tile_max, row_max, rules)
    sums = hopper.scaled_rows(sums, rescale) + hopper.reduced_in_threads(p, "sum")
    return dropped(p, rows, key, rules), rescale, row_max, sums


@gluon.jit
def _consumer(
    out, out_buffers, lse, lse_rest, pipes, section, sizes, rules,
    CONSUMERS: gl.constexpr, KEYS: gl.constexpr, OVERLAP: gl.constexpr, CONSUMER: gl.constexpr,
):
    q_pipe, k_pipe, v_pipe = pipes
    row, step = hopper.row_indices(KEYS), 0
    for iteration in range(blocks.query_iterations(sizes, CONSUMERS)):
        block = blocks.query_block(iteration, section, sizes, rules, CONSUMERS, KEYS)
        block_step = iteration * CONSUMERS + CONSUMER
        rows, band = blocks.consumer_rows(block, CONSUMER, row[:, None], sizes), block.band
        first, last = blocks.consumer_tiles(block, rows, rules, CONSUMERS, KEYS)
        hopper.skip([k_pipe, v_pipe], step, step + first)

        row_max = gl.full_like(row, weights.LOWEST, dtype=gl.float32)
        sums = hopper.zeros(hopper.THREAD_COLUMNS)  # the threads of a row add theirs together only at the end
        start, is_partial = blocks.key_tile(block, first, KEYS)
        q = wait_for(q_pipe, block_step)[0]
        qk_token = hopper.start_product(q, wait_for(k_pipe, step + first)[0])
        p, rescale, row_max, sums = _softmax_step(
            qk_token, 0, k_pipe, step + first, start, is_partial, row_max, sums, rows, band, sizes, rules
        )
        p_packed, acc = hopper.packed(p, out.dtype), hopper.zeros(v_pipe.buffers[0].shape[-1])

        # The tensor cores work on one tile's p @ V while the next tile's scores become weights.
        for now in range(step + first, step + last):
            k_tile, v_tile = wait_for(k_pipe, now + 1)[0], wait_for(v_pipe, now)[0]
            p_operand = hopper.unpacked(p_packed, v_tile)
            qk_token = hopper.start_product(q, k_tile)
            pv_token = warpgroup_mma(p_operand, v_tile, acc, is_async=True)  # acc += p @ v
            start, is_partial = blocks.key_tile(block, now + 1 - step, KEYS)
            p, rescale, row_max, sums = _softmax_step(
                qk_token, 1, k_pipe, now + 1, start, is_partial, row_max, sums, rows, band, sizes, rules
            )
            if OVERLAP:
                hopper.keep_order(v_pipe, now)
            acc, p_operand = warpgroup_mma_wait(0, deps=[pv_token, p_operand])
            release(v_pipe, now)
            p_packed, acc = hopper.packed(p, out.dtype), hopper.scaled_rows(acc, rescale)  # acc *= rescale

        v_tile = blocks.wait_for_keys(v_pipe, step + last, start, band, sizes, rules)[0]
        p_operand = hopper.unpacked(p_packed, v_tile)
        pv_token = warpgroup_mma(p_operand, v_tile, acc, is_async=True)  # acc += p @ v
        release(q_pipe, block_step)
        acc, p_operand = warpgroup_mma_wait(0, deps=[pv_token, p_operand])
        release(v_pipe, step + last)

        row_sum = gl.convert_layout(gl.sum(sums, 1), row.type.layout)
        factor, row_max, row_sum = weights.finish(row_max, row_sum, rows, rules)
        acc = hopper.scaled_rows(acc, factor)  # out = acc / row_sum
        if rules.tiles is not None:
            acc = blocks.zeros_if_no_keys(acc, block, sizes, rules)
        hopper.start_store(acc, out_buffers.index(CONSUMER), out, blocks.consumer_origin(block, CONSUMER, sizes))
        lse_rows = blocks.consumer_rows(block, CONSUMER, row, sizes)
        weights.store_lse(lse, lse_rest, lse_rows, row_max, row_sum, sizes, rules)
        hopper.skip([k_pipe, v_pipe], step + last + 1, step + block.tiles)
        step += block.tiles
    tma.store_wait(0)


_start = hopper.warp_specialized(_producer, _consumer)


@gluon.jit(do_not_specialize=["section"])
def attention_hopper_fp16(
    q, k, v, out, lse, lse_rest, section, sizes, rules,
    CONSUMERS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, BLOCK_STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
):
    """The pipelines hold STAGES tiles of keys, and BLOCK_STAGES blocks of queries."""
    q_pipe, out_buffers = hopper.pipeline_for([q], CONSUMERS * BLOCK_STAGES, 1), hopper.buffers_for(out, CONSUMERS)
    k_pipe = blocks.key_pipeline(k, STAGES, CONSUMERS, KEYS, sizes.HEAD, sizes)
    pipes = q_pipe, k_pipe, blocks.key_pipeline(v, STAGES, CONSUMERS, KEYS, sizes.VALUE_HEAD, sizes)
    _start(
        (q, k, v, pipes, section, sizes, rules, CONSUMERS, KEYS),
        (out, out_buffers, lse, lse_rest, pipes, section, sizes, rules, CONSUMERS, KEYS, OVERLAP),
        CONSUMERS,
    )
