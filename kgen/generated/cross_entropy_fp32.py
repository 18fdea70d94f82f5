# Rendered from kgen/templates/cross_entropy.py.jinja by `kgen generate`. Do not edit.
"""weight[label] * (logsumexp(x) - x[label]) of a row, for float32 x, and the sum of those.

The log-probabilities are never stored. Each program leaves the sums of its losses and weights for a last launch to add,
so the result does not depend on the order in which programs run.
"""

import triton
import triton.language as tl

from kgen.primitives import classes, exchange, online_softmax, tiles
from kgen.primitives.rounding import narrowed


@triton.jit
def read(x, tile, EVICT: tl.constexpr):
    return tiles.load(x, tile, -float("inf"), EVICT).to(tl.float32)


@triton.jit
def fold(stats, scores):
    return online_softmax.fold(stats, scores)


@triton.jit
def write(losses, sums, logits, labels, rows, stats):
    """`logits` is x again, from which to read x[label]. That is still in cache."""
    row_max, row_sum = stats
    label, is_class, weight = classes.load(labels, rows)
    score = tl.load(tiles.row_pointers(logits, rows) + tiles.offset((label,), logits.reduced_strides), is_class)
    unweighted = (row_max - score.to(tl.float32)) + tl.log(online_softmax.nan_if_infinite(row_sum))
    loss = tl.where(is_class, weight * unweighted, 0.0)
    if losses is not None:
        tl.store(tiles.row_pointers(losses, rows), narrowed(loss, losses.ptr.dtype.element_ty), rows.live)
    if len(loss.shape) > 0:
        loss, weight = tl.sum(loss), tl.sum(weight)
    tl.store(sums + 2 * tl.program_id(0).to(tl.int64), loss)
    tl.store(sums + 2 * tl.program_id(0).to(tl.int64) + 1, weight)


@triton.jit(debug=True, do_not_specialize=["count", "is_mean"])  # without `debug`, the assertion would be left out
def cross_entropy_total_fp32(sums, count, is_mean, out, totals, DEPTH: tl.constexpr):
    """One program adds the [count, 2] sums. `totals` gets the sum of the losses, and its divisor."""
    both = tl.zeros([DEPTH, 2], tl.float32)
    for start in range(0, count, DEPTH):
        block = start + tl.arange(0, DEPTH)[:, None].to(tl.int64)
        both += tl.load(sums + 2 * block + tl.arange(0, 2)[None, :], block < count, 0.0)
    loss, weights = tl.split(tl.sum(both, 0))
    assert weights != classes.INVALID, "kgen.cross_entropy: a target is neither a class nor ignore_index"
    divisor = tl.where(is_mean != 0, weights, 1.0)
    tl.store(totals, loss)
    tl.store(totals + 1, divisor)
    if out is not None:
        tl.store(out, narrowed(loss / divisor, out.dtype.element_ty))


@triton.jit
def cross_entropy_inner_one_tile_fp32(
    x, losses, sums, logits, labels, shape,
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
    write(losses, sums, logits, labels, rows, stats)


@triton.jit
def cross_entropy_inner_online_fp32(
    x, losses, sums, logits, labels, shape,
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
    write(losses, sums, logits, labels, rows, stats)


@triton.jit
def cross_entropy_inner_split_reduce_fp32(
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
def cross_entropy_inner_split_write_fp32(
    x, losses, sums, logits, labels, partials, shape,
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
    write(losses, sums, logits, labels, rows, stats)


@triton.jit
def cross_entropy_non_inner_one_tile_fp32(
    x, losses, sums, logits, labels, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, tile, "")
    stats = fold(None, values)
    write(losses, sums, logits, labels, rows, stats)


@triton.jit
def cross_entropy_non_inner_online_fp32(
    x, losses, sums, logits, labels, shape,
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
    write(losses, sums, logits, labels, rows, stats)


@triton.jit
def cross_entropy_non_inner_split_reduce_fp32(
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
def cross_entropy_non_inner_split_write_fp32(
    x, losses, sums, logits, labels, partials, shape,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
):
    """The second launch merges the parts' statistics, and writes."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    parts = exchange.load_parts(partials, rows, online_softmax.COUNT, PARTS)
    stats = online_softmax.combine(parts, rows.live)
    write(losses, sums, logits, labels, rows, stats)
