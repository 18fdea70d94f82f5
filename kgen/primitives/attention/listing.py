"""Checks a packed batch, and writes its work list. kgen.primitives.attention.work has the words.

Each program lists one sequence. It needs no other program: it counts for itself how many items come before its own.
For a paged cache, further programs check its row of the table meanwhile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from kgen.primitives.assertions import require
from kgen.primitives.attention.work import FIELDS, Sequence
from kgen.primitives.tiles import untag

# How many sequences, items and pages a program takes at a time.
OTHERS, OWN, PAGES = tl.constexpr(128), tl.constexpr(32), tl.constexpr(1024)
# A shorter part would spend more on its partial result than it gains.
FEWEST_KEYS = tl.constexpr(256)
ALL, SHORT, LONG = (tl.constexpr(choice) for choice in range(3))


class Batch(NamedTuple):
    """The caller's description of the sequences. Each tensor is a (pointer, stride). Integers are tagged."""

    count: Any
    query_offsets: Any
    key_offsets: Any
    lengths: Any
    queries: Any
    keys: Any
    """How many tokens there are, or for a paged cache how many keys a row of the table can name."""
    most_queries: Any
    most_keys: Any
    left: Any
    right: Any
    pages: Any
    PAGE: Any


class Cutting(NamedTuple):
    """How to make items. All are constexprs."""

    OF_KEYS: Any
    """Blocks are of keys, and not of queries."""
    BLOCK: Any
    ROWS_PER_QUERY: Any
    """A block of queries may take each from several heads."""
    WHICH: Any
    """ALL sequences, or the SHORT ones, which have up to FEW queries, or the LONG ones."""
    FEW: Any


class _Tally(NamedTuple):
    blocks: Any
    parts: Any
    cost: Any
    """That of the first item."""


@triton.jit
def _entry(column, index, live):
    return tl.load(column[0] + index.to(tl.int64) * untag(column[1]), live, 0)


@triton.jit
def _offset(offsets, index, count, total):
    return tl.where(index > count, total, _entry(offsets, index, (index >= 0) & (index <= count)))


@triton.jit
def _sequences(batch, number):
    """As the caller gave them, in int64."""
    count = untag(batch.count)
    is_real = (number >= 0) & (number < count)
    first_query = _offset(batch.query_offsets, number, count, untag(batch.queries)).to(tl.int64)
    queries = _offset(batch.query_offsets, number + 1, count, untag(batch.queries)) - first_query
    if batch.key_offsets is None:
        length = tl.where(queries > 0, _entry(batch.lengths, number, is_real), 0).to(tl.int64)
        first_key, keys = length * 0, length
    else:
        first_key = _offset(batch.key_offsets, number, count, untag(batch.keys)).to(tl.int64)
        keys = _offset(batch.key_offsets, number + 1, count, untag(batch.keys)) - first_key
        length = tl.where(is_real, keys if batch.lengths is None else _entry(batch.lengths, number, is_real), 0)
    return Sequence(number, first_query, queries, first_key, keys, length.to(tl.int64))


@triton.jit
def _first_key_seen(batch, sequence):
    first = sequence.length * 0
    if batch.left is not None:
        first = tl.maximum(sequence.length - sequence.queries - untag(batch.left), 0)
    return first


@triton.jit
def _check(batch, own):
    is_gap = (own.number < 0) | (own.number == untag(batch.count))
    require(own.queries >= 0, "cu_seqlens_q must not fall, and must lie from 0 to the number of queries")
    require(is_gap | (own.queries <= untag(batch.most_queries)), "a sequence has more queries than max_seqlen_q")
    require(own.length <= untag(batch.most_keys), "a sequence has more keys than max_seqlen_k")
    if batch.pages is None:
        require(own.keys >= 0, "cu_seqlens_k must not fall, and must lie from 0 to the number of keys")
        require((own.length >= 0) & (own.length <= own.keys), "kv_lengths must be from 0 to a sequence's keys")
    else:
        require((own.length >= 0) & (own.length <= untag(batch.keys)), "kv_lengths must fit in a row of block_table")


@triton.jit
def _check_pages(batch, own, share, shares):
    pages, first = batch.pages, _first_key_seen(batch, own) // batch.PAGE
    row = pages.table + own.number.to(tl.int64) * untag(pages.row_stride)
    end = tl.cdiv(tl.minimum(own.length, untag(batch.keys)), batch.PAGE)
    for start in range(first + share * PAGES, end, shares * PAGES):
        place = start + tl.arange(0, PAGES)
        page = tl.load(row + place * untag(pages.column_stride), place < end, 0)
        require((place >= end) | ((page >= 0) & (page < untag(pages.count))), "block_table names no page")


@triton.jit
def _tally(batch, sequence, part_keys, cutting):
    """A sequence's items. `part_keys` is the most that a part should have."""
    rows, seen = sequence.queries * cutting.ROWS_PER_QUERY, sequence.length - _first_key_seen(batch, sequence)
    blocks = tl.cdiv(tl.maximum(sequence.keys if cutting.OF_KEYS else rows, 0), cutting.BLOCK)
    if cutting.WHICH != ALL:
        blocks = tl.where((sequence.queries <= cutting.FEW) == (cutting.WHICH == SHORT), blocks, 0)
    blocks = tl.where(sequence.number <= untag(batch.count), blocks, 0)
    if part_keys is None:
        parts = blocks * 0 + 1
        cost = sequence.queries if cutting.OF_KEYS and batch.right is None else sequence.length
    else:
        parts = tl.maximum(tl.cdiv(seen, part_keys), 1)
        cost = seen // parts
    # Any costs give a whole list, so a huge one may be capped.
    return _Tally(blocks, parts, tl.minimum(cost * cutting.ROWS_PER_QUERY, 1 << 30).to(tl.int32))


