"""The configs worth timing for a bucket, for each kernel, the best guess first.

They are the neighbourhood of what won wide searches on an H100. Each list of plain Triton configs ends in one that
fits the 99 KiB of shared memory of the smallest GPUs.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from triton import Config

from kgen.ops.attention.problems import AttentionProblem
from kgen.primitives.attention.heads import padded

# A split pays only while there are few rows, and too few groups to fill the GPU.
MOST_SPLIT_ROWS, MOST_SPLIT_GROUPS, FEWEST_SPLIT_KEYS, MOST_PARTS = 128, 512, 512, 128


class Space(NamedTuple):
    """All that the configs depend on. The sizes are a bucket's upper bounds."""

    dtype: torch.dtype
    width: int
    """The larger head size, padded."""
    groups: int
    queries: int
    rows: int
    """The queries of a whole group."""
    keys: int

    @classmethod
    def of(cls, problem: AttentionProblem) -> "Space":
        width = padded(max(problem.shape.HEAD.value, problem.shape.VALUE_HEAD.value))
        groups, queries, keys = map(problem.bucket, ("groups", "queries", "keys"))
        return cls(problem.dtype, width, groups, queries, padded(queries * problem.group), keys)

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


def one_tile(space: Space) -> list[Config]:
    if space.keys > 256 or space.keys * space.row_bytes > 1 << 15:
        return []
    return _plain(space, [(64, space.keys, 4, 1)])


def online(space: Space) -> list[Config]:
    if space.dtype == torch.float32:
        shapes = [(64, 32, 4, 2), (32, 32, 4, 1)] if space.width <= 128 else [(32, 16, 4, 1)]
    elif space.rows <= 32:
        shapes = [(32, 64, 4, 3), (32, 32, 2, 2)]
    elif space.width <= 64:
        shapes = [(128, 64, 8, 3), (64, 64, 4, 3)]
    elif space.width == 128:
        shapes = [(128, 64, 8, 3), (64, 64, 4, 3), (64, 32, 4, 2)]
    else:
        shapes = [(128, 64, 8, 2), (64, 32, 4, 1)]
    return _plain(space, shapes)


def split(space: Space) -> list[Config]:
    """`waves` is how many programs each processor should get."""
    if space.rows > MOST_SPLIT_ROWS or space.groups > MOST_SPLIT_GROUPS or space.keys < FEWEST_SPLIT_KEYS:
        return []
    keys = min(64, (1 << 14) // space.row_bytes, space.keys)
    shapes = [(keys, 4, 3, 2), (keys, 4, 2, 4)]
    return [
        Config({"ROWS": min(space.rows, 64), "KEYS": keys, "waves": waves, "EARLY": False}, num_warps=warps, num_stages=stages)
        for keys, warps, stages, waves in shapes
    ]


def dq(space: Space) -> list[Config]:
    if space.dtype == torch.float32:
        return _plain(space, [(32, 32, 4, 1)] if space.width <= 64 else [(16, 16, 4, 1)])
    return _plain(space, [(64, 64, 4, 2), (64, 32, 4, 2)] if space.width <= 128 else [(64, 32, 4, 2), (32, 32, 4, 1)])


def dkv(space: Space) -> list[Config]:
    if space.dtype == torch.float32:
        return _plain(space, [(32, 32, 4, 1)] if space.width <= 64 else [(16, 16, 4, 1)])
    return _plain(space, [(64, 64, 4, 2), (32, 64, 4, 2)] if space.width <= 128 else [(32, 64, 8, 2), (32, 32, 4, 1)])


def hopper(space: Space) -> list[Config]:
    if space.width <= 64:
        shapes = [(4, 64, 6, 2), (3, 128, 3, 2), (2, 128, 3, 2)]
    elif space.width == 128:
        shapes = [(2, 128, 2, 2)]
    else:
        shapes = [(2, 32, 3, 1)]
    return [Config(c.kwargs | {"OVERLAP": 3}) for c in _hopper("KEYS", shapes)]


def dq_hopper(space: Space) -> list[Config]:
    return [Config(c.kwargs | {"OVERLAP": 1}) for c in _hopper("KEYS", [(2, 128, 3, 2)] if space.width <= 64 else [(2, 128, 2, 1)])]


def dkv_hopper(space: Space) -> list[Config]:
    return _hopper("ROWS", [(2, 64, 3, 2)] if space.width <= 64 else [(2, 64, 2, 1)])


def _plain(space: Space, shapes: Iterable[tuple[int, int, int, int]]) -> list[Config]:
    configs = [
        Config({"ROWS": min(rows, space.rows), "KEYS": min(keys, space.keys)}, num_warps=warps, num_stages=stages)
        for rows, keys, warps, stages in shapes
    ]
    return list(dict.fromkeys(configs))


def _hopper(tile: str, shapes: Iterable[tuple[int, int, int, int]]) -> list[Config]:
    return [Config(dict(zip(("TEAMS", tile, "STAGES", "AHEAD"), shape, strict=True))) for shape in shapes]
