"""The configs worth timing for a bucket, for each kernel, the best guess first.

They are the neighbourhood of what won wide searches on an H100. Each list of plain Triton configs ends in one that
fits the 99 KiB of shared memory of the smallest GPUs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import Config

from kgen.ops.attention.problems import MOST_KEYS, AttentionProblem
from kgen.primitives.attention.heads import padded

# A split pays only while there are few rows, and too few groups to fill the GPU.
MOST_SPLIT_ROWS, MOST_SPLIT_GROUPS, FEWEST_SPLIT_KEYS, MOST_PARTS = 128, 512, 512, 128
# Writing the pieces of float32 inputs pays only if each is read many times.
FEWEST_SLICED_ROWS = 128
MANY_BLOCKS = 1024

Shapes = Sequence[tuple[int, ...]]
"""For plain Triton: ROWS, KEYS, warps and stages."""


class Space(NamedTuple):
    """All that the configs depend on. The sizes are a bucket's upper bounds."""

    dtype: torch.dtype
    width: int
    """The larger head size, padded."""
    lesser_width: int
    tf32: bool
    groups: int
    group: int
    rows: int
    """The queries of a whole group."""
    keys: int
    register_pressure: bool
    """There is a mask, dropout, a softcap or a user's function, each of which takes registers."""
    has_block_mask: bool

    @classmethod
    def of(cls, problem: AttentionProblem) -> "Space":
        lesser_width, width = sorted(padded(size.value) for size in (problem.shape.HEAD, problem.shape.VALUE_HEAD))
        groups, queries, keys = map(problem.bucket, ("groups", "queries", "keys"))
        rules = problem.rules
        mask_mod = None if problem.mask_matrices else rules.MASK_MOD
        register_pressure = any(
            rule is not None for rule in (rules.mask, rules.dropout, rules.softcap, rules.SCORE_MOD, mask_mod)
        )
        sizes = groups, problem.group, padded(queries * problem.group), keys
        return cls(
            problem.dtype, width, lesser_width, rules.TF32.value, *sizes, register_pressure, rules.blocks is not None
        )

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def mixes_swizzles(self, rows: int, keys: int) -> bool:
        """Whether wgmma's operands would differ in swizzle, which follows their contiguous side up to 128 bytes.

        If two such tiles take turns at one address, ptxas 12.8 may leave a descriptor unset, and the kernel faults.
        Fewer than 64 rows, or than four warps, keep a kernel off wgmma.
        """
        sides, widest = [self.width, self.lesser_width], 64
        if self.tf32:  # whose operands are all contiguous along the side that is summed
            sides, widest = [*sides, rows, keys], 32
        return len({min(side, widest) for side in sides}) > 1


def one_tile(space: Space) -> list[Config]:
    fits = space.keys <= 128 and space.keys * space.row_bytes <= 1 << 15 and space.row_bytes <= 256
    rows = 32 if space.mixes_swizzles(64, space.keys) else 64
    return [Config({"ROWS": min(rows, space.rows), "KEYS": space.keys}, num_stages=1)] if fits else []


def online(space: Space) -> list[Config]:
    if space.dtype == torch.float32:
        narrow = [(64, 64, 4, 2), (128, 64, 8, 2), (64, 32, 4, 1)]
        return _plain(space, _by_width(space, narrow, [(128, 64, 8, 1), (16, 32, 4, 1)], [(16, 16, 4, 1)]))
    if space.width > 256:
        return _plain(space, [(64, 64, 8, 1), (32, 32, 4, 2), (16, 16, 4, 1)])
    if space.rows <= 32:
        return _plain(space, [(32, 64, 4, 3), (32, 128 if space.width <= 128 else 64, 4, 1)])
    return _plain(
        space,
        _by_width(
            space,
            [(64, 64, 4, 3), (128, 64, 4, 3)],
            [(64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2)],
            [(128, 64, 8, 2), (64, 32, 4, 1)],
        ),
    )