@triton.jit
def _used(batch):
    """From this sequence on, all are empty. A batch of a fixed size may end in thousands of those."""
    count = untag(batch.count)
    used = count
    if count > OTHERS:
        probe = tl.minimum(tl.arange(0, OTHERS) * tl.cdiv(count, OTHERS), count)
        is_end = _entry(batch.query_offsets, probe, True) == _entry(batch.query_offsets, count, True)
        if batch.key_offsets is not None:
            is_end &= _entry(batch.key_offsets, probe, True) == _entry(batch.key_offsets, count, True)
        used = tl.min(tl.where(is_end, probe, count))
    return used


@triton.jit
def _numbers(batch, start, used):
    """The next OTHERS sequences. After the last that is used comes the gap at the end."""
    place = start + tl.arange(0, OTHERS)
    return tl.where(place < used, place, place - used + untag(batch.count))


@triton.jit
def _part_keys(batch, used, wanted, cutting):
    """So that the batch comes to about `wanted` items of equal work."""
    work, blocks = tl.zeros([OTHERS], tl.int64), tl.zeros([OTHERS], tl.int64)
    for start in range(-1, used, OTHERS):
        others = _sequences(batch, _numbers(batch, start, used))
        more = _tally(batch, others, None, cutting).blocks
        work, blocks = work + more * (others.length - _first_key_seen(batch, others)), blocks + more
    # Each block rounds its parts up. Among few blocks all items are alike, and one too many would run alone at the end.
    spare = tl.maximum(tl.sum(blocks) - 1, 0)
    return tl.maximum(tl.cdiv(tl.sum(work), tl.where(2 * spare < wanted, wanted - spare, wanted)), FEWEST_KEYS)


@triton.jit
def _places(batch, used, number, cost, part_keys, cutting, FALL: tl.constexpr):
    """How many items of the other sequences come before this one's items, which have these costs.

    Each item of a sequence costs FALL less than the one before. Among equal costs, the earlier sequence is first.
    """
    before = tl.zeros([OWN, OTHERS], tl.int32)
    for start in range(-1, used + 1, OTHERS):
        other = _numbers(batch, start, used)
        tally = _tally(batch, _sequences(batch, other), part_keys, cutting)
        items = tl.where(other == number, 0, tally.blocks * tally.parts).to(tl.int32)[None, :]
        lead = (tally.cost + (other < number))[None, :] - cost[:, None]
        before += tl.where(lead > 0, tl.minimum(tl.cdiv(lead, FALL), items) if FALL else items, 0)
    return tl.sum(before, 1)


@triton.jit
def _totals(batch, end, part_keys, cutting):
    """Of the sequences before `end`: their items, their blocks that were cut, and those blocks' parts."""
    items, cuts, partials = tl.zeros([OTHERS], tl.int64), tl.zeros([OTHERS], tl.int64), tl.zeros([OTHERS], tl.int64)
    for start in range(-1, end, OTHERS):
        other = start + tl.arange(0, OTHERS)
        tally = _tally(batch, _sequences(batch, other), part_keys, cutting)
        blocks = tl.where(other < end, tally.blocks, 0)
        cut = tl.where(tally.parts > 1, blocks, 0)
        items, cuts, partials = items + blocks * tally.parts, cuts + cut, partials + cut * tally.parts
    return tl.sum(items), tl.sum(cuts), tl.sum(partials)


@triton.jit(do_not_specialize=["room", "wanted"])
def list_work(batch, work, room, wanted, cutting, PDL: tl.constexpr):
    """`work` has `room` for so many items. With `wanted`, blocks are cut into parts until there are about that many."""
    if PDL:
        gdc_launch_dependents()
    own = _sequences(batch, tl.program_id(0) - 1)
    if batch.pages is not None:  # noqa: SIM102 (only the outer test is a constexpr)
        if tl.program_id(1) > 0:
            _check_pages(batch, own, tl.program_id(1) - 1, tl.num_programs(1) - 1)
            return
    _check(batch, own)
    if (own.queries == 0) & (own.keys == 0) & (own.number < untag(batch.count)):
        return
    used = _used(batch)
    if wanted is None:
        _list(batch, used, own, work, room, None, cutting, 0 if batch.right is None else cutting.BLOCK)
    else:
        _list(batch, used, own, work, room, _part_keys(batch, used, wanted, cutting), cutting, 0)


@triton.jit
def _list(batch, used, own, work, room, part_keys, cutting, FALL: tl.constexpr):
    blocks, parts, first_cost = _tally(batch, own, part_keys, cutting)
    items, cuts, partials = _totals(batch, tl.minimum(own.number, used), part_keys, cutting)
    blocks, parts = blocks.to(tl.int32), parts.to(tl.int32)
    for start in range(0, blocks * parts, OWN):
        item = start + tl.arange(0, OWN)
        place = item + _places(batch, used, own.number, first_cost - item * FALL, part_keys, cutting, FALL)
        # Another sequence may be about to fail its checks, and the list has room only for a sound batch.
        live = (item < blocks * parts) & (place >= 0) & (place < room)
        block, part = item // parts, item % parts
        fields = (own.number, own.first_query, own.queries, own.first_key, own.keys, own.length)
        fields += (block, part, parts, partials + block * parts)
        for field in tl.static_range(len(fields)):
            tl.store(work + (1 + place) * FIELDS + field, fields[field].to(tl.int32), live)
        is_cut = live & (parts > 1) & (part == 0) & (cuts + block < room)
        tl.store(work + (2 + cuts + block) * FIELDS - 1, place.to(tl.int32), is_cut)
    if own.number == untag(batch.count):
        tl.store(work, (items + blocks * parts).to(tl.int32))
        tl.store(work + 1, cuts.to(tl.int32))
