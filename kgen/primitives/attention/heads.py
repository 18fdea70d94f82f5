"""Addresses the rows of attention heads. Integers arrive tagged, as in kgen.primitives.tiles.

A *group* is the query heads that share one key head. Groups and heads are numbered through the whole batch.

A packed batch is a batch of one, whose rows are the tokens of all its sequences. A group then also has a sequence, and
its queries and keys count from that sequence's start. A paged cache is a batch of pages. Only this module, and
kgen.primitives.attention.blocks for the TMA unit, turn a query or a key into an address.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention import work
from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import offset, unravel, untag

FAR = tl.constexpr(1 << 30)
"""The rows of a ragged descriptor: see kgen.primitives.attention.blocks."""
LIFT = tl.constexpr(16)
"""Added to a tagged stride. An unaligned 0 would otherwise arrive as 1, for which Triton compiles again."""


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
    work: Any = None
    """The WorkList of a packed batch."""
    pages: Any = None
    PAGE: Any = None
    """The keys in a page. It is not in Pages, since Triton 3.6 loses a constexpr in a nested tuple."""


class Pages(NamedTuple):
    """The table of a paged cache, which has a row for each sequence."""

    table: Any
    row_stride: Any
    column_stride: Any
    count: Any


class HeadOperand(NamedTuple):
    """A tensor as [*batch, heads, rows, columns]. Its strides are tagged, and then lifted by LIFT."""

    ptr: Any
    strides: tuple[Any, ...]
    """For `Sizes.batch`, then for the head."""
    row_stride: Any
    column_stride: Any


class Group(NamedTuple):
    number: Any
    batch: Any
    kv_head: Any
    sequence: Any
    """In a packed batch, a kgen.primitives.attention.work.Sequence. Otherwise ()."""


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


@triton.constexpr_function
def slab_rows(page_size, keys):
    """A paged tile is loaded in *slabs* of so many keys, each of which lies in one page."""
    return min(page_size & -page_size, keys)


@triton.jit
def group_of(number, sizes):
    kv_heads = untag(sizes.kv_heads)
    return Group(number, unravel(number // kv_heads, sizes.batch), number % kv_heads, ())


@triton.jit
def group_in(sequence, kv_head):
    return Group(kv_head, (kv_head * 0,), kv_head, sequence)


@triton.jit
def query_count(group, sizes):
    return untag(sizes.queries) if sizes.work is None else group.sequence.queries


@triton.jit
def key_count(group, sizes):
    return untag(sizes.keys) if sizes.work is None else group.sequence.keys


@triton.jit
def token_of(rows):
    """The queries' rows in their tensor."""
    return rows.query + rows.group.sequence.first_query if len(rows.group.sequence) else rows.query


@triton.jit
def rows_of(group, member, query, first, end, sizes):
    queries = query_count(group, sizes)
    head, head_number = group.kv_head * sizes.GROUP + member, group.number.to(tl.int64) * sizes.GROUP + member
    return QueryRows(group, head, head_number, query, query < queries, first, tl.minimum(end, queries))


