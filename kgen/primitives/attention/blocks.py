"""The blocks of queries or keys that a Hopper program works through. TMA coordinates are [batch, head, row, column].

A *block* is CONSUMER_ROWS rows for each consumer. It stays in shared memory while *tiles* of the other side stream by.

The descriptors of a packed batch are *ragged*: they let the TMA unit, which reads zeros past a tensor's end and drops
what is stored there, do the same at the end of each sequence. Such a descriptor has FAR rows, and a sequence is placed
so that it ends with the last of them. Two further dimensions, in place of the batch, bring the address back.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kgen.primitives.attention import heads, hopper, scheduler, tile_lists, work
from kgen.primitives.attention.band import Band, band_of, keys_seen, queries_seeing
from kgen.primitives.attention.heads import FAR, slab_rows
from kgen.primitives.attention.hopper import CONSUMER_ROWS
from kgen.primitives.tiles import untag


class ScheduledBlock(NamedTuple):
    group: Any
    member: Any
    """Which head of the group a block of queries is in, or which part of the group a block of keys meets."""
    start: Any
    band: Any
    first: Any
    tiles: Any
    """The block meets so many tiles of the other side, from row `first`."""
    entries: Any
    """Its tile list."""


@gluon.jit
def _block_count(rows, sizes, BLOCK: gl.constexpr):
    """For each head."""
    return gl.cdiv(untag(rows), BLOCK) if sizes.work is None else work.item_count(sizes.work)


@gluon.jit
def _group_and_rank(number, rank, sizes, rules):
    """In a packed batch the scheduler ranks the blocks of all sequences together. This is the rank in its own."""
    if sizes.work is None:
        group = heads.group_of(number, sizes)
        rank = tile_lists.by_length(group, rank, rules)
    else:
        item = work.item_at(sizes.work, rank)
        group, rank = heads.group_in(item.sequence, number), item.block
    return group, rank


@gluon.jit
def query_iterations(sizes, CONSUMERS: gl.constexpr):
    head_count = untag(sizes.groups) * sizes.GROUP
    return scheduler.iterations(head_count, _block_count(sizes.queries, sizes, CONSUMERS * CONSUMER_ROWS))


@gluon.jit
def query_block(iteration, section, sizes, rules, CONSUMERS: gl.constexpr, KEYS: gl.constexpr):
    """Its tiles start at the first key seen, or at the start of its slab. It has one tile even if it sees no key."""
    ROWS: gl.constexpr = CONSUMERS * CONSUMER_ROWS
    count = _block_count(sizes.queries, sizes, ROWS)
    head, rank = scheduler.assignment(iteration, untag(sizes.groups) * sizes.GROUP, count, section)
    group, rank = _group_and_rank(head // sizes.GROUP, rank, sizes, rules)
    band = band_of(group, sizes, rules)
    start = (gl.cdiv(band.queries, ROWS) - 1 - rank) * ROWS
    first, end = keys_seen(band, start, gl.minimum(start + ROWS, band.queries), rules)
    if sizes.pages is not None:
        first -= first % slab_rows(sizes.PAGE, KEYS)
    entries = tile_lists.list_of(group, rank, rules)
    tiles = tile_lists.count(entries, gl.cdiv(end - first, KEYS))
    if rules.tiles is not None:
        band = Band(gl.where(tiles > 0, band.length, 0), band.shift, band.queries)
    return ScheduledBlock(group, head % sizes.GROUP, start, band, first, gl.maximum(tiles, 1), entries)


@gluon.jit
def zeros_if_no_keys(result, block, sizes, rules):
    """The one tile of such a block may hold NaN, as may a packed batch's tokens outside its offsets."""
    if sizes.work is not None or rules.tiles is not None:
        result = gl.where(block.band.length > 0, result, 0.0)
    return result


@gluon.jit
def key_tile(block, tile, KEYS: gl.constexpr):
    """Its first key, and whether it is partial."""
    place, is_partial = tile_lists.tile_at(block.entries, tile)
    return block.first + place * KEYS, is_partial


@gluon.jit
def key_iterations(sizes, SLICES: gl.constexpr, PARTS: gl.constexpr):
    return scheduler.iterations(untag(sizes.groups) * PARTS, _block_count(sizes.keys, sizes, SLICES * CONSUMER_ROWS))


