# Rendered from kgen/templates/smoothed_cross_entropy_backward.py.jinja by `kgen generate`. Do not edit.
"""The gradient of a row's cross-entropy with label smoothing e, for float32 x.

    wanted = (1 - e) * weight[label] * one_hot(label) + e * weight / classes
    dx = (softmax(x) * sum(wanted) - wanted) * dy / divisor
"""

import triton
import triton.language as tl

from kgen.primitives import classes, exchange, online_softmax, smoothing, tiles
from kgen.primitives.rounding import narrowed


@triton.jit
def read(x, labels, dy, totals, tile, EVICT: tl.constexpr):
    rows = tile.rows
    scores = tiles.load(x, tile, -float("inf"), EVICT)
    label, is_class, weight = classes.load(labels, rows)
    incoming = tl.load(tiles.row_pointers(dy, rows), rows.live).to(tl.float32) / tl.load(totals + 1)
    hard = tl.where(is_class, weight * incoming, 0.0)
    soft = tl.where(is_class, incoming / tiles.untag(labels.classes), 0.0)
    return scores.to(tl.float32), label - rows.tiled_start, hard, soft, tl.load(totals + 2)


@triton.jit
def fold(stats, values):
    return online_softmax.fold(stats, values[0])


@triton.jit
def write(out, weight, e, tile, values, stats):
    scores, column, hard, soft, mass = values
    row_max, row_sum = stats
    hard, soft = (1 - e) * hard, e * soft
    dx = online_softmax.exp(scores - row_max) * ((hard + soft * mass) / online_softmax.nan_if_infinite(row_sum))
    dx -= soft if weight is None else soft * smoothing.weights_of(weight, tile)
    dx = tl.where(tile.position[0] == column, dx - hard, dx)
    tiles.store(out, tile, narrowed(dx, tl.float32))


@triton.jit
def smoothed_cross_entropy_backward_inner_one_tile_fp32(
    x, labels, dy, totals, out, weight, e, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(labels, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(totals, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, labels, dy, totals, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, labels, dy, totals, ends, "")
        stats = fold(fold(None, end_values), values)
    else:
        stats = fold(None, values)
    write(out, weight, e, tile, values, stats)
    if x.PEELED:
        write(out, weight, e, ends, end_values, stats)


@triton.jit
def smoothed_cross_entropy_backward_inner_online_fp32(
    x, labels, dy, totals, out, weight, e, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, labels, dy, totals, ends, "")
    stats = online_softmax.initial(ROWS, tl.float32)
    for index in range(count):
        stats = fold(stats, read(x, labels, dy, totals, tiles.tile_of(rows, shape, index, TILE), "evict_last"))
    if x.PEELED:
        stats = fold(stats, end_values)
        write(out, weight, e, ends, end_values, stats)
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, weight, e, tile, read(x, labels, dy, totals, tile, "evict_first"), stats)


@triton.jit
def smoothed_cross_entropy_backward_inner_split_reduce_fp32(
    x, labels, dy, totals, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    stats = online_softmax.initial(ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(x, labels, dy, totals, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def smoothed_cross_entropy_backward_inner_split_write_fp32(
    x, labels, dy, totals, out, weight, e, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, labels, dy, totals, ends, "")
    parts = exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS)
    stats = online_softmax.combine(parts, rows.live)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, weight, e, ends, end_values, stats)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, weight, e, tile, read(x, labels, dy, totals, tile, "evict_first"), stats)


@triton.jit
def smoothed_cross_entropy_backward_non_inner_one_tile_fp32(
    x, labels, dy, totals, out, weight, e, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(labels, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(totals, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, labels, dy, totals, tile, "")
    stats = fold(None, values)
    write(out, weight, e, tile, values, stats)


@triton.jit
def smoothed_cross_entropy_backward_non_inner_online_fp32(
    x, labels, dy, totals, out, weight, e, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, labels, dy, totals, tile_by_strand, "evict_last"))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, weight, e, tile, read(x, labels, dy, totals, tile, "evict_first"), stats)


@triton.jit
def smoothed_cross_entropy_backward_non_inner_split_reduce_fp32(
    x, labels, dy, totals, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, labels, dy, totals, tile_by_strand, ""))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def smoothed_cross_entropy_backward_non_inner_split_write_fp32(
    x, labels, dy, totals, out, weight, e, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    parts = exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS)
    stats = online_softmax.combine(parts, rows.live)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, weight, e, tile, read(x, labels, dy, totals, tile, ""), stats)


@triton.jit(do_not_specialize=["patience"])
def smoothed_cross_entropy_backward_inner_shared_fp32(
    x, labels, dy, totals, out, weight, e, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(labels, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(totals, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, labels, dy, totals, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, labels, dy, totals, ends, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(x, labels, dy, totals, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(x, labels, dy, totals, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(x, labels, dy, totals, tile, "evict_first")
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, weight, e, ends, end_values, stats)
    write(out, weight, e, tile, values, stats)


@exchange.in_clusters
@triton.jit
def smoothed_cross_entropy_backward_inner_cluster_fp32(
    x, labels, dy, totals, out, weight, e, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(labels, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(totals, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, labels, dy, totals, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, labels, dy, totals, ends, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, weight, e, ends, end_values, stats)
    write(out, weight, e, tile, values, stats)


@triton.jit(do_not_specialize=["patience"])
def smoothed_cross_entropy_backward_non_inner_shared_fp32(
    x, labels, dy, totals, out, weight, e, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(labels, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(totals, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, labels, dy, totals, tile, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(x, labels, dy, totals, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(x, labels, dy, totals, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(x, labels, dy, totals, tile, "evict_first")
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, weight, e, tile, values, stats)


@exchange.in_clusters
@triton.jit
def smoothed_cross_entropy_backward_non_inner_cluster_fp32(
    x, labels, dy, totals, out, weight, e, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(labels, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(dy, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(totals, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, labels, dy, totals, tile, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, weight, e, tile, values, stats)


@triton.jit(do_not_specialize=["patience"])
def smoothed_cross_entropy_backward_non_inner_shared_online_fp32(
    x, labels, dy, totals, out, weight, e, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """As shared, but a program takes up to STEPS tiles. They wait in L2 and not in registers, so more programs run."""
    count, parts = tiles.tile_count(shape, TILE), tiles.tile_count(shape, STEPS * TILE)
    block, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, count, parts):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, labels, dy, totals, tile_by_strand, "evict_last"))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.publish(slots, rows, parts, part, stats)
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        for other in range(parts):
            strands = tiles.locate(block, shape, x, ROWS, STRANDS)
            by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
            for index in range(other, count, parts):
                tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
                by_strand = fold(by_strand, read(x, labels, dy, totals, tile_by_strand, ""))
            stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
            exchange.publish(slots, rows, parts, other, stats)
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    for index in range(part, count, parts):
        tile = tiles.tile_of(rows, shape, index, TILE)
        write(out, weight, e, tile, read(x, labels, dy, totals, tile, "evict_first"), stats)