@triton.jit
def listed_block(number, sizes):
    """The group and the item of a packed batch's block. Neighbouring blocks differ in their head, as memory does."""
    item = work.item_at(sizes.work, number // untag(sizes.kv_heads))
    return group_in(item.sequence, number % untag(sizes.kv_heads)), item


@triton.jit
def key_block(number, sizes, KEYS: tl.constexpr):
    """The group of a block of keys, and its first key."""
    if sizes.work is None:
        blocks = tl.cdiv(untag(sizes.keys), KEYS)
        group, rank = group_of(number // blocks, sizes), number % blocks
    else:
        group, item = listed_block(number, sizes)
        rank = item.block
    return group, rank * KEYS


@triton.jit
def query_block(number, sizes, ROWS: tl.constexpr):
    if sizes.work is None:
        blocks = tl.cdiv(untag(sizes.queries) * sizes.GROUP, ROWS)
        group, rank = group_of(number // blocks, sizes), number % blocks
    else:
        group, item = listed_block(number, sizes)
        rank = item.block
    return rows_in_block(group, rank, sizes, ROWS)


@triton.jit
def block_start(group, rank, sizes, ROWS: tl.constexpr):
    """Late queries see the most keys, so they have the lowest rank, and start first."""
    blocks = tl.cdiv(query_count(group, sizes) * sizes.GROUP, ROWS)
    return (blocks - 1 - rank if sizes.work is None else tl.maximum(blocks - 1 - rank, 0)) * ROWS


@triton.jit
def rows_in_block(group, rank, sizes, ROWS: tl.constexpr):
    """A block takes each query from every head of a group, so that they read K and V once between them."""
    start = block_start(group, rank, sizes, ROWS)
    row = start + tl.arange(0, ROWS)[:, None]
    member = row % sizes.GROUP if sizes.GROUP > 1 else start * 0
    first, end = start // sizes.GROUP, tl.cdiv(start + ROWS, sizes.GROUP)
    return rows_of(group, member, row // sizes.GROUP, first, end, sizes)


@triton.jit
def row_number(rows, sizes):
    return rows.head_number * untag(sizes.queries) + token_of(rows)


@triton.jit
def lowered(strides):
    return [stride - LIFT for stride in strides]


@triton.jit
def pointers(operand, group, head, row, column):
    start = operand.ptr + offset(group.batch + (head,), lowered(operand.strides))
    row_stride, column_stride = untag(operand.row_stride - LIFT), untag(operand.column_stride - LIFT)
    return start + tl.cast(row, tl.int64) * row_stride + column.to(tl.int64) * column_stride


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
    return load(operand, rows.group, rows.head, token_of(rows), rows.live, SIZE)


@triton.jit
def store_rows(operand, rows, tile, SIZE: tl.constexpr):
    store(operand, rows.group, rows.head, token_of(rows), rows.live, tile, SIZE)


@triton.jit
def load_keys(k, v, group, keys, first, end, sizes, STREAM: tl.constexpr = False, pages=None):
    """K and V at `keys`. Outside [first, end) they may hold NaN, which a weight of 0 would not cancel."""
    key = keys[:, None]
    live = (key >= first) & (key < end)
    if sizes.pages is not None:
        slab, page = tl.arange(0, key.shape[0])[:, None] // (key.shape[0] // len(pages)), pages[0]
        for i in tl.static_range(1, len(pages)):
            page = tl.where(slab == i, pages[i], page)
        place, row = Group(group.number, (page,), group.kv_head, ()), key.to(tl.uint32) % sizes.PAGE
    else:
        place, row = group, key if sizes.work is None else key + group.sequence.first_key
    return (
        load(k, place, group.kv_head, row, live, sizes.HEAD, STREAM),
        load(v, place, group.kv_head, row, live, sizes.VALUE_HEAD, STREAM),
    )


@triton.jit
def pages_of(group, start, end, sizes, KEYS: tl.constexpr):
    """The page of each slab of the tile at `start`, or 0 from `end` on. With no paged cache, ()."""
    found = ()
    if sizes.pages is not None:
        pages = sizes.pages
        ROWS: tl.constexpr = slab_rows(sizes.PAGE, KEYS)
        row = pages.table + group.sequence.number.to(tl.int64) * untag(pages.row_stride)
        for first in tl.static_range(0, KEYS, ROWS):
            column = (tl.cast(start + first, tl.uint32) // sizes.PAGE).to(tl.int64)
            found += (tl.load(row + column * untag(pages.column_stride), start + first < end, 0).to(tl.int32),)
    return found


@triton.jit
def store_keys(operand, group, key, tile, sizes, SIZE: tl.constexpr):
    row = key if sizes.work is None else key + group.sequence.first_key
    store(operand, group, group.kv_head, row, key < key_count(group, sizes), tile, SIZE)
