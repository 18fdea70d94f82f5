"""Dropout as a hash of (seed, head, query, key), so that tiles of any shape and direction draw the same.

Philox yields four numbers at a time, which would tie the draw to how one kernel lays out its tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention.heads import token_of
from kgen.primitives.tiles import untag

# Chris Wellons's "lowbias32" multipliers.
FIRST, SECOND = tl.constexpr(0x7FEB352D), tl.constexpr(0x846CA68B)
DRAW_BITS = tl.constexpr(24)


class Dropout(NamedTuple):
    seed: Any
    """Points to an int64, so that each replay of a CUDA graph reads a new one."""
    threshold: Any
    """Tagged. Draws below it are dropped."""
    boost: Any
    """1 / (1 - p)."""


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * FIRST
    x = (x ^ (x >> 15)) * SECOND
    return x ^ (x >> 16)


@triton.jit
def dropped(tile, rows, key, rules):
    """The tile with zeros where it is dropped. `boosted` applies the 1 / (1 - p), once, to a sum of such tiles."""
    if rules.dropout is not None:
        seed = tl.load(rules.dropout.seed)
        of_row = _mix(_mix(rows.head_number.to(tl.uint32) ^ seed.to(tl.uint32)) + token_of(rows).to(tl.uint32))
        of_key = _mix(key.to(tl.uint32) + (seed >> 32).to(tl.uint32))
        # Both are well mixed already. What is left to do for each element is to hide that they were xored.
        x = (of_row ^ of_key) * FIRST
        draw = ((x ^ (x >> 15)) * SECOND) >> (32 - DRAW_BITS)
        tile = tl.where(draw.to(tl.int32) >= untag(rules.dropout.threshold), tile, 0.0)
    return tile


@triton.jit
def boosted(x, rules):
    if rules.dropout is not None:
        x = x * rules.dropout.boost
    return x
