# Rendered from kgen/templates/rms_norm.py.jinja by `kgen generate`. Do not edit.
"""h / sqrt(mean(h * h) + eps) * weight along a row, for bfloat16 x, where h is x or x + residual."""

import triton
import triton.language as tl

from kgen.primitives import exchange, rms, sums, tiles
from kgen.primitives.rounding import narrowed


@triton.jit
def read(x, residual, weight, tile, EVICT: tl.constexpr):
    h = tiles.load(x, tile, 0.0, EVICT).to(tl.float32)
    if residual is not None:
        added = tiles.load(residual, tile, 0.0, EVICT)
        # The sum is normalised as it is stored, which is all that the backward pass has.
        h = narrowed(h + added.to(tl.float32), added.dtype).to(tl.float32)
    return h, rms.load_weight(weight, tile)


@triton.jit
def fold(stats, values):
    return sums.fold(stats, values[0] * values[0])


@triton.jit
def write(out, total, eps, ROUND_FIRST: tl.constexpr, tile, values, stats):
    """`total` gets x + residual."""
    h, weight = values
    y = rms.normalised(h, rms.inverse(stats[0], tile.rows, eps), tl.bfloat16, ROUND_FIRST) * weight
    tl.store(tiles.pointers(out, tile), narrowed(y, tl.bfloat16), tile.live)
    if total is not None:
        tl.store(tiles.pointers(total, tile), h, tile.live)


@triton.jit
def rms_norm_inner_one_tile_bf16(
    x, residual, weight, out, total, eps, ROUND_FIRST: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(residual, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(weight, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, residual, weight, tile, "")
    stats = fold(None, values)
    write(out, total, eps, ROUND_FIRST, tile, values, stats)


@triton.jit
def rms_norm_inner_online_bf16(
    x, residual, weight, out, total, eps, ROUND_FIRST: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    stats = sums.initial(ROWS, tl.float32)
    for index in range(count):
        stats = fold(stats, read(x, residual, weight, tiles.tile_of(rows, shape, index, TILE), "evict_last"))
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, total, eps, ROUND_FIRST, tile, read(x, residual, weight, tile, "evict_first"), stats)


@triton.jit
def rms_norm_inner_split_reduce_bf16(
    x, residual, weight, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    stats = sums.initial(ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(x, residual, weight, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def rms_norm_inner_split_write_bf16(
    x, residual, weight, out, total, eps, ROUND_FIRST: tl.constexpr, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    parts = exchange.load_parts(partials, rows, sums.COUNT, PARTS)
    stats = sums.combine(parts, rows.live)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, total, eps, ROUND_FIRST, tile, read(x, residual, weight, tile, "evict_first"), stats)


@triton.jit
def rms_norm_non_inner_one_tile_bf16(
    x, residual, weight, out, total, eps, ROUND_FIRST: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(residual, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(weight, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, residual, weight, tile, "")
    stats = fold(None, values)
    write(out, total, eps, ROUND_FIRST, tile, values, stats)


@triton.jit
def rms_norm_non_inner_online_bf16(
    x, residual, weight, out, total, eps, ROUND_FIRST: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = sums.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, residual, weight, tile_by_strand, "evict_last"))
    stats = sums.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, total, eps, ROUND_FIRST, tile, read(x, residual, weight, tile, "evict_first"), stats)


@triton.jit
def rms_norm_non_inner_split_reduce_bf16(
    x, residual, weight, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = sums.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, residual, weight, tile_by_strand, ""))
    stats = sums.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def rms_norm_non_inner_split_write_bf16(
    x, residual, weight, out, total, eps, ROUND_FIRST: tl.constexpr, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    parts = exchange.load_parts(partials, rows, sums.COUNT, PARTS)
    stats = sums.combine(parts, rows.live)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, total, eps, ROUND_FIRST, tile, read(x, residual, weight, tile, ""), stats)
