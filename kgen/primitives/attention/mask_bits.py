"""*Mask bits*: a mask_mod's answers in the partial blocks, found ahead of the attention kernel, and once for all heads.

Within that kernel a mask_mod of any length costs several times the rest of the tile. A bit costs about one step.

A *line* is a query, or for the kernels that hold keys, a key. It has four words for each CHUNK of the other side. Word
w has the columns 8j + 2w and 8j + 2w + 1, which are those that one thread holds of an accumulator's row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention import block_map
from kgen.primitives.attention.captured import integer
from kgen.primitives.rounding import INTERPRETING
from kgen.primitives.tiles import untag

CHUNK, WORDS = tl.constexpr(128), tl.constexpr(4)


class MaskBits(NamedTuple):
    """int32 [batch, heads, chunks, lines, WORDS]. The strides are marked, and are 0 where it broadcasts."""

    ptr: Any
    batch_stride: Any
    head_stride: Any
    chunk_stride: Any


@triton.jit
def _start_of(bits, batch, head, chunk):
    place = batch.to(tl.int64) * integer(bits.batch_stride) + head.to(tl.int64) * integer(bits.head_stride)
    return bits.ptr + (place + tl.cast(chunk, tl.int64) * integer(bits.chunk_stride))


@triton.jit
def is_set(bits, batch, head, line, other, first_other):
    """`other` counts up from `first_other`, and stays within its chunk."""
    column = other - first_other
    place = _start_of(bits, batch, head, first_other // CHUNK) + (line * WORDS + (column >> 1 & 3))
    if INTERPRETING:
        word = tl.load(place)
    else:  # unlike loads, equal pure instructions are merged, which leaves one for each of a thread's rows
        word = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [place], tl.int32, is_pure=True, pack=1)
    return (word >> (first_other % CHUNK // 4)) & (1 << ((column >> 3) * 2 + (column & 1))) != 0


@triton.jit(do_not_specialize=["heads"])
def write_bits(heads, sizes, rules, OF_KEYS: tl.constexpr, WHOLE: tl.constexpr):
    """A program has a square of CHUNK by CHUNK. It skips one that no partial tile meets, unless it writes the WHOLE."""
    queries, keys = untag(sizes.queries), untag(sizes.keys)
    rows, columns = tl.cdiv(queries, CHUNK), tl.cdiv(keys, CHUNK)
    matrix, row, column = (
        tl.program_id(0) // columns // rows,
        tl.program_id(0) // columns % rows,
        tl.program_id(0) % columns,
    )
    batch, head, live = matrix // heads, matrix % heads, tl.full([1, 1, 1], True, tl.int1)
    kinds = block_map.scan(batch, head, 1, row * CHUNK, queries, CHUNK, column * CHUNK, live, sizes, rules, CHUNK)
    is_kept, is_partial = tl.max(kinds[0]), tl.max(kinds[0] & kinds[1])
    line, word = (column if OF_KEYS else row) * CHUNK + tl.arange(0, CHUNK)[:, None], tl.arange(0, WORDS)[None, :]
    chunk, words = row if OF_KEYS else column, tl.zeros([CHUNK, WORDS], tl.int32)
    place = _start_of(rules.bits, batch, head, chunk) + line * WORDS + word
    if is_partial:
        for bit in range(32):
            other = chunk * CHUNK + bit // 2 * 8 + word * 2 + bit % 2
            query, key = other if OF_KEYS else line, line if OF_KEYS else other
            words |= (
                block_map.is_kept(batch, head, query, key, (query < queries) & (key < keys), rules).to(tl.int32) << bit
            )
        tl.store(place, words)
    elif WHOLE:
        tl.store(place, words - is_kept)
