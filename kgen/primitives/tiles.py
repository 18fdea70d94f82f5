"""Addresses tiles of tensors of any rank and strides.

A *row* is the set of elements that reduce to one value, whichever way they lie in memory. A *tile* is what a program
holds at a time: TILE elements from each of ROWS rows. A tensor's dimensions fall into three groups: `reduced`, along a
row; `run`, from which a tile takes its ROWS rows; and `batch`, the rest.

A long row that does not start on a 16-byte boundary is *peeled*. Tiles cover its aligned middle, with wide accesses,
and one small extra tile covers the elements left at both ends. The first operand decides where the middle starts.

In a loop over rows that run across memory, each row is dealt into *strands*, which stand in a tile as rows of their
own. A strand's elements all go to one thread, so the threads meet only once, after the loop.

Sizes and strides arrive *tagged*. Triton compiles again when an integer becomes 1 or a multiple of 16, and has no way
to turn that off inside a tuple. So `tag` doubles each number, and adds 1 unless it is promised to be a multiple of 8.
Triton then learns the alignment that makes accesses 16 bytes wide, and nothing that would differ within a bucket.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from kgen.primitives.assertions import require
from kgen.primitives.rounding import INTERPRETING

VECTOR = 8
PEEL = tl.constexpr(16)
PER_LANE = tl.constexpr(VECTOR)
NO_POLICY = tl.constexpr("")
# What one prefetch brings in. Two for the same bytes each read memory, unless one instruction makes both.
PREFETCH_BYTES = tl.constexpr(64)
PREFETCH = tl.constexpr("{ .reg .pred live; setp.ne.b32 live, $2, 0; @live prefetch.global.L2 [$1]; }")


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
    """A constexpr: its rows are peeled, and their middles are aligned."""
    NARROW: Any = tl.constexpr(False)
    """A constexpr: its rows run along memory, but have to be read one element at a time."""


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
def _widened(number):
    """The product of two unsigned 32-bit numbers takes one instruction, and that of two 64-bit ones takes four."""
    return number.to(tl.uint32).to(tl.int64) if number.dtype == tl.int32 else number.to(tl.int64)


@triton.jit
def _steps(index, stride):
    """Only along a unit stride may an index be negative."""
    if isinstance(stride, tl.tensor):
        elements = _widened(index) * _widened(untag(stride))
    else:
        elements = index.to(tl.int64) * untag(stride)
    return elements


@triton.jit
def offset(position, strides):
    elements = _steps(position[0], strides[0])
    for dim in tl.static_range(1, len(strides)):
        elements = elements + _steps(position[dim], strides[dim])
    return elements


@triton.jit
def locate(block, shape, operand, ROWS: tl.constexpr, STRANDS: tl.constexpr = 1):
    """The `block`th group of ROWS rows, STRANDS times over. `operand` is the first."""
    count, n = untag(shape.rows), untag(shape.n)
    blocks = (count + ROWS - 1) // ROWS
    batch = block // blocks
    row = (block - batch * blocks) * ROWS
    if ROWS > 1:
        row += tl.arange(0, ROWS)[:, None] if STRANDS == 1 else tl.arange(0, STRANDS * ROWS)[:, None] % ROWS
    live = row < count if ROWS > 1 else tl.full([], True, tl.int1)
    position = unravel(batch, shape.batch) + unravel(row, shape.run)
    if operand.PEELED:
        start = (-offset(position, operand.row_strides) & (PEEL - 1)).to(tl.int32)
        length = (n - start) // PEEL * PEEL
    else:
        start, length = n * 0, n
    return Rows(position, batch.to(tl.int64) * count + row, live, start, length)


@triton.jit
def numbered(block, count, ROWS: tl.constexpr):
    """As `locate`, for a kernel that touches no operand. `count` is the tagged number of all rows."""
    number = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return Rows(number, number, number < untag(count), 0, 0)


@triton.jit
def block_and_part(program, operand, PARTS: tl.constexpr):
    """Of a program that takes one part of a block of rows. Those that start together take neighbouring memory."""
    if isinstance(operand.reduced_strides[-1], tl.tensor):
        blocks = tl.num_programs(0) // PARTS
        block, part = program % blocks, program // blocks
    else:
        block, part = program // PARTS, program % PARTS
    return block, part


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
def tile_of(rows, shape, index, TILE: tl.constexpr, STRANDS: tl.constexpr = 1):
    """The `index`th tile along these rows, as [STRANDS * ROWS, TILE // STRANDS]."""
    first = index * TILE
    if STRANDS > 1:
        first += tl.arange(0, rows.live.numel)[:, None] // (rows.live.numel // STRANDS)
    columns = first + tl.arange(0, TILE // STRANDS)[None, :] * STRANDS
    position, in_row = unravel(columns, shape.reduced), columns < rows.tiled_length
    width = tl.minimum(tl.cdiv(tl.maximum(rows.tiled_length - first, 0), STRANDS), TILE // STRANDS)
    return Tile(rows, position, in_row, rows.live & in_row, width)


@triton.jit
def as_parts(stats, ROWS: tl.constexpr):
    """The statistics of strands, each as [ROWS, STRANDS]."""
    parts = ()
    for index in tl.static_range(len(stats)):
        parts = parts + (stats[index].reshape([stats[index].numel // ROWS, ROWS]).trans(),)
    return parts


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
    start = (start + PEEL - 1) // PEEL * PEEL if operand.PEELED else start + tile.rows.tiled_start
    return operand.ptr + start + offset(tile.position, operand.reduced_strides)


@triton.jit
def _by_lanes(tile, LANES: tl.constexpr):
    return tile.reshape([tile.shape[0], tile.shape[1] // LANES, LANES]).permute(1, 0, 2).reshape([tile.numel])


@triton.jit
def load(operand, tile, other, EVICT: tl.constexpr = NO_POLICY):
    """`other` fills the places that are not live."""
    addresses = pointers(operand, tile)
    ROWS: tl.constexpr = addresses.shape[0]
    if operand.NARROW and ROWS > 1:
        # Triton would give each lane one element of a row, and then shuffle for each. In this order it gets several.
        # But a row's lanes must be neighbours, or Triton 3.6 reduces them wrongly: so no thread may be left over.
        THREADS: tl.constexpr = 1 if INTERPRETING else num_threads()
        LANES: tl.constexpr = min(addresses.shape[1], max(1, addresses.shape[1] // PER_LANE, THREADS // ROWS))
        values = tl.load(_by_lanes(addresses, LANES), _by_lanes(tile.live, LANES), other, eviction_policy=EVICT)
        values = values.reshape([addresses.shape[1] // LANES, ROWS, LANES]).permute(1, 0, 2).reshape(addresses.shape)
    else:
        values = tl.load(addresses, tile.live, other, eviction_policy=EVICT)
    return values


@triton.jit
def store(operand, tile, values):
    """L2 may drop these lines first. But not if other stores must complete them, as narrow or crosswise ones do."""
    EVICT: tl.constexpr = "" if operand.NARROW or isinstance(operand.reduced_strides[-1], tl.tensor) else "evict_first"
    tl.store(pointers(operand, tile), values, tile.live, eviction_policy=EVICT)


@triton.constexpr_function
def _is_operand(tuple_type):
    return "reduced_strides" in (tuple_type.fields or ())


@triton.jit
def prefetch(operand, shape, parts, ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr):
    """Brings into L2 the tile that lies AHEAD KiB further on, where each program takes one of a row's `parts` tiles.

    A program reads nothing while it reduces, waits and writes. A prefetch takes no register and is not waited for, so
    it keeps memory busy however few programs fit on an SM. An argument that is no Operand is passed over.
    """
    if AHEAD > 0 and not INTERPRETING and isinstance(operand, tl.tuple):  # noqa: SIM102
        if _is_operand(operand.type):
            _prefetch(operand, shape, parts, ROWS, TILE, AHEAD)


@triton.jit
def _prefetch(operand, shape, parts, ROWS: tl.constexpr, TILE: tl.constexpr, AHEAD: tl.constexpr):
    BYTES: tl.constexpr = max(1, operand.ptr.dtype.element_ty.primitive_bitwidth // 8)
    # One request for every STEP elements of memory. With fewer requests than threads, several warps would make each.
    STEP: tl.constexpr = max(1, min(PREFETCH_BYTES // BYTES, ROWS * TILE // num_threads()))
    ALONG: tl.constexpr = min(STEP, TILE) if isinstance(operand.reduced_strides[-1], int) else 1
    DOWN: tl.constexpr = STEP // ALONG
    later = tl.program_id(0) + tl.cdiv(AHEAD * 1024 // BYTES, ROWS * TILE)
    is_broadcast = untag(operand.row_strides[-1]) == 0  # and so in cache already
    if (ALONG > 1 or isinstance(operand.row_strides[-1], int)) and later < tl.num_programs(0) and not is_broadcast:
        block, blocks = later // parts, tl.cdiv(untag(shape.rows), ROWS)
        row = block % blocks * ROWS + tl.arange(0, max(1, ROWS // DOWN))[:, None] * DOWN
        column = later % parts * TILE + tl.arange(0, TILE // ALONG)[None, :] * ALONG
        start = offset(unravel(block // blocks, shape.batch) + unravel(row, shape.run), operand.row_strides)
        addresses = operand.ptr + start + offset(unravel(column, shape.reduced), operand.reduced_strides)
        live = (row < untag(shape.rows)) & (row % DOWN == 0) & (column < untag(shape.n))
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [addresses, live.to(tl.int32)], tl.int32, is_pure=False, pack=1)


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
    """One element of each row."""
    is_valid = (index >= 0) & (index < untag(shape.n))
    require(is_valid | ~rows.live, "gather: an index is out of range")
    return tl.load(row_pointers(operand, rows) + index * untag(operand.reduced_strides[0]), rows.live & is_valid, 0)
