"""The blocks of queries or keys that a Hopper program works through. TMA coordinates are [batch, head, row, column].

A *block* is CONSUMER_ROWS rows for each consumer. It stays in shared memory while *tiles* of the other side stream by.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kgen.primitives.attention import heads, hopper, scheduler
from kgen.primitives.attention.band import band_of, keys_seen, queries_seeing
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


@gluon.jit
def query_iterations(sizes, CONSUMERS: gl.constexpr):
    head_count = untag(sizes.groups) * sizes.GROUP
    return scheduler.iterations(head_count, gl.cdiv(untag(sizes.queries), CONSUMERS * CONSUMER_ROWS))


@gluon.jit
def query_block(iteration, section, sizes, rules, CONSUMERS: gl.constexpr, KEYS: gl.constexpr):
    """Its tiles start at the first key seen, so none before that is read. It has one tile even if it sees no key."""
    count = gl.cdiv(untag(sizes.queries), CONSUMERS * CONSUMER_ROWS)
    head, rank = scheduler.assignment(iteration, untag(sizes.groups) * sizes.GROUP, count, section)
    group, start = heads.group_of(head // sizes.GROUP, sizes), (count - 1 - rank) * (CONSUMERS * CONSUMER_ROWS)
    band = band_of(group, sizes, rules)
    first, end = keys_seen(band, start, gl.minimum(start + CONSUMERS * CONSUMER_ROWS, untag(sizes.queries)), rules)
    return ScheduledBlock(group, head % sizes.GROUP, start, band, first, gl.maximum(gl.cdiv(end - first, KEYS), 1))


@gluon.jit
def key_iterations(sizes, SLICES: gl.constexpr, PARTS: gl.constexpr):
    return scheduler.iterations(untag(sizes.groups) * PARTS, gl.cdiv(untag(sizes.keys), SLICES * CONSUMER_ROWS))


@gluon.jit
def key_block(iteration, section, sizes, rules, SLICES: gl.constexpr, ROWS: gl.constexpr, PARTS: gl.constexpr):
    """To make more blocks, a group's heads may be cut into PARTS. `tiles` counts those of all the part's heads."""
    count = gl.cdiv(untag(sizes.keys), SLICES * CONSUMER_ROWS)
    number, rank = scheduler.assignment(iteration, untag(sizes.groups) * PARTS, count, section)
    group, start = heads.group_of(number // PARTS, sizes), rank * (SLICES * CONSUMER_ROWS)
    band = band_of(group, sizes, rules)
    first, end = queries_seeing(band, start, start + SLICES * CONSUMER_ROWS, sizes, rules)
    tiles = (gl.cdiv(end, ROWS) - first // ROWS) * (sizes.GROUP // PARTS)
    return ScheduledBlock(group, number % PARTS, start, band, first // ROWS * ROWS, tiles)


@gluon.jit
def query_tile(block, iteration, tile, sizes, ROWS: gl.constexpr, PARTS: gl.constexpr):
    """Its head and first query.

    Causal blocks all meet the last query. Programs start even iterations together, and end odd ones together. So they
    go back from that query in the one and up to it in the other, and read the same tiles at the same time, from L2.
    """
    HEADS: gl.constexpr = sizes.GROUP // PARTS
    place = gl.where(iteration % 2 == 0, block.tiles - 1 - tile, tile).to(gl.uint32)
    return block.member * HEADS + (place % HEADS).to(gl.int32), block.first + (place // HEADS).to(gl.int32) * ROWS


@gluon.jit
def of_key_gradients(block, key, PARTS: gl.constexpr):
    return block.group.batch[0], block.group.kv_head * PARTS + block.member, key, 0


@gluon.jit
def of_queries(group, member, query, sizes):
    return group.batch[0], group.kv_head * sizes.GROUP + member, query, 0


@gluon.jit
def of_keys(group, key):
    return group.batch[0], group.kv_head, key, 0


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
    if CONSUMERS * CONSUMER_ROWS > KEYS:
        first, end = keys_seen(block.band, rows.first, rows.end, rules)
        end = gl.where(rows.first < rows.end, end, 0)  # a consumer past the last query
        first_tile = gl.minimum((first - block.first) // KEYS, last_tile)
        last_tile = gl.maximum(gl.minimum(gl.cdiv(end - block.first, KEYS) - 1, last_tile), first_tile)
    return first_tile, last_tile


@gluon.jit
def wait_for_keys(pipe, step, start, band, rules):
    """Tiles of K or V, with zeros past the batch entry's length."""
    tiles = hopper.wait_for(pipe, step)
    if rules.lengths is not None:
        for i in gl.static_range(len(tiles)):
            hopper.zero_rows_from(tiles[i], band.length - start)
    return tiles