def split(space: Space) -> list[Config]:
    """`waves` is how many programs each SM should get. Only unpipelined loads can STREAM."""
    if space.rows > MOST_SPLIT_ROWS or space.groups > MOST_SPLIT_GROUPS or space.keys < FEWEST_SPLIT_KEYS:
        return []
    keys = min(64, (1 << 14) // space.row_bytes)
    rows = min(
        space.rows,
        16 if space.dtype == torch.float32 or space.width > 256 else 32 if space.mixes_swizzles(64, keys) else 64,
    )
    shapes = [(keys, 3, 1), (2 * keys, 1, 2), (2 * keys, 1, 4)] if rows <= 32 else [(keys, 3, 1), (keys, 1, 2)]
    return [
        Config({"ROWS": rows, "KEYS": keys, "STREAM": stages == 1, "waves": waves}, num_stages=stages)
        for keys, stages, waves in shapes
    ]


def dq(space: Space) -> list[Config]:
    if space.dtype == torch.float32:
        return _plain(space, _by_width(space, [(128, 64, 8, 1), (64, 32, 4, 1)], [(16, 32, 4, 1)], [(16, 16, 4, 1)]))
    if space.width > 256:
        return _plain(space, [(64, 32, 8, 1), (16, 16, 4, 1)])
    return _plain(
        space, _by_width(space, [(64, 32, 4, 3)], [(128, 64, 8, 3), (64, 32, 4, 2)], [(128, 32, 8, 2), (32, 32, 4, 1)])
    )


def dkv(space: Space) -> list[Config]:
    if space.dtype == torch.float32:
        return _plain(space, _by_width(space, [(64, 128, 8, 1), (32, 64, 4, 1)], [(32, 16, 4, 1)], [(16, 16, 4, 1)]))
    if space.width > 256:
        return _plain(space, [(32, 32, 8, 2), (16, 16, 4, 1)])
    up_to_128 = [(64, 64, 4, 2), (32, 64, 4, 2)]
    return _plain(space, _by_width(space, up_to_128, up_to_128, [(64, 64, 8, 2), (32, 32, 4, 1)]))


def sliced(space: Space) -> list[Config]:
    is_wide = space.dtype == torch.float32 and space.width >= 128 and space.lesser_width >= 64
    pays = is_wide and min(space.rows, space.keys) >= FEWEST_SLICED_ROWS
    spilling_less = [(64, 32, 4, 3)] if space.width > 128 else []  # for Triton 3.8
    return _plain(space, [(64, 64, 4, 3), (128, 64, 8, 3), *spilling_less] if pays else [])


def hopper(space: Space) -> list[Config]:
    """At small heads exp takes as long as the products. More consumers hide more of it, but have fewer registers."""
    many_consumers = [(3, 128, 4, 2, True), (4, 64, 4, 2, False)]
    if space.register_pressure or space.has_block_mask:  # a block of theirs would meet two of a BlockMask's
        many_consumers = []
    shapes = _by_width(space, [*many_consumers, (2, 128, 4, 2, False)], [(2, 128, 2, 2, True)], [(2, 64, 2, 1, False)])
    return _gluon(("CONSUMERS", "KEYS", "STAGES", "BLOCK_STAGES", "OVERLAP"), shapes)


def dq_hopper(space: Space) -> list[Config]:
    narrow = [(2, 64, 4, 1)] * space.register_pressure
    shapes = _by_width(space, [*narrow, (2, 128, 3, 2)], [*narrow, (2, 128, 2, 1)], [(2, 32, 2, 1)])
    return _gluon(("CONSUMERS", "KEYS", "STAGES", "BLOCK_STAGES"), shapes)


def dkv_hopper(space: Space) -> list[Config]:
    if space.register_pressure:
        shapes = _by_width(space, [(2, 64, 3, 2)], [(2, 32, 4, 1), (2, 64, 2, 1)], [])
    else:
        shapes = _by_width(space, [(2, 128, 3, 2), (2, 64, 3, 2)], [(2, 64, 2, 1)], [])
    return _in_parts(space, 128, _gluon(("CONSUMERS", "ROWS", "STAGES", "BLOCK_STAGES"), shapes))


def wide_hopper(space: Space) -> list[Config]:
    return _in_parts(space, 64, _gluon(("ROWS", "STAGES"), [(64, 2)]))


def unordered_hopper(space: Space) -> list[Config]:
    """Each consumer's half of a tile of dQ is 64 by 64."""
    shapes = [(2, 8192 // space.width, 2, 1)] if space.width in (64, 128) and not space.register_pressure else []
    return _in_parts(space, 128, _gluon(("CONSUMERS", "ROWS", "STAGES", "BLOCK_STAGES"), shapes))


def _in_parts(space: Space, block_keys: int, configs: list[Config]) -> list[Config]:
    """Few blocks of keys cannot keep every SM busy. Then the first config is also offered with each group in parts."""
    blocks, divisors = space.groups * space.keys // block_keys, [n for n in range(2, 17) if space.group % n == 0]
    # Each part has its own dK and dV in fp32, and the last bucket's keys have no bound.
    if blocks >= MANY_BLOCKS or not divisors or space.keys >= MOST_KEYS:
        return configs
    counts = {
        next((n for n in divisors if n * blocks >= least), divisors[-1]) for least in (MANY_BLOCKS // 4, MANY_BLOCKS)
    }
    return configs + [Config(first.kwargs | {"PARTS": count}) for first in configs[:1] for count in sorted(counts)]


def _by_width(space: Space, up_to_64: Shapes, at_128: Shapes, at_256: Shapes) -> Shapes:
    return up_to_64 if space.width <= 64 else at_128 if space.width == 128 else at_256


def _plain(space: Space, shapes: Shapes) -> list[Config]:
    configs = []
    for most_rows, most_keys, warps, stages in shapes:
        rows, keys = min(most_rows, space.rows), min(most_keys, space.keys)
        if space.mixes_swizzles(rows, keys) and max(rows, keys) >= 64:
            rows, keys, warps = min(rows, 32), min(keys, 32), 2
        configs.append(Config({"ROWS": rows, "KEYS": keys}, num_warps=warps, num_stages=stages))
    return list(dict.fromkeys(configs))


def _gluon(names: Sequence[str], shapes: Shapes) -> list[Config]:
    return [Config(dict(zip(names, shape, strict=True))) for shape in shapes]
