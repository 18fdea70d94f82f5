# Rendered from kgen/templates/log_softmax_backward.py.jinja by `kgen generate`. Do not edit.
"""dx = dy - exp(y) * sum(dy) along a row, for float64 dx, where y is the log-softmax."""

import triton
import triton.language as tl

from kgen.primitives import exchange, sums, tiles
from kgen.primitives.online_softmax import exp


@triton.jit
def read(y, dy, tile, EVICT: tl.constexpr):
    # A pass that only folds does not use y, and the compiler drops that load.
    log_probability = tiles.load(y, tile, 0.0, EVICT)
    gradient = tiles.load(dy, tile, 0.0, EVICT)
    return log_probability.to(tl.float64), gradient.to(tl.float64)


@triton.jit
def fold(stats, values):
    return sums.fold(stats, values[1])


@triton.jit
def write(out, tile, values, stats):
    y, dy = values
    tiles.store(out, tile, dy - exp(y) * stats[0])


@triton.jit
def log_softmax_backward_inner_one_tile_fp64(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, y, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(y, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, 1, ROWS, TILE, AHEAD)
    values = read(y, dy, tile, "")
    if y.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(y, dy, ends, "")
        stats = fold(fold(None, end_values), values)
    else:
        stats = fold(None, values)
    write(out, tile, values, stats)
    if y.PEELED:
        write(out, ends, end_values, stats)


@triton.jit
def log_softmax_backward_inner_online_fp64(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    rows = tiles.locate(tl.program_id(0), shape, y, ROWS)
    count = tiles.tile_count(shape, TILE)
    stats = sums.initial(ROWS, tl.float64)
    if y.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(y, dy, ends, "")
    for index in range(count):
        stats = fold(stats, read(y, dy, tiles.tile_of(rows, shape, index, TILE), "evict_last"))
    if y.PEELED:
        stats = fold(stats, end_values)
        write(out, ends, end_values, stats)
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, tile, read(y, dy, tile, "evict_first"), stats)


@triton.jit
def log_softmax_backward_inner_split_reduce_fp64(
    y, dy, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), y, PARTS)
    rows = tiles.locate(block, shape, y, ROWS)
    stats = sums.initial(ROWS, tl.float64)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(y, dy, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def log_softmax_backward_inner_split_write_fp64(
    y, dy, out, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), y, PARTS)
    rows = tiles.locate(block, shape, y, ROWS)
    if y.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(y, dy, ends, "")
    parts = exchange.load_parts(partials, rows, sums.COUNT, PARTS)
    stats = sums.combine(parts, rows.live)
    if y.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, ends, end_values, stats)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, tile, read(y, dy, tile, "evict_first"), stats)


@triton.jit
def log_softmax_backward_non_inner_one_tile_fp64(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, y, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(y, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, 1, ROWS, TILE, AHEAD)
    values = read(y, dy, tile, "")
    stats = fold(None, values)
    write(out, tile, values, stats)


@triton.jit
def log_softmax_backward_non_inner_online_fp64(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    rows = tiles.locate(tl.program_id(0), shape, y, ROWS)
    count = tiles.tile_count(shape, TILE)
    stats = sums.initial(ROWS, tl.float64)
    for index in range(count):
        stats = fold(stats, read(y, dy, tiles.tile_of(rows, shape, index, TILE), "evict_last"))
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, tile, read(y, dy, tile, "evict_first"), stats)


@triton.jit
def log_softmax_backward_non_inner_split_reduce_fp64(
    y, dy, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), y, PARTS)
    rows = tiles.locate(block, shape, y, ROWS)
    stats = sums.initial(ROWS, tl.float64)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(y, dy, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def log_softmax_backward_non_inner_split_write_fp64(
    y, dy, out, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), y, PARTS)
    rows = tiles.locate(block, shape, y, ROWS)
    parts = exchange.load_parts(partials, rows, sums.COUNT, PARTS)
    stats = sums.combine(parts, rows.live)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, tile, read(y, dy, tile, ""), stats)
