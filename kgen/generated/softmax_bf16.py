# Rendered from kgen/templates/softmax.py.jinja by `kgen generate`. Do not edit.
"""softmax(x * scale + mask) along a row, for bfloat16 x."""

import triton
import triton.language as tl

from kgen.primitives import exchange, online_softmax, tiles


@triton.jit
def read(x, mask, scale, tile, EVICT: tl.constexpr):
    scores = tiles.load(x, tile, -float("inf"), EVICT).to(tl.float32)
    if scale is not None:
        scores = tl.where(tile.live, scores * scale, -float("inf"))  # a scale of 0 or less would spoil the padding
    if mask is not None:
        bias = tiles.load(mask, tile, 0.0)
        if mask.ptr.dtype.element_ty == tl.int1:
            scores = tl.where(bias, scores, -float("inf"))
        else:
            scores += bias.to(scores.dtype)
    return scores


@triton.jit
def fold(stats, scores):
    return online_softmax.fold(stats, scores)


@triton.jit
def write(out, tile, scores, stats):
    row_max, row_sum = stats
    y = online_softmax.exp(scores - row_max) * (1 / online_softmax.nan_if_infinite(row_sum))
    tiles.store(out, tile, y)


@triton.jit
def write_part(out, tile, scores, own, stats):
    """Rescales the exponentials that `fold` took, which saves taking them again."""
    factor = online_softmax.exp(own[0] - stats[0]) / online_softmax.nan_if_infinite(stats[1])
    tiles.store(out, tile, online_softmax.exp(scores - own[0]) * factor)


