"""Addresses tiles of tensors of any rank and strides.

A *row* is the set of elements that reduce to one value, whichever way they lie in memory. A *tile* is what a program
holds at a time: TILE elements from each of ROWS rows. A tensor's dimensions fall into three groups: `reduced`, along a
row; `run`, from which a tile takes its ROWS rows; and `batch`, the rest.

A long row that does not start on a 16-byte boundary is *peeled*. Tiles cover its aligned middle, with wide accesses,
and one small extra tile covers the elements left at both ends.

Sizes and strides arrive *tagged*. Triton compiles again when an integer becomes 1 or a multiple of 16, and has no way
to turn that off inside a tuple. So `tag` doubles each number, and adds 1 unless it is promised to be a multiple of 8.
Triton then learns the alignment that makes accesses 16 bytes wide, and nothing that would differ within a bucket.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.rounding import INTERPRETING

VECTOR = 8
PEEL = tl.constexpr(16)


def tag(number: int, aligned: bool = False) -> int:
    """`aligned` promises that the number is a multiple of VECTOR."""
    return 2 * number + (not aligned)


def _untag(tagged):
    return tagged >> 1


class _Untag(triton.JITFunction):
    """The compiler inlines it as it does any helper. Host code and the interpreter call the plain function."""

    __call__ = staticmethod(_untag)


untag = _Untag(_untag)
"""The number that was tagged, in a kernel or on the host."""


UNIT_STRIDE = tl.constexpr(tag(1, aligned=True))
"""A constant, so that Triton sees which accesses are contiguous."""


class Shape(NamedTuple):
    """The tagged sizes of each group of dimensions."""

    batch: tuple[Any, ...]
    run: tuple[Any, ...]
    rows: Any
    """The product of `run`."""
    reduced: tuple[Any, ...]
    n: Any
    """The length of a row: the product of `reduced`."""

    def row_count(self) -> int:
        return math.prod(untag(size) for size in (*self.batch, self.rows))

    def block_count(self, rows: int) -> int:
        return math.prod(untag(size) for size in self.batch) * -(-untag(self.rows) // rows)

    def row_length(self) -> int:
        return untag(self.n)


class Operand(NamedTuple):
    """A tensor and its tagged strides."""

    ptr: Any
    row_strides: tuple[Any, ...]
    """For `Shape.batch`, then for `Shape.run`."""
    reduced_strides: tuple[Any, ...]
    PEELED: Any
    """A constexpr: whether its rows are peeled."""


class Rows(NamedTuple):
    """One program's rows. Each field is a scalar or [ROWS, 1]."""

    position: Any
    """A tuple of indices, for `Shape.batch` and then for `Shape.run`."""
    number: Any
    """Counts through all the rows of the tensor."""
    live: Any
    """False for rows past the last, which only fill up the tile."""
    tiled_start: Any
    tiled_length: Any
    """The part of the row that `tile_of` covers. Unless the row is peeled, that is all of it."""


class Tile(NamedTuple):
    """Where a tile lies. It holds no values."""

    rows: Any
    position: Any
    """A tuple of indices for `Shape.reduced`, counted from `rows.tiled_start`."""
    in_row: Any
    """False for columns past the row's end."""
    live: Any
    """The mask for loads and stores: `rows.live & in_row`."""
    width: Any
    """How many of its columns are in the row."""


@triton.jit
def full_per_row(VALUE: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr):
    """A value for each row is [ROWS, 1], or a scalar if ROWS is 1.

    A scalar has no layout among the threads. A [1, 1] has, and Triton may shuffle a whole tile to match it.
    """
    return tl.full([ROWS, 1] if ROWS > 1 else [], VALUE, DTYPE)


@triton.jit
def max_per_row(tile):
    return tl.max(tile, 1, keep_dims=True) if tile.shape[0] > 1 else tl.max(tl.max(tile, 1), 0)


@triton.jit
def sum_per_row(tile):
    return tl.sum(tile, 1, keep_dims=True) if tile.shape[0] > 1 else tl.sum(tl.sum(tile, 1), 0)


