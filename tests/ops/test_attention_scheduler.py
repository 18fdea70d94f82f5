"""The tile scheduler of the persistent attention kernels."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE

from kgen.primitives.attention import scheduler

PROGRAMS = 132


@triton.jit
def note_owners(owners, heads, blocks, section_heads):
    for iteration in range(scheduler.iterations(heads, blocks)):
        head, rank = scheduler.assignment(iteration, heads, blocks, section_heads)
        tl.atomic_add(owners + head * blocks + rank, tl.num_programs(0) + tl.program_id(0))


@pytest.mark.parametrize("heads, blocks, section_heads", [(32, 27, 10), (9, 33, 8), (16, 32, 8), (5, 128, 2)])
def test_each_block_goes_to_one_program_and_all_get_about_the_same_work(heads, blocks, section_heads):
    owners = torch.full((heads, blocks), -PROGRAMS, dtype=torch.int32, device=DEVICE)
    note_owners[(PROGRAMS,)](owners, heads, blocks, section_heads)
    assert owners.min() >= 0 and owners.max() < PROGRAMS
    tiles = torch.arange(blocks, 0, -1.0, device=DEVICE).repeat(heads)
    work = owners.flatten().bincount(tiles)
    assert work.max() < 1.1 * work.mean()
