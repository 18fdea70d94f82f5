# Rendered from kgen/templates/smoothed_cross_entropy.py.jinja by `kgen generate`. Do not edit.
"""A row's cross-entropy with label smoothing e, for bfloat16 x. cross_entropy.py.jinja adds the rows up.

    loss = (1 - e) * weight[label] * (logsumexp(x) - x[label]) + e * mean(weight * (logsumexp(x) - x))

The sum over the classes is float32, so it does not overflow where the loss itself fits.
"""

import triton
import triton.language as tl

from kgen.primitives import classes, online_softmax, smoothing, tiles
from kgen.primitives.rounding import narrowed


@triton.jit
def read(x, weight, tile, EVICT: tl.constexpr):
    return tiles.load(x, tile, -float("inf"), EVICT).to(tl.float32), smoothing.weights_of(weight, tile)


@triton.jit
def fold(stats, values):
    return smoothing.fold(stats, values[0], values[1])


@triton.jit
def write(losses, sums, logits, labels, label_smoothing, totals, rows, stats):
    """The first row also leaves the sum of the classes' weights, for the backward pass."""
    label, is_class, weight = classes.load(labels, rows)
    score = tl.load(tiles.row_pointers(logits, rows) + tiles.offset((label,), logits.reduced_strides), is_class)
    log_sum = tl.log(online_softmax.nan_if_infinite(stats[1]))
    hard = (1 - label_smoothing) * weight * ((stats[0] - score.to(tl.float32)) + log_sum)
    soft = label_smoothing / tiles.untag(labels.classes) * smoothing.uniform_loss(stats, log_sum)
    loss = tl.where(is_class, hard + soft, 0.0)
    if losses is not None:
        tl.store(tiles.row_pointers(losses, rows), narrowed(loss, losses.ptr.dtype.element_ty), rows.live)
    tl.store(totals + 2 + rows.number, stats[3], rows.number == 0)
    if len(loss.shape) > 0:
        loss, weight = tl.sum(loss), tl.sum(weight)
    tl.store(sums + 2 * tl.program_id(0).to(tl.int64), loss)
    tl.store(sums + 2 * tl.program_id(0).to(tl.int64) + 1, weight)


@triton.jit
def smoothed_cross_entropy_inner_one_tile_bf16(
    x, weight, losses, sums, logits, labels, label_smoothing, totals, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(weight, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, weight, tile, "")
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, weight, ends, "")
        stats = fold(fold(None, end_values), values)
    else:
        stats = fold(None, values)
    write(losses, sums, logits, labels, label_smoothing, totals, rows, stats)


@triton.jit
def smoothed_cross_entropy_inner_online_bf16(
    x, weight, losses, sums, logits, labels, label_smoothing, totals, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its rows to find their statistics."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    if x.PEELED:
        ends = tiles.ends_of(rows, shape)
        end_values = read(x, weight, ends, "")
    stats = smoothing.initial(ROWS, tl.float32)
    for index in range(count):
        stats = fold(stats, read(x, weight, tiles.tile_of(rows, shape, index, TILE), ""))
    if x.PEELED:
        stats = fold(stats, end_values)
    write(losses, sums, logits, labels, label_smoothing, totals, rows, stats)


@triton.jit
def smoothed_cross_entropy_non_inner_one_tile_bf16(
    x, weight, losses, sums, logits, labels, label_smoothing, totals, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr = 0,
):
    """A tile holds whole rows, so each input is read once."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    tile = tiles.tile_of(rows, shape, 0, TILE)
    tiles.prefetch(x, shape, 1, ROWS, TILE, AHEAD)
    tiles.prefetch(weight, shape, 1, ROWS, TILE, AHEAD)
    values = read(x, weight, tile, "")
    stats = fold(None, values)
    write(losses, sums, logits, labels, label_smoothing, totals, rows, stats)


@triton.jit
def smoothed_cross_entropy_non_inner_online_bf16(
    x, weight, losses, sums, logits, labels, label_smoothing, totals, shape,
    ROWS: tl.constexpr, TILE: tl.constexpr, STRANDS: tl.constexpr = 1,
):
    """A program loops over its rows to find their statistics."""
    block, count = tl.program_id(0), tiles.tile_count(shape, TILE)
    rows = tiles.locate(block, shape, x, ROWS)
    strands = tiles.locate(block, shape, x, ROWS, STRANDS)
    by_strand = smoothing.initial(STRANDS * ROWS, tl.float32)
    for index in range(count):
        tile_by_strand = tiles.tile_of(strands, shape, index, TILE, STRANDS)
        by_strand = fold(by_strand, read(x, weight, tile_by_strand, ""))
    stats = smoothing.combine(tiles.as_parts(by_strand, ROWS), rows.live) if STRANDS > 1 else by_strand
    write(losses, sums, logits, labels, label_smoothing, totals, rows, stats)