@triton.jit
def softmax_inner_one_tile_bf16(
    x, mask, scale, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(mask, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(scale, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, mask, scale, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, mask, scale, ends, "")
        stats = fold(fold(None, end_values), values)
    else:
        stats = fold(None, values)
    write(out, tile, values, stats)
    if x.PEELED:
        write(out, ends, end_values, stats)


@triton.jit
def softmax_inner_online_bf16(
    x, mask, scale, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, mask, scale, ends, "")
    stats = online_softmax.initial(ROWS, tl.float32)
    for index in range(count):
        stats = fold(stats, read(x, mask, scale, tiles.tile_of(rows, shape, index, TILE), "evict_last"))
    if x.PEELED:
        stats = fold(stats, end_values)
        write(out, ends, end_values, stats)
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, tile, read(x, mask, scale, tile, "evict_first"), stats)


@triton.jit
def softmax_inner_split_reduce_bf16(
    x, mask, scale, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    stats = online_softmax.initial(ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        stats = fold(stats, read(x, mask, scale, tiles.tile_of(rows, shape, index, TILE), ""))
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def softmax_inner_split_write_bf16(
    x, mask, scale, out, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    # All of it runs backwards, because what the first launch read last is still in L2.
    block, part = tiles.block_and_part(tl.num_programs(0) - 1 - tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, mask, scale, ends, "")
    parts = exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS)
    stats = online_softmax.combine(parts, rows.live)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, ends, end_values, stats)
    count = (tiles.tile_count(shape, TILE) - part + PARTS - 1) // PARTS
    for step in range(count):
        tile = tiles.tile_of(rows, shape, part + (count - 1 - step) * PARTS, TILE)
        write(out, tile, read(x, mask, scale, tile, "evict_first"), stats)


@triton.jit
def softmax_non_inner_one_tile_bf16(
    x, mask, scale, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(mask, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(scale, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, mask, scale, tile, "")
    stats = fold(None, values)
    write(out, tile, values, stats)


@triton.jit
def softmax_non_inner_online_bf16(
    x, mask, scale, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics, then again to write them."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, mask, scale, tile_by_strand, "evict_last"))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    # Backwards, because what was read last is still in L2.
    for step in range(count):
        tile = tiles.tile_of(rows, shape, count - 1 - step, TILE)
        write(out, tile, read(x, mask, scale, tile, "evict_first"), stats)


@triton.jit
def softmax_non_inner_split_reduce_bf16(
    x, mask, scale, partials, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, PARTS: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """The first of two launches for few, long rows. Each of PARTS programs takes every PARTSth tile of a row."""
    block, part = tiles.block_and_part(tl.program_id(0), x, PARTS)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
    for index in range(part, tiles.tile_count(shape, TILE), PARTS):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, mask, scale, tile_by_strand, ""))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.save_part(partials, rows, part, stats, PARTS)


@triton.jit
def softmax_non_inner_split_write_bf16(
    x, mask, scale, out, partials, shape,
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
        write(out, tile, read(x, mask, scale, tile, ""), stats)


@triton.jit
def softmax_non_inner_split_merge_bf16(partials, merged, count, ROWS: tl.constexpr, PARTS: tl.constexpr):
    """Leaves each of `count` rows with one part, so that a wide tile has few statistics to read. `count` is tagged."""
    rows = tiles.numbered(tl.program_id(0), count, ROWS)
    stats = online_softmax.combine(exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS), rows.live)
    exchange.save_part(merged, rows, 0, stats, 1)


@triton.jit
def softmax_non_inner_merged_write_bf16(
    x, mask, scale, out, merged, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """Each program writes one tile. They run backwards, because what the first launch read last is still in L2."""
    program, blocks = tl.num_programs(0) - 1 - tl.program_id(0), tiles.block_count(shape, ROWS)
    rows = tiles.locate(program % blocks, shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, program // blocks, TILE)
    values, stats = read(x, mask, scale, tile, ""), exchange.load_parts(merged, rows, online_softmax.COUNT, 1)
    write(out, tile, values, stats)


@triton.jit(do_not_specialize=["patience"])
def softmax_inner_shared_bf16(
    x, mask, scale, out, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(mask, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(scale, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, mask, scale, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, mask, scale, ends, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(x, mask, scale, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(x, mask, scale, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(x, mask, scale, tile, "evict_first")
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, ends, end_values, stats)
    write(out, tile, values, stats)


@exchange.in_clusters
@triton.jit
def softmax_inner_cluster_bf16(
    x, mask, scale, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(mask, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(scale, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, mask, scale, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, mask, scale, ends, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    if x.PEELED:
        stats = fold(stats, end_values)
        if part == 0:
            write(out, ends, end_values, stats)
    write_part(out, tile, values, own, stats)


@triton.jit(do_not_specialize=["patience"])
def softmax_non_inner_shared_bf16(
    x, mask, scale, out, slots, shape, patience,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, RELOAD: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program takes one tile of a row, publishes its statistics and waits for the rest: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS)
    part = tl.program_id(0) % parts
    tile = tiles.tile_of(rows, shape, part, TILE)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(mask, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(scale, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, mask, scale, tile, "")
    exchange.publish(slots, rows, parts, part, fold(None, values))
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        # The others may be unable to start until this program ends, so do their work. No wait is then open-ended.
        for other in range(parts):
            theirs = read(x, mask, scale, tiles.tile_of(rows, shape, other, TILE), "")
            exchange.publish(slots, rows, parts, other, fold(None, theirs))
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
        if not RELOAD:
            values = read(x, mask, scale, tile, "")  # loading again is cheaper than registers for two tiles
    if RELOAD:  # from cache, which frees the registers during the wait
        values = read(x, mask, scale, tile, "evict_first")
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write(out, tile, values, stats)


@exchange.in_clusters
@triton.jit
def softmax_non_inner_cluster_bf16(
    x, mask, scale, out, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tiles.tile_count(shape, TILE)
    rows, part = tiles.locate(tl.program_id(0) // parts, shape, x, ROWS), tl.program_id(0) % parts
    tile, inbox = tiles.tile_of(rows, shape, part, TILE), exchange.open_inbox(parts, ROWS, LANES)
    tiles.prefetch(x, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(mask, shape, parts, ROWS, TILE, AHEAD)
    tiles.prefetch(scale, shape, parts, ROWS, TILE, AHEAD)
    values = read(x, mask, scale, tile, "")
    own = fold(None, values)
    seen = exchange.swap(inbox, own, ROWS, LANES)
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    write_part(out, tile, values, own, stats)


@triton.jit(do_not_specialize=["patience"])
def softmax_non_inner_shared_online_bf16(
    x, mask, scale, out, slots, shape, patience,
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
        by_strand = fold(by_strand, read(x, mask, scale, tile_by_strand, "evict_last"))
    stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    exchange.publish(slots, rows, parts, part, stats)
    seen, missing = exchange.poll(slots, rows, parts, patience, LANES)
    if missing:
        for other in range(parts):
            strands = tiles.locate(block, shape, x, ROWS, STRANDS)
            by_strand = online_softmax.initial(STRANDS * ROWS, tl.float32)
            for index in range(other, count, parts):
                tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
                by_strand = fold(by_strand, read(x, mask, scale, tile_by_strand, ""))
            stats = online_softmax.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
            exchange.publish(slots, rows, parts, other, stats)
        seen, missing = exchange.poll(slots, rows, parts, exchange.FOREVER, LANES)
    stats = online_softmax.combine(exchange.unpack(seen), tl.arange(0, LANES)[None, :] < parts)
    for index in range(part, count, parts):
        tile = tiles.tile_of(rows, shape, index, TILE)
        write(out, tile, read(x, mask, scale, tile, "evict_first"), stats)
