# Rendered from kgen/templates/pair_attention_hopper.py.jinja by `kgen generate`. Do not edit.
"""Pair attention over float16 in Gluon, for Hopper. The maths is that of pair_attention.py.jinja.

kgen.primitives.attention.hopper explains the producer, the consumers and their pipelines.

Heads are small here, so a score costs more to fetch from L2 than to multiply. The consumers therefore form a grid of
SHARERS by QUERY_TILES, where a tile is 64 queries. Those with the same queries share each tile of the bias, and those
with the same sharer share K and V.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from kgen.primitives.attention import hopper, pairs, weights
from kgen.primitives.attention.hopper import CONSUMER_ROWS, produce, release, wait_for
from kgen.primitives.tiles import untag

ONE_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _iterations(sizes, SHARERS: gl.constexpr, QUERY_TILES: gl.constexpr):
    count = pairs.block_count(untag(sizes.queries), sizes, QUERY_TILES * CONSUMER_ROWS, SHARERS)
    return gl.cdiv(count - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _block(iteration, sizes, SHARERS: gl.constexpr, QUERY_TILES: gl.constexpr):
    number = iteration * gl.num_programs(0) + gl.program_id(0)
    return pairs.block_of(number, untag(sizes.queries), sizes, QUERY_TILES * CONSUMER_ROWS, SHARERS)


@gluon.jit
def _place(group, row):
    return group.batch[0], group.batch[1], group.kv_head, row, 0


@gluon.jit
def _producer(
    resident, k, v, bias, pipes, marks, sizes, rules,
    SHARERS: gl.constexpr, QUERY_TILES: gl.constexpr, KEYS: gl.constexpr,
):
    """The mask may have any strides, which TMA cannot read. So this warp loads it, and stores its marks."""
    block_pipe, kv_pipe = pipes
    key, step = gl.arange(0, KEYS, ONE_WARP), 0
    for iteration in range(_iterations(sizes, SHARERS, QUERY_TILES)):
        block = _block(iteration, sizes, SHARERS, QUERY_TILES)
        for consumer in gl.static_range(SHARERS * QUERY_TILES):
            own_group = pairs.group_of(block, consumer // QUERY_TILES, sizes)
            place = _place(own_group, block.start + consumer % QUERY_TILES * CONSUMER_ROWS)
            produce(block_pipe, iteration * SHARERS * QUERY_TILES + consumer, resident, [place] * len(resident))
        for start in range(0, untag(sizes.keys), KEYS):
            found, descriptors, places = (), (), ()
            for i in gl.static_range(SHARERS):
                group = pairs.group_of(block, i, sizes)
                found += (pairs.load_marks(group, start, key, sizes, rules, pairs.PADDED),)
                descriptors += (k, v)
                places += (_place(group, start), _place(group, start))
            for i in gl.static_range(0 if bias is None else QUERY_TILES):
                descriptors += (bias,)
                places += ((block.entry, 0, block.head, block.start + i * CONSUMER_ROWS, start),)
            stage = hopper.acquire(kv_pipe, step)
            for i in gl.static_range(SHARERS):
                marks.index(stage * SHARERS + i).store(found[i])
            hopper.partition_barrier()
            hopper.start_loads(kv_pipe, stage, descriptors, places)
            step += 1


@gluon.jit
def _consumer(
    out, out_buffers, lse, lse_rest, pipes, marks, sizes, rules,
    SHARERS: gl.constexpr, QUERY_TILES: gl.constexpr, KEYS: gl.constexpr, CONSUMER: gl.constexpr,
):
    block_pipe, kv_pipe = pipes
    SHARER: gl.constexpr = CONSUMER // QUERY_TILES
    QUERY_TILE: gl.constexpr = CONSUMER % QUERY_TILES
    LAYOUT: gl.constexpr = hopper.accumulator_layout(KEYS)
    row, step = hopper.row_indices(KEYS), 0
    for iteration in range(_iterations(sizes, SHARERS, QUERY_TILES)):
        block_step = iteration * SHARERS * QUERY_TILES + CONSUMER
        row_max = gl.full_like(row, weights.LOWEST, dtype=gl.float32)
        row_sum = gl.zeros_like(row, dtype=gl.float32)
        resident_tiles, acc = wait_for(block_pipe, block_step), hopper.zeros(out_buffers.shape[5])
        for _ in range(0, untag(sizes.keys), KEYS):
            tiles = wait_for(kv_pipe, step)
            qk_token, v_tile = hopper.start_product(resident_tiles[0], tiles[2 * SHARER]), tiles[2 * SHARER + 1]
            bias = 0.0 if rules.bias is None else tiles[2 * SHARERS + QUERY_TILE].load(LAYOUT)
            own_marks = marks.index(hopper.stage_of(kv_pipe, step) * SHARERS + SHARER)
            key_marks = own_marks.load(gl.SliceLayout(0, LAYOUT))[None, :]
            # s = mask(scale * q @ k.T + bias), and p = exp(s - row_max) under the new row_max
            scores = pairs.scored(warpgroup_mma_wait(0, deps=[qk_token]), bias, key_marks, rules)
            p, rescale, row_max, row_sum = weights.fold(scores, row_max, row_sum, rules)
            p_operand = hopper.as_left_operand(p, v_tile)
            # acc = acc * rescale + p @ v
            pv_token = warpgroup_mma(p_operand, v_tile, hopper.scaled_rows(acc, rescale), is_async=True)
            acc, p_operand = warpgroup_mma_wait(0, deps=[pv_token, p_operand])
            hopper.partition_barrier()
            release(kv_pipe, step)
            step += 1

        # out = acc / row_sum * sigmoid(gate)
        acc = hopper.scaled_rows(acc, weights.normaliser(row_sum, rules))
        if len(resident_tiles) > 1:
            acc *= pairs.sigmoids(resident_tiles[1].load(acc.type.layout))[0]
        block = _block(iteration, sizes, SHARERS, QUERY_TILES)
        group, first = pairs.group_of(block, SHARER, sizes), block.start + QUERY_TILE * CONSUMER_ROWS
        hopper.start_store(acc, out_buffers.index(CONSUMER), out, _place(group, first))
        release(block_pipe, block_step)
        weights.store_lse(lse, lse_rest, pairs.queries_from(first, row, group, sizes), row_max, row_sum, sizes, rules)
    tma.store_wait(0)


_start = hopper.warp_specialized(_producer, _consumer)


@gluon.jit
def pair_attention_hopper_fp16(
    q, k, v, bias, gate, out, lse, lse_rest, sizes, rules,
    SHARERS: gl.constexpr, QUERY_TILES: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr,
    BLOCK_STAGES: gl.constexpr,
):
    """The pipelines hold STAGES tiles of keys, and BLOCK_STAGES blocks of queries."""
    CONSUMERS: gl.constexpr = SHARERS * QUERY_TILES
    resident = [q] if gate is None else [q, gate]
    streamed = [k, v] * SHARERS if bias is None else [k, v] * SHARERS + [bias] * QUERY_TILES
    block_pipe = hopper.pipeline_for(resident, CONSUMERS * BLOCK_STAGES, 1)
    pipes = block_pipe, hopper.pipeline_for(streamed, STAGES, CONSUMERS)
    marks = gl.allocate_shared_memory(gl.float32, [STAGES * SHARERS, KEYS], FLAT)
    out_buffers = hopper.buffers_for(out, CONSUMERS)
    _start(
        (resident, k, v, bias, pipes, marks, sizes, rules, SHARERS, QUERY_TILES, KEYS),
        (out, out_buffers, lse, lse_rest, pipes, marks, sizes, rules, SHARERS, QUERY_TILES, KEYS),
        CONSUMERS,
    )
