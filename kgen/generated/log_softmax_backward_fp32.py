# Rendered from kgen/templates/log_softmax_backward.py.jinja by `kgen generate`. Do not edit.
"""dx = dy - exp(y) * sum(dy) along a row, for float32 dx, where y is the log-softmax."""

import triton
import triton.language as tl

from kgen.primitives import exchange, sums, tiles
from kgen.primitives.online_softmax import exp


@triton.jit
def read(y, dy, tile, EVICT: tl.constexpr):
    # A pass that only folds does not use y, and the compiler drops that load.
    log_probability = tiles.load(y, tile, 0.0, EVICT)
    gradient = tiles.load(dy, tile, 0.0, EVICT)
    return log_probability.to(tl.float32), gradient.to(tl.float32)


@triton.jit
def fold(stats, values):
    return sums.fold(stats, values[1])


@triton.jit
def write(out, tile, values, stats):
    y, dy = values
    tiles.store(out, tile, dy - exp(y) * stats[0])


@triton.jit
def log_softmax_backward_inner_one_tile_fp32(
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
def log_softmax_backward_inner_online_fp32(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, y, ROWS)
    if y.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(y, dy, ends, "")
    stats = sums.initial(ROWS, tl.float32)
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
def log_softmax_backward_inner_split_reduce_fp32(
    y, dy, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), y, PARTS)
    rows = tiles.locate(block, shape, y, ROWS)
    stats = sums.initial(ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(y, dy, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def log_softmax_backward_inner_split_write_fp32(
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
def log_softmax_backward_non_inner_one_tile_fp32(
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
def log_softmax_backward_non_inner_online_fp32(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, y, ROWS)
    strands = tiles.locate(block, shape, y, ROWS, STRANDS)
    by_strand = sums.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(y, dy, tile_by_strand, "evict_last"))
    stats = sums.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, tile, read(y, dy, tile, "evict_first"), stats)


@triton.jit
def log_softmax_backward_non_inner_split_reduce_fp32(
    y, dy, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), y, PARTS)
    rows = tiles.locate(block, shape, y, ROWS)
    strands = tiles.locate(block, shape, y, ROWS, STRANDS)
    by_strand = sums.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(y, dy, tile_by_strand, ""))
    stats = sums.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def log_softmax_backward_non_inner_split_write_fp32(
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


@triton.jit
def log_softmax_backward_non_inner_split_merge_fp32(partials, merged, count, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """Leaves each of `count` rows with one part, so that a wide tile has few statistics to read. `count` is tagged."""
    rows = tiles.numbered(tl.program_id(0), count, ROWS)
    stats = sums.combine(exchange.load_parts(partials, rows, sums.COUNT, PARTS), rows.live)
    exchange.save_part(merged, rows, 0, stats, 1)


@triton.jit
def log_softmax_backward_non_inner_merged_write_fp32(
    y, dy, out, merged, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """Each program writes one tile. They run backwards, because what the first launch read last is still in L2."""
    program, blocks = tl.num_programs(0) - 1 - tl.program_id(0), tiles.block_count(shape, ROWS)
    rows = tiles.locate(program % blocks, shape, y, ROWS)
    tile = tiles.tile_of(rows, shape, program // blocks, TILE)
    values, stats = read(y, dy, tile, ""), exchange.load_parts(merged, rows, sums.COUNT, 1)
    write(out, tile, values, stats)


@triton.jit(do_not_specialize=["patience"])
def log_softmax_backward_inner_shared_fp32(
    y, dy, out, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, y, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(y, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    values = read(y, dy, tile, "")
    if y.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(y, dy, ends, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(y, dy, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(y, dy, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(y, dy, tile, "evict_first")
    stats = sums.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if y.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, ends, end_values, stats)
    write(out, tile, values, stats)


@exchange.in_clusters
@triton.jit
def log_softmax_backward_inner_cluster_fp32(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, y, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(y, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    values = read(y, dy, tile, "")
    if y.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(y, dy, ends, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = sums.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if y.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, ends, end_values, stats)
    write(out, tile, values, stats)


@triton.jit(do_not_specialize=["patience"])
def log_softmax_backward_non_inner_shared_fp32(
    y, dy, out, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, y, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(y, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    values = read(y, dy, tile, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(y, dy, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(y, dy, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(y, dy, tile, "evict_first")
    stats = sums.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, tile, values, stats)


@exchange.in_clusters
@triton.jit
def log_softmax_backward_non_inner_cluster_fp32(
    y, dy, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, y, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(y, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    values = read(y, dy, tile, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = sums.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, tile, values, stats)


@triton.jit(do_not_specialize=["patience"])
def log_softmax_backward_non_inner_shared_online_fp32(
    y, dy, out, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """As shared, but a program takes up to STEPS tiles. They wait in L2 and not in registers, so more programs run."""
    count, parts = tiles.tile_count(shape, TILE), tiles.tile_count(shape, STEPS * TILE)
    block, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    rows = tiles.locate(block, shape, y, ROWS)
    strands = tiles.locate(block, shape, y, ROWS, STRANDS)
    by_strand = sums.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, count, parts):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(y, dy, tile_by_strand, "evict_last"))
    stats = sums.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.publish(slots, rows, parts, part, stats)
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        for other in range(parts):
            strands = tiles.locate(block, shape, y, ROWS, STRANDS)
            by_strand = sums.initial(STRANDS * ROWS, tl.float32)
            for index in range(other, count, parts):
                tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
                by_strand = fold(by_strand, read(y, dy, tile_by_strand, ""))
            stats = sums.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
            exchange.publish(slots, rows, parts, other, stats)
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
    stats = sums.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    for index in range(part, count, parts):
        tile = tiles.tile_of(rows, shape, index, TILE)
        write(out, tile, read(y, dy, tile, "evict_first"), stats)
