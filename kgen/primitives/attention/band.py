"""The *band* of keys that a query sees: those below `length`, from `left` before its diagonal to `right` after it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention.heads import lowered, query_count
from kgen.primitives.tiles import offset, untag


class Lengths(NamedTuple):
    ptr: Any
    strides: tuple[Any, ...]
    """For `Sizes.batch`, lifted as a HeadOperand's are."""


class Band(NamedTuple):
    length: Any
    shift: Any
    """Query i has its diagonal at key i + shift."""
    queries: Any


@triton.jit
def band_of(group, sizes, rules):
    length, queries = untag(sizes.keys) if sizes.work is None else group.sequence.length, query_count(group, sizes)
    if rules.lengths is not None:
        given = tl.load(rules.lengths.ptr + offset(group.batch, lowered(rules.lengths.strides)))
        length = tl.minimum(tl.maximum(given, 0), length).to(tl.int32)
    return Band(length, length - queries if rules.BOTTOM_RIGHT else length * 0, queries)


@triton.jit
def keys_seen(band, first_query, end_query, rules):
    """The range of keys that any of these queries sees."""
    first, end = band.length * 0, band.length
    if rules.left is not None:
        first = tl.maximum(first_query + band.shift - untag(rules.left), 0)
    if rules.right is not None:
        end = tl.minimum(end_query + band.shift + untag(rules.right), end)
    return first, tl.maximum(first, end)


@triton.jit
def queries_seeing(band, first_key, end_key, rules):
    """The range of queries that see any of these keys."""
    first, end = band.length * 0, tl.where(first_key < band.length, band.queries, 0)
    if rules.right is not None:
        first = tl.maximum(first_key - band.shift - untag(rules.right), 0)
    if rules.left is not None:
        end = tl.minimum(end_key - band.shift + untag(rules.left), end)
    # An empty range inside a tile would still bring that tile in.
    return tl.where(first < end, first, 0), tl.where(first < end, end, 0)


@triton.jit
def crosses_edge(band, rows, first_key, end_key, rules):
    end_key = tl.cast(end_key, tl.int32)  # the interpreter mishandles a constexpr on the left of a tensor
    crosses = end_key > band.length
    if rules.right is not None:
        crosses |= end_key - 1 > rows.first + band.shift + untag(rules.right)
    if rules.left is not None:
        crosses |= first_key < rows.end - 1 + band.shift - untag(rules.left)
    return crosses


@triton.jit
def is_seen(band, query, key, first_key, rules):
    # A thread's columns of an accumulator all share bits 1 and 2. With those in `origin`, `column` is a constant.
    column, origin = (key - first_key) & ~6, first_key + ((key - first_key) & 6)
    if rules.right is None:
        seen = column < band.length - origin
    else:
        seen = column < tl.minimum(query + (band.shift + untag(rules.right) + 1), band.length) - origin
    if rules.left is not None:
        seen = seen & (column >= query + (band.shift - untag(rules.left)) - origin)
    return seen
