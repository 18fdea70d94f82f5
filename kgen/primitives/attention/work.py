"""The *work list* of a packed batch, whose lengths only the GPU knows. kgen.primitives.attention.listing writes it.

An *item* is one block of a sequence's queries or keys, for any head. A block of queries that sees many keys may be cut
into *parts*, each an item with its own share of those keys. Items are sorted by their work, the most first.

The list is int32 [1 + items, FIELDS]. Its first row counts the items, and the blocks that were cut.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

FIELDS = tl.constexpr(11)
"""Those of an Item, and in the last column of row 1 + i, the item that starts the ith block that was cut."""


class WorkList(NamedTuple):
    ptr: Any
    sequences: Any
    """Tagged. The tokens before the first offset and those after the last count as two, which see no keys."""

    @property
    def room(self) -> int:
        return self.ptr.shape[0] - 1


class Sequence(NamedTuple):
    """Where its queries and keys lie among the tokens. A kernel counts both from the sequence's start."""

    number: Any
    """From -1, for the tokens before the first offset."""
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    length: Any
    """How many of the keys are in use."""


class Item(NamedTuple):
    sequence: Any
    block: Any
    """Its rank in the sequence: from the last block of queries, or from the first block of keys."""
    part: Any
    parts: Any
    first_partial: Any
    """How many parts there are in the blocks that were cut before this one."""


@triton.jit
def item_count(work):
    return tl.load(work.ptr)


@triton.jit
def item_at(work, index):
    """Past the last item, it is of an empty sequence."""
    row, exists = work.ptr + (1 + index) * FIELDS, index < item_count(work)
    fields = ()
    for field in tl.static_range(10):
        fields += (tl.where(exists, tl.load(row + field), 1 if field == 8 else 0),)
    sequence = Sequence(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])
    return Item(sequence, fields[6], fields[7], fields[8], fields[9])


@triton.jit
def cut_count(work):
    return tl.load(work.ptr + 1)


@triton.jit
def cut_at(work, index):
    """The first item of a block that was cut."""
    return item_at(work, tl.load(work.ptr + (2 + index) * FIELDS - 1))
