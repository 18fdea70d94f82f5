# Rendered from kgen/templates/rms_norm_backward.py.jinja by `kgen generate`. Do not edit.
"""RMSNorm's gradients for a float32 result.

With r the inverse root mean square of a row x, and g = dy * weight:

    dx = r * (g - x * r * r * mean(x * g))        dweight = the sum over all rows of dy * x * r

r is computed again, since x is read anyway. Each of `parts` programs takes every `parts`th block of rows and keeps its
partial dweight in registers. A last launch adds the partials in a fixed order, so results repeat bit for bit.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kgen.primitives import rms, tiles
from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import untag


@triton.jit
def _load(operand, tile):
    return tiles.load(operand, tile, 0.0).to(tl.float32)


@triton.jit
def rms_norm_backward_sums_fp32(x, dy, weight, sums, shape, ROWS: tl.constexpr, TILE: tl.constexpr):
    """For rows longer than a tile: the sums of x * x and of x * g, into [rows, 2]."""
    rows = tiles.locate(tl.program_id(0), shape, x, ROWS)
    squares, products = tl.zeros([ROWS, TILE], tl.float32), tl.zeros([ROWS, TILE], tl.float32)
    for index in range(tiles.tile_count(shape, TILE)):
        tile = tiles.tile_of(rows, shape, index, TILE)
        x_tile = _load(x, tile)
        squares += x_tile * x_tile
        products += x_tile * (_load(dy, tile) * rms.load_weight(weight, tile))
    tl.store(sums + 2 * rows.number, tiles.sum_per_row(squares), rows.live)
    tl.store(sums + 2 * rows.number + 1, tiles.sum_per_row(products), rows.live)


@triton.jit(do_not_specialize=["parts", "waves"])
def rms_norm_backward_one_tile_fp32(
    x, dy, dtotal, weight, dx, partials, parts, waves, eps, shape,
    ROUND_FIRST: tl.constexpr, PDL: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
):
    """A tile holds whole rows, so each input is read once."""
    part, index = tl.program_id(0), 0
    if PDL:
        gdc_launch_dependents()
    columns = tiles.tile_of(tiles.locate(part, shape, x, ROWS), shape, index, TILE)
    w, dweight = rms.load_weight(weight, columns), tl.zeros([ROWS, TILE], tl.float32)
    for block in tl.range(part, tiles.block_count(shape, ROWS), parts, num_stages=STAGES):
        rows = tiles.locate(tl.cast(block, tl.int32), shape, x, ROWS)
        tile = tiles.tile_of(rows, shape, index, TILE)
        x_tile, dy_tile = _load(x, tile), _load(dy, tile)
        through_residual = 0.0 if dtotal is None else _load(dtotal, tile)
        # Beside a longer row the weight would spill, so each use loads it. Unlike policies keep the loads apart.
        if TILE > 8192:
            w = rms.load_weight(weight, tile, "evict_last")
        squares, products = tiles.sum_per_row(x_tile * x_tile), tiles.sum_per_row(x_tile * (dy_tile * w))
        if TILE > 8192:
            w = rms.load_weight(weight, tile)
        r = rms.inverse(squares, rows, eps)
        gradient = r * (dy_tile * w - x_tile * (r * tl.where(rows.live, r * products / rows.tiled_length, 0.0)))
        gradient += through_residual
        tl.store(tiles.pointers(dx, tile), narrowed(gradient, dx.ptr.dtype.element_ty), tile.live)
        dweight += dy_tile * rms.normalised(x_tile, r, tl.float32, ROUND_FIRST)
    if partials is not None:
        place = part.to(tl.int64) * untag(shape.n) + index * TILE + tl.arange(0, TILE)[None, :]
        tl.store(partials + place, tl.sum(dweight, 0, keep_dims=True), columns.in_row)


@triton.jit(do_not_specialize=["parts", "waves"])
def rms_norm_backward_looped_fp32(
    x, dy, dtotal, weight, sums, dx, partials, parts, waves, eps, shape,
    ROUND_FIRST: tl.constexpr, PDL: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
):
    """A program takes one tile's width of its rows."""
    part, index = tl.program_id(0) // tiles.tile_count(shape, TILE), tl.program_id(0) % tiles.tile_count(shape, TILE)
    if PDL:
        gdc_launch_dependents()
    columns = tiles.tile_of(tiles.locate(part, shape, x, ROWS), shape, index, TILE)
    w, dweight = rms.load_weight(weight, columns), tl.zeros([ROWS, TILE], tl.float32)
    for block in tl.range(part, tiles.block_count(shape, ROWS), parts, num_stages=STAGES):
        rows = tiles.locate(tl.cast(block, tl.int32), shape, x, ROWS)
        tile = tiles.tile_of(rows, shape, index, TILE)
        x_tile, dy_tile = _load(x, tile), _load(dy, tile)
        through_residual = 0.0 if dtotal is None else _load(dtotal, tile)
        squares, products = tl.load(sums + 2 * rows.number, rows.live), tl.load(sums + 2 * rows.number + 1, rows.live)
        r = rms.inverse(squares, rows, eps)
        gradient = r * (dy_tile * w - x_tile * (r * tl.where(rows.live, r * products / rows.tiled_length, 0.0)))
        gradient += through_residual
        tl.store(tiles.pointers(dx, tile), narrowed(gradient, dx.ptr.dtype.element_ty), tile.live)
        dweight += dy_tile * rms.normalised(x_tile, r, tl.float32, ROUND_FIRST)
    if partials is not None:
        place = part.to(tl.int64) * untag(shape.n) + index * TILE + tl.arange(0, TILE)[None, :]
        tl.store(partials + place, tl.sum(dweight, 0, keep_dims=True), columns.in_row)


@triton.jit(do_not_specialize=["parts"])
def rms_norm_backward_merge_fp32(
    partials, parts, dweight, n, PDL: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr
):
    """Adds the partials. With PDL (programmatic dependent launch), it starts while they are still being summed."""
    column, acc = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.zeros([DEPTH, WIDTH], tl.float32)
    if PDL:
        gdc_wait()
    for start in range(0, parts, DEPTH):
        part = start + tl.arange(0, DEPTH)[:, None]
        acc += tl.load(partials + part.to(tl.int64) * untag(n) + column, (part < parts) & (column < untag(n)), 0.0)
    tl.store(dweight + column, narrowed(tl.sum(acc, 0), dweight.dtype.element_ty), column < untag(n))