@triton.jit
def unravel(index, sizes):
    """A flat index as a tuple of indices into dimensions of these tagged sizes."""
    position = ()
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        position = (index % untag(sizes[dim]),) + position
        index = index // untag(sizes[dim])
    return (index,) + position


@triton.jit
def offset(position, strides):
    elements = position[0].to(tl.int64) * untag(strides[0])
    for dim in tl.static_range(1, len(strides)):
        elements = elements + position[dim].to(tl.int64) * untag(strides[dim])
    return elements


@triton.jit
def locate(block, shape, operand, ROWS: tl.constexpr):
    """The `block`th group of ROWS rows. Peeled operands are all equally misaligned, so any one will do."""
    count, n = untag(shape.rows), untag(shape.n)
    blocks = (count + ROWS - 1) // ROWS
    batch = block // blocks
    row = (block - batch * blocks) * ROWS
    if ROWS > 1:
        row += tl.arange(0, ROWS)[:, None]
    live = row < count if ROWS > 1 else tl.full([], True, tl.int1)
    position = unravel(batch, shape.batch) + unravel(row, shape.run)
    if operand.PEELED:
        start = (-offset(position, operand.row_strides) & (PEEL - 1)).to(tl.int32)
        length = (n - start) // PEEL * PEEL
    else:
        start, length = n * 0, n
    return Rows(position, batch.to(tl.int64) * count + row, live, start, length)


@triton.jit
def block_count(shape, ROWS: tl.constexpr):
    count = tl.cdiv(untag(shape.rows), ROWS)
    for dim in tl.static_range(len(shape.batch)):
        count *= untag(shape.batch[dim])
    return count


@triton.jit
def tile_count(shape, TILE: tl.constexpr):
    return (untag(shape.n) + TILE - 1) // TILE


@triton.jit
def tile_of(rows, shape, index, TILE: tl.constexpr):
    """The `index`th tile along these rows."""
    columns = index * TILE + tl.arange(0, TILE)[None, :]
    position, in_row = unravel(columns, shape.reduced), columns < rows.tiled_length
    width = tl.minimum(tl.maximum(rows.tiled_length - index * TILE, 0), TILE)
    return Tile(rows, position, in_row, rows.live & in_row, width)


@triton.jit
def ends_of(rows, shape):
    """The extra tile of peeled rows: fewer than PEEL elements before the other tiles, and as many after."""
    lanes = tl.arange(0, 2 * PEEL)[None, :] - PEEL
    columns = tl.where(lanes < 0, lanes, rows.tiled_length + lanes)
    in_row = (columns >= -rows.tiled_start) & (columns < untag(shape.n) - rows.tiled_start)
    return Tile(rows, (columns,), in_row, rows.live & in_row, untag(shape.n) - rows.tiled_length)


@triton.jit
def pointers(operand, tile):
    start = offset(tile.rows.position, operand.row_strides)
    if operand.PEELED:
        start = (start + PEEL - 1) // PEEL * PEEL
    return operand.ptr + start + offset(tile.position, operand.reduced_strides)


@triton.jit
def row_pointers(operand, rows):
    """For an operand with one value per row."""
    return operand.ptr + offset(rows.position, operand.row_strides)


@triton.jit
def column_pointers(operand, tile):
    """For an operand that is the same in every row, such as a weight. They are [1, TILE]."""
    return operand.ptr + offset(tile.position, operand.reduced_strides)


@triton.jit
def columns_of(tile):
    """Each element's index in a row of one dimension."""
    return (tile.position[0] + tile.rows.tiled_start).to(tl.int64)


@triton.jit
def gather(operand, rows, shape, index):
    """One element of each row. On a GPU the assertion needs the kernel to be compiled with `debug`."""
    is_valid = (index >= 0) & (index < untag(shape.n))
    if INTERPRETING:
        assert (is_valid | ~rows.live).handle.data.all(), "gather: an index is out of range"
    else:
        tl.device_assert(is_valid | ~rows.live, "gather: an index is out of range")
    return tl.load(row_pointers(operand, rows) + index * untag(operand.reduced_strides[0]), rows.live & is_valid, 0)
