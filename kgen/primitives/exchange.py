"""Passes statistics between the programs that share a row, each of which reduces one *part* of it.

Across two launches they go through `partials`. Within one they go through `slots`, which the programs poll, or
through a cluster's inboxes.
"""

import triton
import triton.language as tl

from kgen.primitives import cluster

# A template imports only this module.
in_clusters, open_inbox = cluster.in_clusters, cluster.open_inbox

FOREVER = tl.constexpr(2**31 - 1)


@triton.jit
def save_part(partials, rows, part, stats, PARTS: tl.constexpr):
    """`partials` is [rows, statistics, PARTS]."""
    tl.static_assert(len(stats) <= 2, "the split schedule has room for two statistics")
    for index in tl.static_range(len(stats)):
        tl.store(partials + (rows.number * len(stats) + index) * PARTS + part, stats[index], rows.live)


@triton.jit
def load_parts(partials, rows, STATS: tl.constexpr, PARTS: tl.constexpr):
    parts = ()
    for index in tl.static_range(STATS):
        place = (rows.number * STATS + index) * PARTS + tl.arange(0, PARTS)[None, :]
        parts = parts + (tl.load(partials + place, rows.live, 0.0),)
    return parts


@triton.jit
def publish(slots, rows, parts, part, stats):
    """Puts one or two float32 statistics into a slot of the zeroed int64 [rows, parts].

    A slot is written whole, so it is its own flag and needs no fence. For that it must never be 0, so a lone
    statistic is paired with a 1, and the second of two zeros becomes -0.0.
    """
    tl.atomic_xchg(slots + rows.number * parts + part, _pack(stats), rows.live, sem="relaxed")


@triton.jit
def poll(slots, rows, parts, patience, LANES: tl.constexpr):
    """Reads the rows' slots until all are filled, `patience` times at most. Returns them, and whether any is missing.

    [ROWS, LANES] must have an element for every thread. A smaller tile is read by each warp for itself, and the warps
    could then disagree about what is missing.
    """
    lanes = tl.arange(0, LANES)[None, :]
    place, live = slots + rows.number * parts + lanes, rows.live & (lanes < parts)
    seen = tl.full(place.shape, 0, tl.int64)
    missing, polls = tl.full([], 1, tl.int32), tl.full([], 0, tl.int32)
    while (missing != 0) & (polls < patience):
        seen = tl.load(place, live, 1, volatile=True)
        missing = tl.max(tl.max((seen == 0).to(tl.int32), 1), 0)
        polls += 1
    return seen, missing != 0


@triton.jit
def swap(inbox, stats, ROWS: tl.constexpr, LANES: tl.constexpr):
    """In a cluster, this does the work of both `publish` and `poll`."""
    return cluster.swap(inbox, (_pack(stats),), ROWS, LANES)[0]


@triton.jit
def _pack(stats):
    tl.static_assert(len(stats) <= 2, "a slot has room for two statistics")
    bits = stats[0].to(tl.uint32, bitcast=True).to(tl.int64) << 32
    if len(stats) == 2:
        bits |= stats[1].to(tl.uint32, bitcast=True).to(tl.int64)
        bits |= (bits == 0).to(tl.int64) << 31
    else:
        bits |= 1
    return bits


@triton.jit
def unpack(seen):
    """The two statistics in each of the slots that `poll` or `swap` returns."""
    return (seen >> 32).to(tl.int32).to(tl.float32, bitcast=True), seen.to(tl.int32).to(tl.float32, bitcast=True)
