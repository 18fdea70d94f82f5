"""Addresses tiles of tensors of any rank and strides.

A *row* is the set of elements that reduce to one value, whichever way they lie in memory, and a *tile* is
[ROWS, TILE] of them. The dimensions that are not reduced are the `run`, which a tile spans, and the `batch`.

Sizes and strides arrive *tagged*. Triton compiles again when an integer becomes 1 or a multiple of 16, and has no way
to turn that off inside a tuple. So the host doubles each number, and adds 1 unless it vouches for a multiple of 8.
Triton then learns the alignment that makes accesses 16 bytes wide, and nothing that would differ within a bucket.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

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
    ptr: Any
    row_strides: tuple[Any, ...]
    """For `Shape.batch`, then for `Shape.run`."""
    reduced_strides: tuple[Any, ...]
    PEELED: Any
    """Rows start off the 16-byte grid. Tiles cover each row's aligned middle, and `ends_of` the rest."""


class Rows(NamedTuple):
    """One program's rows. Each field is a scalar or [ROWS, 1]."""

    position: Any
    number: Any
    live: Any
    head: Any
    """Elements before the first tile."""
    body: Any
    """Elements that the tiles cover."""


class Tile(NamedTuple):
    rows: Any
    position: Any
    in_row: Any
    live: Any


@triton.jit
def per_row(VALUE: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr):
    """A value for each row is [ROWS, 1], or a scalar if ROWS is 1.

    A scalar has no layout among the threads. A [1, 1] has, and Triton may shuffle a whole tile to match it.
    """
    return tl.full([ROWS, 1] if ROWS > 1 else [], VALUE, DTYPE)


@triton.jit
def row_max(tile):
    return tl.max(tile, 1, keep_dims=True) if tile.shape[0] > 1 else tl.max(tl.max(tile, 1), 0)


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1, keep_dims=True) if tile.shape[0] > 1 else tl.sum(tl.sum(tile, 1), 0)


@triton.jit
def unravel(index, sizes):
    position = ()
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        position = (index % untag(sizes[dim]),) + position
        index = index // untag(sizes[dim])
    return (index,) + position


@triton.jit
def offset(position, strides):
    total = position[0].to(tl.int64) * untag(strides[0])
    for dim in tl.static_range(1, len(strides)):
        total = total + position[dim].to(tl.int64) * untag(strides[dim])
    return total


@triton.jit
def locate(block, shape, operand, ROWS: tl.constexpr):
    """The `block`th group of ROWS rows. Peeled operands all have the same heads, so any one will do."""
    count, n = untag(shape.rows), untag(shape.n)
    blocks = (count + ROWS - 1) // ROWS
    batch = block // blocks
    row = (block - batch * blocks) * ROWS
    if ROWS > 1:
        row += tl.arange(0, ROWS)[:, None]
    live = row < count if ROWS > 1 else tl.full([], True, tl.int1)
    position = unravel(batch, shape.batch) + unravel(row, shape.run)
    if operand.PEELED:
        head = (-offset(position, operand.row_strides) & (PEEL - 1)).to(tl.int32)
        body = (n - head) // PEEL * PEEL
    else:
        head, body = n * 0, n
    return Rows(position, batch.to(tl.int64) * count + row, live, head, body)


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
    columns = index * TILE + tl.arange(0, TILE)[None, :]
    return Tile(rows, unravel(columns, shape.reduced), columns < rows.body, rows.live & (columns < rows.body))


@triton.jit
def ends_of(rows, shape):
    """What peeling leaves: fewer than PEEL elements before the tiles, and as many after."""
    lanes = tl.arange(0, 2 * PEEL)[None, :] - PEEL
    columns = tl.where(lanes < 0, lanes, rows.body + lanes)
    in_row = (columns >= -rows.head) & (columns < untag(shape.n) - rows.head)
    return Tile(rows, (columns,), in_row, rows.live & in_row)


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
