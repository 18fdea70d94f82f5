"""Passes statistics between the programs that share a row, each of which reduces one *part* of it.

Across two launches they go through `partials`. Within one they go through `slots`, which the programs poll, or, in a
thread-block cluster, straight into each program's *inbox* in shared memory.
"""

from typing import Any

import triton
import triton.language as tl

FOREVER = tl.constexpr(2**31 - 1)

LARGEST_CLUSTER = tl.constexpr(16)
# An inbox is a barrier that counts the bytes received, and then 8 bytes for each part.
OPEN_INBOX = tl.constexpr("""{
    .shared .align 8 .b64 inbox[17];
    .reg .pred is_first, is_wrong;
    .reg .b32 size, thread, bytes;
    mov.u32 size, %cluster_nctarank;
    setp.ne.u32 is_wrong, size, $1;
    @is_wrong trap;
    mov.u32 $0, inbox;
    mul.lo.u32 bytes, $1, 8;
    mov.u32 thread, %tid.x;
    setp.eq.u32 is_first, thread, 0;
    @is_first mbarrier.init.shared.b64 [inbox], 1;
    @is_first mbarrier.arrive.expect_tx.shared.b64 _, [inbox], bytes;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned;
}""")
# Thread i writes to program i. None ends before its inbox is full, so none is written to after its end.
SEND_AND_WAIT = tl.constexpr("""{
    .reg .pred sends, is_full;
    .reg .b32 thread, rank, theirs, slot;
    barrier.cluster.wait.aligned;
    mov.u32 thread, %tid.x;
    mov.u32 rank, %cluster_ctarank;
    setp.lt.u32 sends, thread, $2;
    @sends mapa.shared::cluster.u32 theirs, $1, thread;
    mad.lo.u32 slot, rank, 8, theirs;
    @sends st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [slot + 8], $3, [theirs];
  waiting:
    mbarrier.try_wait.parity.shared.b64 is_full, [$1], 0;
    @!is_full bra waiting;
    add.u32 $0, $1, 8;
}""")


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

    A slot is written whole, so it is its own flag and needs no fence. For that it must never be 0, so the second
    of two zeros becomes -0.0.
    """
    bits = _pack(stats)
    bits |= (bits == 0).to(tl.int64) << 31
    tl.atomic_xchg(slots + rows.number * parts + part, bits, rows.live, sem="relaxed")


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


def in_clusters(kernel: Any) -> Any:
    """A decorator. The kernel's grid is (clusters, programs in each), and `program_id(0)` counts through them all.

    Only kgen's launcher can launch it. Triton's `num_ctas` would make a whole cluster one program, of a fixed size.
    """
    kernel.in_clusters = True
    return kernel


def is_in_clusters(kernel: Any) -> bool:
    return hasattr(kernel, "in_clusters")


@triton.jit
def open_inbox(parts):
    """Call it first, so that the cluster's programs meet while they load. Any other size of cluster traps."""
    return tl.inline_asm_elementwise(OPEN_INBOX, "=r,r", [parts], tl.int32, is_pure=False, pack=1)


@triton.jit
def swap(inbox, parts, stats):
    """Sends a part's statistics to the whole cluster. Returns a slot for every part, and then some that are unset."""
    first = tl.inline_asm_elementwise(
        SEND_AND_WAIT, "=r,r,r,l", [inbox, parts, _pack(stats)], tl.int32, is_pure=False, pack=1
    )
    slots = first + 8 * tl.arange(0, LARGEST_CLUSTER)[None, :]
    return tl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [slots], tl.int64, is_pure=False, pack=1)


@triton.jit
def _pack(stats):
    tl.static_assert(len(stats) <= 2, "a slot has room for two statistics")
    bits = stats[0].to(tl.uint32, bitcast=True).to(tl.int64) << 32
    return bits | stats[1].to(tl.uint32, bitcast=True).to(tl.int64) if len(stats) == 2 else bits | 1


@triton.jit
def unpack(seen):
    """The two statistics in each slot. A lone one is paired with a filler."""
    return (seen >> 32).to(tl.int32).to(tl.float32, bitcast=True), seen.to(tl.int32).to(tl.float32, bitcast=True)
