"""Float32 matrix products on heads that lie in memory as bfloat16 pieces, and are read a slice of columns at a time.

The pieces of a tensor are [heads, rows, 3, columns], with the columns padded by zeros to whole slices. A result is a
tuple of slices.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention import heads, matmul
from kgen.primitives.tiles import untag

# The columns that a step reads: of a result's slice, and of a product that sums over them.
SLICE, DEPTH = tl.constexpr(64), tl.constexpr(32)


class PieceRows(NamedTuple):
    """Some queries or keys. Each field is [rows, 1]."""

    number: Any
    live: Any


@triton.constexpr_function
def pitch(size):
    return -(-size // SLICE.value) * SLICE.value


@triton.jit
def of_queries(rows, sizes):
    return PieceRows(heads.row_number(rows, sizes), rows.live)


@triton.jit
def of_keys(group, key, first, end, sizes):
    """Outside [first, end) they may hold NaN, which a weight of 0 would not cancel."""
    return PieceRows(group.number.to(tl.int64) * untag(sizes.keys) + key, (key >= first) & (key < end))


@triton.jit
def pointers(pieces, number, column, SIZE: tl.constexpr):
    first = pieces + number * (3 * pitch(SIZE)) + column
    return first, first + pitch(SIZE), first + 2 * pitch(SIZE)


@triton.jit
def _load(pieces, rows, start, COLUMNS: tl.constexpr, SIZE: tl.constexpr):
    places = pointers(pieces, rows.number, start + tl.arange(0, COLUMNS)[None, :], SIZE)
    return [tl.load(place, rows.live, 0.0) for place in places]


@triton.jit
def product(left, left_rows, right, right_rows, SIZE: tl.constexpr):
    """left @ right.T"""
    large = tl.zeros([left_rows.live.shape[0], right_rows.live.shape[0]], tl.float32)
    small = tl.zeros_like(large)
    for start in range(0, SIZE, DEPTH):
        a, b = _load(left, left_rows, start, DEPTH, SIZE), _load(right, right_rows, start, DEPTH, SIZE)
        b = [piece.T for piece in b]
        small, large = matmul.small_terms(a, b, small), matmul.dot(a[0], b[0], large, False)
    return large + matmul.without_nan(small)


@triton.jit
def zeros(ROWS: tl.constexpr, SIZE: tl.constexpr):
    result = ()
    for _ in tl.static_range(pitch(SIZE) // SLICE):
        result += (tl.zeros([ROWS, SLICE], tl.float32),)
    return result


@triton.jit
def scaled(result, factor):
    products = ()
    for i in tl.static_range(len(result)):
        products += (result[i] * factor,)
    return products


@triton.jit
def add_product(result, tile, right, rows, SIZE: tl.constexpr):
    """result + tile @ right. The slices take turns at the front: unrolled, the loop's loads would not be pipelined."""
    a = matmul.pieces_of(tile)
    for start in range(0, SIZE, SLICE):
        result = result[1:] + (result[0] + matmul.from_pieces(a, _load(right, rows, start, SLICE, SIZE)),)
    return result


@triton.jit
def store(operand, group, head, row, live, result, SIZE: tl.constexpr):
    for i in tl.static_range(len(result)):
        column = i * SLICE + tl.arange(0, SLICE)[None, :]
        tl.store(heads.pointers(operand, group, head, row, column), result[i], live & (column < SIZE))
