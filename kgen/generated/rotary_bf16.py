# Rendered from kgen/templates/rotary.py.jinja by `kgen generate`. Do not edit.
"""Rotates pairs of columns of the queries and the keys, into bfloat16. Integers are tagged.

    first' = first * cos[first] - second * sin[first]
    second' = second * cos[second] + first * sin[second]

A tensor is [batch, outer, inner, columns], in the outputs' order in memory. The tables broadcast over the heads.
"""

import triton
import triton.language as tl

from kgen.primitives.attention.heads import LIFT, lowered, padded
from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import offset, unravel, untag


@triton.jit
def _pointers(tensor, place, column):
    batch, outer, inner = place
    row = tensor.ptr + offset((batch, outer), lowered(tensor.strides)) + offset((inner,), (tensor.row_stride - LIFT,))
    return row + offset((column,), (tensor.column_stride - LIFT,))


@triton.jit
def _columns(tensor, place, live, START: tl.constexpr, COUNT: tl.constexpr):
    column = tl.arange(0, padded(COUNT))[None, :]
    return _pointers(tensor, place, START + column), live & (column < COUNT)


@triton.jit
def _load(tensor, place, live, START: tl.constexpr, COUNT: tl.constexpr):
    pointers, mask = _columns(tensor, place, live, START, COUNT)
    return tl.load(pointers, mask).to(tl.float32)


@triton.jit
def _store(tensor, place, live, START: tl.constexpr, COUNT: tl.constexpr, values):
    pointers, mask = _columns(tensor, place, live, START, COUNT)
    tl.store(pointers, narrowed(values, tl.bfloat16), mask)


@triton.jit
def _load_pairs(tensor, place, live, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, PER_PAIR: tl.constexpr):
    if PER_PAIR:
        first = _load(tensor, place, live, 0, PAIRS)
        second = first
    elif ADJACENT:
        column = tl.arange(0, 2 * padded(PAIRS))[None, :]
        both = tl.load(_pointers(tensor, place, column), live & (column < 2 * PAIRS)).to(tl.float32)
        first, second = tl.split(both.reshape(both.shape[0], padded(PAIRS), 2))
    else:
        first, second = _load(tensor, place, live, 0, PAIRS), _load(tensor, place, live, PAIRS, PAIRS)
    return first, second


@triton.jit
def _store_pairs(tensor, place, live, first, second, PAIRS: tl.constexpr, ADJACENT: tl.constexpr):
    if ADJACENT:
        column = tl.arange(0, 2 * padded(PAIRS))[None, :]
        both = narrowed(tl.interleave(first, second), tl.bfloat16)
        tl.store(_pointers(tensor, place, column), both, live & (column < 2 * PAIRS))
    else:
        _store(tensor, place, live, 0, PAIRS, first)
        _store(tensor, place, live, PAIRS, PAIRS, second)


@triton.jit
def _rotate(
    x, out, shape, cos, sin, block, is_transposed,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, PER_PAIR: tl.constexpr, ROWS: tl.constexpr,
):
    place = unravel(block * ROWS + tl.arange(0, ROWS)[:, None], shape)
    live = place[0] < untag(shape[0])
    first, second = _load_pairs(x, place, live, PAIRS, ADJACENT, False)
    first_cos, second_cos = _load_pairs(cos, place, live, PAIRS, ADJACENT, PER_PAIR)
    first_sin, second_sin = _load_pairs(sin, place, live, PAIRS, ADJACENT, PER_PAIR)
    if is_transposed:
        first_sin, second_sin = -second_sin, -first_sin
    first, second = first * first_cos - second * first_sin, second * second_cos + first * second_sin
    _store_pairs(out, place, live, first, second, PAIRS, ADJACENT)
    if SIZE > 2 * PAIRS:
        _store(out, place, live, 2 * PAIRS, SIZE - 2 * PAIRS, _load(x, place, live, 2 * PAIRS, SIZE - 2 * PAIRS))


@triton.jit(do_not_specialize=["transposed"])
def rotary_by_rows_bf16(
    query, query_out, query_shape, key, key_out, key_shape, cos, sin, transposed,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, PER_PAIR: tl.constexpr, ROWS: tl.constexpr,
):
    """A program takes ROWS pairs of a token and a head. Those of the keys come after the queries'."""
    block, is_transposed = tl.program_id(0), transposed != 0
    query_blocks = tl.cdiv(untag(query_shape[0]) * untag(query_shape[1]) * untag(query_shape[2]), ROWS)
    if block < query_blocks:
        _rotate(query, query_out, query_shape, cos, sin, block, is_transposed, SIZE, PAIRS, ADJACENT, PER_PAIR, ROWS)
    elif key is not None:
        key_block = block - query_blocks
        _rotate(key, key_out, key_shape, cos, sin, key_block, is_transposed, SIZE, PAIRS, ADJACENT, PER_PAIR, ROWS)
