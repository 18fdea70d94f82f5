"""The *block map* of a FlexAttention BlockMask: one byte for each of its blocks, which says what kind that is."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention.captured import integer
from kgen.primitives.attention.heads import padded
from kgen.primitives.tiles import untag

EMPTY, PARTIAL, FULL = (tl.constexpr(kind) for kind in range(3))
AT_ONCE = tl.constexpr(128)


class BlockMap(NamedTuple):
    """int8 [batch, heads, rows, columns]. The strides are marked, and are 0 where it broadcasts."""

    ptr: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


@triton.jit
def _mark(row, columns, position, counts, indices, layout, KIND: tl.constexpr):
    """`layout` has the marked strides of `counts`, then those of `indices`, and how many indices a row has."""
    for dim in tl.static_range(3):
        counts += position[dim] * integer(layout[dim])
        indices += position[dim] * integer(layout[3 + dim])
    count = tl.minimum(tl.load(counts), integer(layout[7]))
    for start in range(0, count, AT_ONCE):
        place = start + tl.arange(0, AT_ONCE)
        column = tl.load(indices + place.to(tl.int64) * integer(layout[6]), place < count, -1)
        tl.store(row + column, KIND, (column >= 0) & (column < columns))


_POINTERS = ["counts", "indices", "full_counts", "full_indices"]


@triton.jit(do_not_specialize=["heads", "rows", "columns"], do_not_specialize_on_alignment=_POINTERS)
def map_blocks(kinds, heads, rows, columns, counts, indices, layout, full_counts, full_indices, full_layout):
    """A program writes one row of the map."""
    number = tl.program_id(0).to(tl.int64)
    row, position = kinds + number * columns, (number // rows // heads, number // rows % heads, number % rows)
    for start in range(0, columns, AT_ONCE):
        column = start + tl.arange(0, AT_ONCE)
        tl.store(row + column, EMPTY, column < columns)
    tl.debug_barrier()
    _mark(row, columns, position, counts, indices, layout, PARTIAL)
    if full_counts is not None:
        _mark(row, columns, position, full_counts, full_indices, full_layout, FULL)


@triton.jit
def _kind_at(blocks, batch, head, row, column, live):
    start = batch.to(tl.int64) * integer(blocks.batch_stride) + head.to(tl.int64) * integer(blocks.head_stride)
    return tl.load(blocks.ptr + start + row.to(tl.int64) * integer(blocks.row_stride) + column, live, EMPTY)


@triton.jit
def is_kept(batch, head, query, key, live, rules):
    """In a tile that is neither empty nor full. The mask_mod has a say only in the partial blocks."""
    is_kept = rules.MASK_MOD(batch, head, query, key, rules.mask_values)
    if rules.MIXES_BLOCKS:
        kind = _kind_at(rules.blocks, batch, head, query // rules.BLOCK_QUERIES, key // rules.BLOCK_KEYS, live)
        is_kept = (kind == FULL) | ((kind == PARTIAL) & is_kept)
    return is_kept


@triton.jit
def scan(batch, head, members, first_query, end_query, height, first_key, live, sizes, rules, KEYS: tl.constexpr):
    """Whether each of several tiles meets a block that is not empty, and whether it meets one that is not full."""
    HEIGHT: tl.constexpr = rules.BLOCK_QUERIES
    WIDTH: tl.constexpr = rules.BLOCK_KEYS
    COLUMNS: tl.constexpr = 1 if WIDTH % KEYS == 0 else padded(KEYS // WIDTH + 2)
    column = first_key // WIDTH + tl.arange(0, COLUMNS)[None, None, :]
    live &= column < tl.cdiv(tl.minimum(first_key + KEYS, untag(sizes.keys)), WIDTH)
    end_row = tl.cdiv(tl.minimum(first_query + height, end_query), HEIGHT)
    is_kept, is_partial = (tl.zeros([live.shape[0], 1, COLUMNS], tl.int1),) * 2
    for member in range(members):
        for step in range(tl.cdiv(height, HEIGHT) + 1):
            row = first_query // HEIGHT + step
            is_met = live & (row < end_row)
            kind = _kind_at(rules.blocks, batch, head + member, row, column, is_met)
            is_kept, is_partial = is_kept | (kind != EMPTY), is_partial | (is_met & (kind != FULL))
    return tl.max(is_kept.to(tl.int32), 2), tl.max(is_partial.to(tl.int32), 2)
