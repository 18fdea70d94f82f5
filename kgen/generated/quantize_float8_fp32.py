# Rendered from kgen/templates/quantize_float8.py.jinja by `kgen generate`. Do not edit.
"""Scales each row of float32 x so that its largest magnitude is float8's, and rounds it to float8."""

import triton
import triton.language as tl

from kgen.primitives import amax, exchange, tiles
from kgen.primitives.rounding import float8_max, saturated

LEAST_AMAX = tl.constexpr(1e-12)


@triton.jit
def read(x, tile, EVICT: tl.constexpr):
    return tiles.load(x, tile, 0.0, EVICT).to(tl.float32)


@triton.jit
def fold(stats, values):
    return amax.fold(stats, values)


@triton.jit
def scale_for(out, row_amax, POWER_OF_2: tl.constexpr):
    """float8's max / amax. Dividing in float64 and then rounding, as torchao does, gives the same float32."""
    scale = tl.div_rn(float8_max(out.ptr.dtype.element_ty), tl.where(row_amax < LEAST_AMAX, LEAST_AMAX, row_amax))
    # Not by clearing the mantissa: just under a power of two, log2 rounds up to it, and torchao's scale does too.
    return tl.exp2(tl.floor(tl.log2(scale))) if POWER_OF_2 else scale


@triton.jit
def write(out, scales, POWER_OF_2: tl.constexpr, tile, values, stats):
    scaled = values * scale_for(out, stats[0], POWER_OF_2)
    tl.store(tiles.pointers(out, tile), saturated(scaled, out.ptr.dtype.element_ty), tile.live)


@triton.jit
def write_per_row(out, scales, POWER_OF_2: tl.constexpr, rows, stats):
    tl.store(tiles.row_pointers(scales, rows), scale_for(out, stats[0], POWER_OF_2), rows.live)


@triton.jit
def quantize_float8_inner_one_tile_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, shape,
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
    write(out, scales, POWER_OF_2, tile, values, stats)
    write_per_row(out, scales, POWER_OF_2, rows, stats)
    if x.PEELED:
        write(out, scales, POWER_OF_2, ends, end_values, stats)


@triton.jit
def quantize_float8_inner_online_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
    stats = amax.initial(ROWS, tl.float32)
    for index in range(count):
        stats = fold(stats, read(x, tiles.tile_of(rows, shape, index, TILE), "evict_last"))
    if x.PEELED:
        stats = fold(stats, end_values)
        write(out, scales, POWER_OF_2, ends, end_values, stats)
    write_per_row(out, scales, POWER_OF_2, rows, stats)
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, scales, POWER_OF_2, tile, read(x, tile, "evict_first"), stats)


@triton.jit
def quantize_float8_inner_split_reduce_fp32(
    x, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    stats = amax.initial(ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(x, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def quantize_float8_inner_split_write_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
    parts = exchange.load_parts(partials, rows, amax.COUNT, PARTS)
    stats = amax.combine(parts, rows.live)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, scales, POWER_OF_2, ends, end_values, stats)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, scales, POWER_OF_2, tile, read(x, tile, "evict_first"), stats)


@triton.jit
def quantize_float8_non_inner_one_tile_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    stats = fold(None, values)
    write(out, scales, POWER_OF_2, tile, values, stats)
    write_per_row(out, scales, POWER_OF_2, rows, stats)


@triton.jit
def quantize_float8_non_inner_online_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = amax.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, tile_by_strand, "evict_last"))
    stats = amax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    write_per_row(out, scales, POWER_OF_2, rows, stats)
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, scales, POWER_OF_2, tile, read(x, tile, "evict_first"), stats)


@triton.jit
def quantize_float8_non_inner_split_reduce_fp32(
    x, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = amax.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, tile_by_strand, ""))
    stats = amax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def quantize_float8_non_inner_split_write_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    parts = exchange.load_parts(partials, rows, amax.COUNT, PARTS)
    stats = amax.combine(parts, rows.live)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, scales, POWER_OF_2, tile, read(x, tile, ""), stats)


@triton.jit(do_not_specialize=["patience"])
def quantize_float8_inner_shared_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(x, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(x, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(x, tile, "evict_first")
    stats = amax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, scales, POWER_OF_2, ends, end_values, stats)
    write(out, scales, POWER_OF_2, tile, values, stats)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)


@exchange.in_clusters
@triton.jit
def quantize_float8_inner_cluster_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, ends, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = amax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, scales, POWER_OF_2, ends, end_values, stats)
    write(out, scales, POWER_OF_2, tile, values, stats)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)


@triton.jit(do_not_specialize=["patience"])
def quantize_float8_non_inner_shared_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(x, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(x, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(x, tile, "evict_first")
    stats = amax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, scales, POWER_OF_2, tile, values, stats)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)


@exchange.in_clusters
@triton.jit
def quantize_float8_non_inner_cluster_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = amax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, scales, POWER_OF_2, tile, values, stats)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)


@triton.jit(do_not_specialize=["patience"])
def quantize_float8_non_inner_shared_online_fp32(
    x, out, scales, POWER_OF_2: tl.constexpr, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """As shared, but a program takes up to STEPS tiles. They wait in L2 and not in registers, so more programs run."""
    count, parts = tiles.tile_count(shape, TILE), tiles.tile_count(shape, STEPS * TILE)
    block, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = amax.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, count, parts):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, tile_by_strand, "evict_last"))
    stats = amax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.publish(slots, rows, parts, part, stats)
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        for other in range(parts):
            strands = tiles.locate(block, shape, x, ROWS, STRANDS)
            by_strand = amax.initial(STRANDS * ROWS, tl.float32)
            for index in range(other, count, parts):
                tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
                by_strand = fold(by_strand, read(x, tile_by_strand, ""))
            stats = amax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
            exchange.publish(slots, rows, parts, other, stats)
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
    stats = amax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    for index in range(part, count, parts):
        tile = tiles.tile_of(rows, shape, index, TILE)
        write(out, scales, POWER_OF_2, tile, read(x, tile, "evict_first"), stats)
    if part == 0:
        write_per_row(out, scales, POWER_OF_2, rows, stats)
