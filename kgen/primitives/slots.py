"""Passes any number of statistics between the programs that share a row. kgen.primitives.exchange has the method.

A slot is an int64 that holds two float32 values, or half of an integer, and is never 0. The workspace is
[rows, SLOTS, parts], and each statistic has its own range of the SLOTS.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

FOREVER = tl.constexpr(2**31 - 1)


class Board(NamedTuple):
    """The slots of one program's rows."""

    ptr: Any
    parts: Any
    live: Any


@triton.jit
def board_of(workspace, rows, parts, SLOTS: tl.constexpr):
    return Board(workspace + rows.number * SLOTS * parts, parts, rows.live)


@triton.jit
def _bits(value):
    return value.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def pack(stats):
    """One statistic's slots."""
    if stats[0].dtype == tl.int64:
        packed = stats[0] | 1, stats[0] & 1 | 2
    else:
        packed = ()
        for index in tl.static_range(0, len(stats), 2):
            bits = _bits(stats[index]) << 32
            if index + 1 < len(stats):
                bits |= _bits(stats[index + 1])
            packed = packed + (bits | (bits == 0).to(tl.int64) << 31,)  # the second 0 becomes -0.0
    return packed


@triton.jit
def publish(board, FIRST: tl.constexpr, part, stats):
    packed = pack(stats)
    for slot in tl.static_range(len(packed)):
        tl.atomic_xchg(board.ptr + (FIRST + slot) * board.parts + part, packed[slot], board.live, sem="relaxed")


@triton.jit
def filled(board, LANES: tl.constexpr):
    return tl.arange(0, LANES)[None, :] < board.parts


@triton.jit
def load(board, FIRST: tl.constexpr, COUNT: tl.constexpr, LANES: tl.constexpr):
    """COUNT slots of every part, each as [ROWS, LANES]."""
    seen, live = (), board.live & filled(board, LANES)
    for slot in tl.static_range(FIRST, FIRST + COUNT):
        seen = seen + (tl.load(board.ptr + slot * board.parts + tl.arange(0, LANES)[None, :], live, 1, volatile=True),)
    return seen


@triton.jit
def poll(board, FIRST: tl.constexpr, COUNT: tl.constexpr, patience, LANES: tl.constexpr):
    """Loads the slots until all are filled, `patience` times at most. Returns them, and whether any is missing."""
    seen = ()
    for _ in tl.static_range(COUNT):
        seen = seen + (tl.full((board.ptr + tl.arange(0, LANES)[None, :]).shape, 0, tl.int64),)
    missing, polls = tl.full([], 1, tl.int32), tl.full([], 0, tl.int32)
    while (missing != 0) & (polls < patience):
        seen = load(board, FIRST, COUNT, LANES)
        empty = seen[0] == 0
        for slot in tl.static_range(1, COUNT):
            empty |= seen[slot] == 0
        missing = tl.max(tl.max(empty.to(tl.int32), 1), 0)
        polls += 1
    return seen, missing != 0


@triton.jit
def floats(seen, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """The parts' statistics in these of the slots that were seen."""
    parts = ()
    for slot in tl.static_range(FIRST, FIRST + COUNT):
        high, low = (seen[slot] >> 32).to(tl.int32), seen[slot].to(tl.int32)
        parts = parts + (high.to(tl.float32, bitcast=True), low.to(tl.float32, bitcast=True))
    return parts


@triton.jit
def integers(seen, FIRST: tl.constexpr, COUNT: tl.constexpr):
    return (seen[FIRST] & -2 | seen[FIRST + 1] & 1,)
