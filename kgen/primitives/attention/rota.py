"""Deals blocks of rows to persistent programs, so that all finish together though causal blocks differ in length.

Heads go in sections, so that those in flight stay in L2. Within a section, blocks are sorted by length, and the
sections rise and fall in turn. Dealt back and forth like cards, such a slope evens out.
"""

import triton
import triton.language as tl


@triton.jit
def _seat(turn):
    return tl.where(turn % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))


@triton.jit
def turns(heads, blocks):
    """How many blocks this program gets."""
    whole = heads * blocks // tl.num_programs(0)
    return whole + (_seat(whole) < heads * blocks % tl.num_programs(0)).to(tl.int32)


@triton.jit
def dealt(turn, heads, blocks, section_heads):
    """The head of this turn's block, and its rank by length, from 0 for the longest."""
    index = turn * tl.num_programs(0) + _seat(turn)
    section, within = index // (section_heads * blocks), index % (section_heads * blocks)
    width = tl.minimum(section_heads, heads - section * section_heads)
    is_falling = (tl.cdiv(heads, section_heads) - section) % 2 == 1  # the last must end on short blocks
    rank = tl.where(is_falling, within // width, blocks - 1 - within // width)
    return section * section_heads + within % width, rank
