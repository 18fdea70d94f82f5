# Rendered from kgen/templates/logsumexp.py.jinja by `kgen generate`. Do not edit.
"""log(sum(exp(x))) of a row, for float32 x."""

import triton
import triton.language as tl

from kgen.primitives import exchange, online_softmax, tiles


@triton.jit
def read(x, tile, EVICT: tl.constexpr):
    return tiles.load(x, tile, -float("inf"), EVICT).to(tl.float32)


@triton.jit
def fold(stats, scores):
    return online_softmax.fold(stats, scores)


@triton.jit
def write(out, rows, stats):
    row_max, row_sum = stats
    tl.store(tiles.row_pointers(out, rows), row_max + tl.log(row_sum), rows.live)


@triton.jit
def logsumexp_inner_one_tile_fp32(
    x, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
        stats = fold(fold(None, end_values), values)
    else:
        stats = fold(None, values)
    write(out, rows, stats)


@triton.jit
def logsumexp_inner_online_fp32(
    x, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
    stats = online_softmax.initial(ROWS, tl.float32)
    for index in range(count):
        stats = fold(stats, read(x, tiles.tile_of(rows, shape, index, TILE), ""))
    if x.PEELED:
        stats = fold(stats, end_values)
    write(out, rows, stats)


@triton.jit
def logsumexp_inner_split_reduce_fp32(
    x, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    stats = online_softmax.initial(ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(x, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def logsumexp_inner_split_write_fp32(
    x, out, partials, shape,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
    parts = exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS)
    stats = online_softmax.combine(parts, rows.live)
    if x.PEELED:
        stats = fold(stats, end_values)
    write(out, rows, stats)


@triton.jit
def logsumexp_non_inner_one_tile_fp32(
    x, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    stats = fold(None, values)
    write(out, rows, stats)


@triton.jit
def logsumexp_non_inner_online_fp32(
    x, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, tile_by_strand, ""))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    write(out, rows, stats)


@triton.jit
def logsumexp_non_inner_split_reduce_fp32(
    x, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, tile_by_strand, ""))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def logsumexp_non_inner_split_write_fp32(
    x, out, partials, shape,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    parts = exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS)
    stats = online_softmax.combine(parts, rows.live)
    write(out, rows, stats)
