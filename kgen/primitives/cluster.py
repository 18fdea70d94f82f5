"""Passes statistics between the programs of a thread-block cluster, each of which reduces one part of the same rows.

A program has an *inbox* in its shared memory: a barrier that counts the bytes received, a letter of its own, and one
from every part. A *letter* is SLOTS int64 values for each of ROWS rows. The hardware starts a cluster's programs
together, so none can wait in vain. And none ends before its inbox is full, so none is written to after its end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

LARGEST_CLUSTER = 16


def in_clusters(kernel: Any) -> Any:
    """A decorator. The kernel's grid is (clusters, programs in each), and `program_id(0)` counts through them all.

    Only kgen's launcher can launch it. Triton's `num_ctas` would make a whole cluster one program, of a fixed size.
    """
    kernel.in_clusters = True
    return kernel


def is_in_clusters(kernel: Any) -> bool:
    return hasattr(kernel, "in_clusters")


class Inbox(NamedTuple):
    address: Any
    parts: Any
    """How many programs the cluster has."""


@triton.constexpr_function
def _pitch(words):
    """The bytes from one letter to the next. An odd number of words spreads the letters over the banks."""
    return 8 * (words | 1)


@triton.constexpr_function
def _opening(words, lanes):
    return f"""{{
        .shared .align 8 .b8 inbox[{8 + (1 + lanes) * _pitch(words)}];
        .reg .pred is_wrong, is_first;
        .reg .b32 size, thread, bytes;
        mov.u32 size, %cluster_nctarank;
        setp.ne.u32 is_wrong, size, $1;
        @is_wrong trap;
        mov.u32 thread, %tid.x;
        setp.eq.u32 is_first, thread, 0;
        mul.lo.u32 bytes, size, {8 * words};
        @is_first mbarrier.init.shared.b64 [inbox], 1;
        @is_first mbarrier.arrive.expect_tx.shared.b64 _, [inbox], bytes;
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed.aligned;
        mov.u32 $0, inbox;
    }}"""


@triton.constexpr_function
def _sending(words, lanes, threads):
    """Each thread takes some words of the letter to some programs. Then all wait until their own inbox is full."""
    sends = (
        f"""
        add.u32 index, thread, {first};
        div.u32 to, index, {words};
        rem.u32 word, index, {words};
        setp.lt.u32 exists, to, $2;
        mad.lo.u32 from, word, 8, $1;
        ld.shared.b64 value, [from + 8];
        @exists mapa.shared::cluster.u32 theirs, $1, to;
        mad.lo.u32 place, word, 8, letter;
        add.u32 place, place, theirs;
        @exists st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [place], value, [theirs];"""
        for first in range(0, words * lanes, threads)
    )
    return f"""{{
        .reg .pred exists, is_full;
        .reg .b32 thread, letter, index, to, word, from, theirs, place;
        .reg .b64 value;
        mov.u32 thread, %tid.x;
        mov.u32 letter, %cluster_ctarank;
        mad.lo.u32 letter, letter, {_pitch(words)}, {8 + _pitch(words)};
        bar.sync 0;
        barrier.cluster.wait.aligned;
        {"".join(sends)}
      waiting:
        mbarrier.try_wait.parity.shared.b64 is_full, [$1], 0;
        @!is_full bra waiting;
        add.u32 $0, $1, {8 + _pitch(words)};
    }}"""


@triton.jit
def open_inbox(parts, ROWS: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr = 1):
    """For one `swap` among at most LANES parts. Open it early, so that the programs meet while they do other work."""
    opening: tl.constexpr = _opening(SLOTS * ROWS, LANES)
    return Inbox(tl.inline_asm_elementwise(opening, "=r,r", [parts], tl.int32, is_pure=False, pack=1), parts)


@triton.jit
def swap(inbox, letter, ROWS: tl.constexpr, LANES: tl.constexpr):
    """Sends a tuple of slots to every program. Returns all parts' slots, each [ROWS, LANES] and unset past the last."""
    WORDS: tl.constexpr = len(letter) * ROWS
    row = tl.arange(0, ROWS)[:, None] if ROWS > 1 else 0
    for slot in tl.static_range(len(letter)):
        own = inbox.address + 8 * (1 + slot * ROWS + row)
        tl.inline_asm_elementwise("st.shared.b64 [$1], $2;", "=r,r,l", [own, letter[slot]], tl.int32, False, pack=1)
    sending: tl.constexpr = _sending(WORDS, LANES, num_threads())
    first = tl.inline_asm_elementwise(sending, "=r,r,r", [inbox.address, inbox.parts], tl.int32, False, pack=1)
    seen = ()
    for slot in tl.static_range(len(letter)):
        place = first + 8 * (slot * ROWS + row) + _pitch(WORDS) * tl.arange(0, LANES)[None, :]
        seen = seen + (tl.inline_asm_elementwise("ld.shared.b64 $0, [$1];", "=l,r", [place], tl.int64, False, pack=1),)
    return seen
