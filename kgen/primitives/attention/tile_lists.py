"""*Tile lists*, by which a kernel skips what a boolean mask or a BlockMask hides.

Each block of queries has a list of the tiles of keys that it meets, and each block of keys one of the tiles of queries.
An *empty* tile, where the mask is all False, is left out. A *full* one needs no mask, and any other is *partial*.

A list starts with its length. An entry is 2 * tile + is_partial, where tiles count from the first in the band.
For a persistent kernel, the last place of the ith list names the block whose list is the ith longest.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention import block_map, heads
from kgen.primitives.attention.band import band_of, keys_seen, queries_seeing
from kgen.primitives.tiles import untag

SCANNED_AT_ONCE, RANKED_AT_ONCE = tl.constexpr(1 << 15), tl.constexpr(64)


class TileLists(NamedTuple):
    """int32 [groups / sharers, blocks, pitch], with the blocks by rank. The integers are tagged."""

    ptr: Any
    sharers: Any
    """So many groups in a row have the same lists."""
    blocks: Any
    pitch: Any


class Tiling(NamedTuple):
    """How a kernel cuts up the scores. All are constexprs."""

    OF_KEYS: Any
    """Blocks are of keys, and tiles of queries."""
    BLOCK: Any
    TILE: Any
    ROWS_PER_QUERY: Any
    """A block of queries may take each from several heads."""
    FROM_FIRST: Any
    """Tiles start at the band's first key, and not at a multiple of their size."""


@triton.jit
def list_of(group, number, rules):
    """`number` is the block's rank, or counts on through the groups. A call with no lists gets ()."""
    if rules.tiles is None:
        entries = ()
    else:
        blocks = untag(rules.tiles.blocks)
        place = (group.number // untag(rules.tiles.sharers)).to(tl.int64) * blocks + number % blocks
        entries = (rules.tiles.ptr + place * untag(rules.tiles.pitch),)
    return entries


@triton.jit
def by_length(group, rank, rules):
    """The block that has this rank by the length of its list."""
    if rules.tiles is not None:
        rank = tl.load(list_of(group, rank, rules)[0] + untag(rules.tiles.pitch) - 1)
    return rank


@triton.jit
def count(entries, in_band):
    """How many steps a block takes."""
    return tl.load(entries[0]) if len(entries) else in_band


@triton.jit
def tile_at(entries, step):
    """The step's tile, and whether it is partial."""
    entry = tl.load(entries[0] + 1 + step) if len(entries) else 0
    return entry >> 1 if len(entries) else step, entry & 1 == 1


@triton.jit
def start_at(entries, step, first, TILE: tl.constexpr):
    """As `tile_at`, with the tile's first row. The band starts at `first`, and tiles at multiples of their size."""
    tile, is_partial = tile_at(entries, step)
    return (first // TILE + tile) * TILE, is_partial


@triton.jit
def _scan(group, members, first_query, end_query, height, first_key, live, sizes, rules, KEYS: tl.constexpr):
    """Whether each of several tiles has a True, and whether it has a False. Tensors are [tiles, rows, keys]."""
    ROWS: tl.constexpr = 1 if rules.MASK_PER_KEY else 16
    key, keys = first_key + tl.arange(0, KEYS)[None, None, :], untag(sizes.keys)
    has_true, has_false = (tl.zeros([live.shape[0], ROWS, 1], tl.int1),) * 2
    for member in range(members):
        for start in range(0, 1 if rules.MASK_PER_KEY else height, ROWS):
            query = first_query + start + tl.arange(0, ROWS)[None, :, None]
            # Stopping early keeps the cost low where the kernel must read the mask again.
            is_open = live & (query < end_query) & ~(has_true & has_false)
            place = heads.pointers(rules.mask, group, group.kv_head * sizes.GROUP + member, query, key)
            trues = tl.sum(tl.load(place, is_open & (key < keys), 0).to(tl.int32), 2, keep_dims=True)
            has_true |= trues > 0
            has_false |= is_open & (trues < tl.minimum(keys - first_key, KEYS))
    return tl.max(has_true.to(tl.int32), 1), tl.max(has_false.to(tl.int32), 1)


@triton.jit(do_not_specialize=["members"])
def list_tiles(members, sizes, rules, tiling):
    """A program writes one list, for so many `members` of a group."""
    TILE: tl.constexpr = tiling.TILE
    KEYS: tl.constexpr = tiling.BLOCK if tiling.OF_KEYS else TILE
    TILES: tl.constexpr = SCANNED_AT_ONCE // KEYS // (4 if rules.MASK_PER_KEY or rules.mask is None else 16)
    blocks, queries = untag(rules.tiles.blocks), untag(sizes.queries)
    group, rank = (
        heads.group_of(tl.program_id(0) // blocks * untag(rules.tiles.sharers), sizes),
        tl.program_id(0) % blocks,
    )
    band, entries = band_of(group, sizes, rules), list_of(group, rank, rules)[0]
    if tiling.OF_KEYS:
        first, end = queries_seeing(band, rank * KEYS, rank * KEYS + KEYS, rules)
    else:
        own_first = (blocks - 1 - rank) * tiling.BLOCK // tiling.ROWS_PER_QUERY
        own_end = tl.minimum(tl.cdiv((blocks - rank) * tiling.BLOCK, tiling.ROWS_PER_QUERY), queries)
        first, end = keys_seen(band, own_first, own_end, rules)
    origin, length = first if tiling.FROM_FIRST else first // TILE * TILE, 0
    for skipped in range(0, tl.cdiv(end - origin, TILE), TILES):
        tile = skipped + tl.arange(0, TILES)[:, None]
        start = origin + tile[:, :, None] * TILE
        if tiling.OF_KEYS:
            bounds = start, queries, TILE, rank * KEYS
        else:
            bounds = own_first, own_end, own_end - own_first, start
        if rules.blocks is None:
            is_kept, is_partial = _scan(group, members, *bounds, start < end, sizes, rules, KEYS)
        else:
            first_head = group.batch[0], group.kv_head * sizes.GROUP
            is_kept, is_partial = block_map.scan(*first_head, members, *bounds, start < end, sizes, rules, KEYS)
        tl.store(entries + length + tl.cumsum(is_kept, 0), 2 * tile + is_partial, is_kept == 1)
        length += tl.sum(is_kept)
    tl.store(entries, length)
    tl.store(entries + 1, 0, length == 0)  # for the kernels that take one step at least


@triton.jit
def order_blocks(lists):
    """A program finds the places of some blocks, by counting those that come before each."""
    blocks, pitch = untag(lists.blocks), untag(lists.pitch).to(tl.int64)
    shares = tl.cdiv(blocks, RANKED_AT_ONCE)
    start = lists.ptr + tl.program_id(0) // shares * pitch * blocks
    own = tl.program_id(0) % shares * RANKED_AT_ONCE + tl.arange(0, RANKED_AT_ONCE)[:, None]
    length, place = tl.load(start + own * pitch, own < blocks, 0), own * 0
    for first in range(0, blocks, RANKED_AT_ONCE):
        other = first + tl.arange(0, RANKED_AT_ONCE)[None, :]
        lead = tl.load(start + other * pitch, other < blocks, -1) - length + (other < own)
        place += tl.sum((lead > 0).to(tl.int32), 1, keep_dims=True)
    tl.store(start + place * pitch + pitch - 1, own, own < blocks)