@gluon.jit
def key_block(iteration, section, sizes, rules, SLICES: gl.constexpr, ROWS: gl.constexpr, PARTS: gl.constexpr):
    """To make more blocks, a group's heads may be cut into PARTS. `tiles` counts those of all the part's heads."""
    count = _block_count(sizes.keys, sizes, SLICES * CONSUMER_ROWS)
    number, rank = scheduler.assignment(iteration, untag(sizes.groups) * PARTS, count, section)
    group, rank = _group_and_rank(number // PARTS, rank, sizes, rules)
    band, start = band_of(group, sizes, rules), rank * (SLICES * CONSUMER_ROWS)
    first, end = queries_seeing(band, start, start + SLICES * CONSUMER_ROWS, rules)
    entries = tile_lists.list_of(group, rank, rules)
    tiles = tile_lists.count(entries, gl.cdiv(end, ROWS) - first // ROWS) * (sizes.GROUP // PARTS)
    return ScheduledBlock(group, number % PARTS, start, band, first // ROWS * ROWS, tiles, entries)


@gluon.jit
def query_tile(block, iteration, tile, sizes, ROWS: gl.constexpr, PARTS: gl.constexpr):
    """Its head and first query, and whether it is partial.

    Causal blocks all meet the last query. Programs start even iterations together, and end odd ones together. So they
    go back from that query in the one and up to it in the other, and read the same tiles at the same time, from L2.
    """
    HEADS: gl.constexpr = sizes.GROUP // PARTS
    place = gl.where(iteration % 2 == 0, block.tiles - 1 - tile, tile).to(gl.uint32)
    own_place, is_partial = tile_lists.tile_at(block.entries, (place // HEADS).to(gl.int32))
    return block.member * HEADS + (place % HEADS).to(gl.int32), block.first + own_place * ROWS, is_partial


@gluon.jit
def _ragged(first, count, head, row):
    return FAR, first + count, head, FAR - count + row, 0


@gluon.jit
def of_key_gradients(block, key, PARTS: gl.constexpr):
    group, head = block.group, block.group.kv_head * PARTS + block.member
    if len(group.sequence):
        place = _ragged(group.sequence.first_key, group.sequence.keys, head, key)
    else:
        place = group.batch[0], head, key, 0
    return place


@gluon.jit
def of_queries(group, member, query, sizes):
    head = group.kv_head * sizes.GROUP + member
    if len(group.sequence):
        place = _ragged(group.sequence.first_query, group.sequence.queries, head, query)
    else:
        place = group.batch[0], head, query, 0
    return place


@gluon.jit
def of_keys(group, key):
    if len(group.sequence):
        place = _ragged(group.sequence.first_key, group.sequence.length, group.kv_head, key)
    else:
        place = group.batch[0], group.kv_head, key, 0
    return place


@gluon.jit
def key_pipeline(
    descriptor, STAGES: gl.constexpr, CONSUMERS: gl.constexpr, KEYS: gl.constexpr, SIZE: gl.constexpr, sizes
):
    if sizes.pages is None:
        pipe = hopper.pipeline_for([descriptor], STAGES, CONSUMERS)
    else:
        pipe = hopper.pipeline_of_slabs(descriptor, KEYS, heads.padded(SIZE), STAGES, CONSUMERS)
    return pipe


@gluon.jit
def produce_keys(pipe, step, descriptor, block, start, sizes):
    if sizes.pages is None:
        hopper.produce(pipe, step, [descriptor], [of_keys(block.group, start)])
    else:
        KEYS: gl.constexpr = pipe.buffers[0].shape[-2]
        ROWS: gl.constexpr = slab_rows(sizes.PAGE, KEYS)
        pages, places = heads.pages_of(block.group, start, block.band.length, sizes, KEYS), ()
        for slab in gl.static_range(len(pages)):
            row = (start + slab * ROWS).to(gl.uint32) % sizes.PAGE if ROWS < sizes.PAGE else 0
            places += ((pages[slab], block.group.kv_head, gl.to_tensor(row).to(gl.int32)),)
        hopper.produce_slabs(pipe, step, descriptor, places)


@gluon.jit
def consumer_origin(block, CONSUMER: gl.constexpr, sizes):
    """The TMA coordinates of a consumer's first query."""
    return of_queries(block.group, block.member, block.start + CONSUMER * CONSUMER_ROWS, sizes)


@gluon.jit
def consumer_rows(block, CONSUMER: gl.constexpr, row, sizes):
    start = block.start + CONSUMER * CONSUMER_ROWS
    return heads.rows_of(block.group, block.member, start + row, start, start + CONSUMER_ROWS, sizes)


@gluon.jit
def consumer_tiles(block, rows, rules, CONSUMERS: gl.constexpr, KEYS: gl.constexpr):
    """The first and last of the block's tiles that a consumer needs: all, unless the block is over KEYS rows."""
    first_tile, last_tile = 0, block.tiles - 1
    if CONSUMERS * CONSUMER_ROWS > KEYS and rules.tiles is None:
        first, end = keys_seen(block.band, rows.first, rows.end, rules)
        end = gl.where(rows.first < rows.end, end, 0)  # a consumer past the last query
        first_tile = gl.minimum((first - block.first) // KEYS, last_tile)
        last_tile = gl.maximum(gl.minimum(gl.cdiv(end - block.first, KEYS) - 1, last_tile), first_tile)
    return first_tile, last_tile


@gluon.jit
def wait_for_keys(pipe, step, start, band, sizes, rules):
    """Tiles of K or V, with zeros past the length."""
    tiles = hopper.wait_for(pipe, step)
    if rules.lengths is not None or sizes.pages is not None:
        for i in gl.static_range(len(tiles)):
            hopper.zero_rows_from(tiles[i], band.length - start)
    return tiles
