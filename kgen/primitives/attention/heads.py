"""Addresses the rows of attention heads. Integers arrive tagged, as in kgen.primitives.tiles.

A *group* is the query heads that share one key head. Groups and heads are numbered through the whole batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import offset, unravel, untag


class Sizes(NamedTuple):
    """Those in capitals are constexprs: the query heads in a group, and the head sizes of K and of V."""

    batch: tuple[Any, ...]
    kv_heads: Any
    groups: Any
    """The product of `batch` and `kv_heads`."""
    queries: Any
    keys: Any
    GROUP: Any
    HEAD: Any
    VALUE_HEAD: Any


class HeadOperand(NamedTuple):
    """A tensor as [*batch, heads, rows, columns]."""

    ptr: Any
    strides: tuple[Any, ...]
    """For `Sizes.batch`, then for the head."""
    row_stride: Any
    column_stride: Any


class Group(NamedTuple):
    number: Any
    batch: Any
    kv_head: Any


class QueryRows(NamedTuple):
    """The queries of a tile. They run down it, [ROWS, 1], or across it, [1, ROWS]."""

    group: Any
    head: Any
    head_number: Any
    query: Any
    live: Any
    first: Any
    end: Any
    """`first` and `end` are scalars that bound `query`."""


@triton.constexpr_function
def padded(size):
    """A matrix product takes powers of two, from 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def group_of(number, sizes):
    kv_heads = untag(sizes.kv_heads)
    return Group(number, unravel(number // kv_heads, sizes.batch), number % kv_heads)


@triton.jit
def rows_of(group, member, query, first, end, sizes):
    queries = untag(sizes.queries)
    head, head_number = group.kv_head * sizes.GROUP + member, group.number.to(tl.int64) * sizes.GROUP + member
    return QueryRows(group, head, head_number, query, query < queries, first, tl.minimum(end, queries))


@triton.jit
def packed_rows(block, sizes, ROWS: tl.constexpr):
    """A tile takes each query from every head of a group, so that they read K and V once between them."""
    blocks = tl.cdiv(untag(sizes.queries) * sizes.GROUP, ROWS)
    start = (blocks - 1 - block % blocks) * ROWS  # late queries see the most keys, so they start first
    row = start + tl.arange(0, ROWS)[:, None]
    member = row % sizes.GROUP if sizes.GROUP > 1 else start * 0
    first, end = start // sizes.GROUP, tl.cdiv(start + ROWS, sizes.GROUP)
    return rows_of(group_of(block // blocks, sizes), member, row // sizes.GROUP, first, end, sizes)


@triton.jit
def row_number(rows, sizes):
    return rows.head_number * untag(sizes.queries) + rows.query


@triton.jit
def pointers(operand, group, head, row, column):
    start = operand.ptr + offset(group.batch + (head,), operand.strides)
    return (
        start + tl.cast(row, tl.int64) * untag(operand.row_stride) + column.to(tl.int64) * untag(operand.column_stride)
    )


@triton.jit
def load(operand, group, head, row, live, SIZE: tl.constexpr, STREAM: tl.constexpr = False):
    """Rows that are not live, and the padding of each row, are zero."""
    column = tl.arange(0, padded(SIZE))[None, :]
    EVICT: tl.constexpr = "evict_first" if STREAM else ""
    return tl.load(pointers(operand, group, head, row, column), live & (column < SIZE), 0.0, eviction_policy=EVICT)


@triton.jit
def store(operand, group, head, row, live, tile, SIZE: tl.constexpr):
    column = tl.arange(0, padded(SIZE))[None, :]
    tile = narrowed(tile, operand.ptr.dtype.element_ty)
    tl.store(pointers(operand, group, head, row, column), tile, live & (column < SIZE))


@triton.jit
def load_rows(operand, rows, SIZE: tl.constexpr):
    return load(operand, rows.group, rows.head, rows.query, rows.live, SIZE)


@triton.jit
def store_rows(operand, rows, tile, SIZE: tl.constexpr):
    store(operand, rows.group, rows.head, rows.query, rows.live, tile, SIZE)


@triton.jit
def load_keys(k, v, group, keys, first, end, sizes, STREAM: tl.constexpr = False):
    """K and V at `keys`. Outside [first, end) they may hold NaN, which a weight of 0 would not cancel."""
    live = (keys[:, None] >= first) & (keys[:, None] < end)
    return (
        load(k, group, group.kv_head, keys[:, None], live, sizes.HEAD, STREAM),
        load(v, group, group.kv_head, keys[:, None], live, sizes.VALUE_HEAD, STREAM),
    )
