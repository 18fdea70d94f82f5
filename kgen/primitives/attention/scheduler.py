"""The tile scheduler: assigns blocks of rows to persistent programs, so that all finish together.

Causal blocks differ in how many tiles they meet, so round-robin would leave some programs with all the long ones.
Heads are taken a *section* at a time, so that those in flight stay in L2. Within a section, blocks are sorted by
length, rising and falling in alternate sections. Programs take them in a snake order, 0 to P - 1 and then P - 1 to 0,
which gives each program about the same work.
"""

import triton
import triton.language as tl


@triton.jit
def _snake_position(iteration):
    return tl.where(iteration % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))


@triton.jit
def iterations(heads, blocks):
    """How many blocks this program gets, of `blocks` for each head."""
    whole = heads * blocks // tl.num_programs(0)
    return whole + (_snake_position(whole) < heads * blocks % tl.num_programs(0)).to(tl.int32)


@triton.jit
def assignment(iteration, heads, blocks, section_heads):
    """The head of this iteration's block, and its rank by length, from 0 for the longest."""
    index = iteration * tl.num_programs(0) + _snake_position(iteration)
    last = heads // section_heads - 1
    section = tl.minimum(index // (section_heads * blocks), last)
    within = index - section * section_heads * blocks
    # The heads left over join the last section. In a small one of their own, long blocks would start last.
    width = tl.where(section == last, heads - last * section_heads, section_heads)
    is_falling = (last - section) % 2 == 0  # the last must end on short blocks
    rank = tl.where(is_falling, within // width, blocks - 1 - within // width)
    return section * section_heads + within % width, rank
