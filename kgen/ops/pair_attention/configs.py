"""The configs worth timing for a bucket, for each kernel, the best guess first.

They are the neighbourhood of what won wide searches on an H100. Each list of plain Triton configs ends in one that
fits the 99 KiB of shared memory of the smallest GPUs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import Config

from kgen.ops.attention.descriptors import CONSUMER_ROWS
from kgen.ops.pair_attention.problems import PairProblem
from kgen.primitives.attention.heads import padded

# Less 1 KiB for the pipelines' barriers.
HOPPER_SHARED_BYTES = 226 << 10

Shapes = Sequence[tuple[int, ...]]
"""For plain Triton: ROWS, KEYS, warps, stages and perhaps the most registers."""


class Space(NamedTuple):
    """All that the configs depend on. The sizes are a bucket's upper bounds."""

    dtype: torch.dtype
    width: int
    """The head size, padded."""
    queries: int
    keys: int
    bias_bytes: int
    """Of one element, or 0 for no bias."""
    gated: bool

    @classmethod
    def of(cls, problem: PairProblem) -> "Space":
        queries, keys = map(problem.bucket, ("queries", "keys"))
        bias_bytes = problem.tables["bias"].buffer.element_size() if "bias" in problem.tables else 0
        width, gated = padded(problem.shape.HEAD.value), "gate" in problem.tensors
        return cls(problem.dtype, width, padded(queries), keys, bias_bytes, gated)


def online(space: Space) -> list[Config]:
    return _plain(space, narrow=[(128, 32, 4, 3), (64, 64, 4, 3)], wide=[(64, 64, 4, 2), (64, 32, 4, 2)])


def dq(space: Space) -> list[Config]:
    return _plain(space, narrow=[(128, 32, 4, 3), (64, 32, 4, 3)], wide=[(64, 64, 4, 2), (64, 32, 4, 2)])


def dkv(space: Space) -> list[Config]:
    """A cap on the registers lets a fourth program share the SM."""
    wide = [(64, 64, 4, 2), (32, 64, 4, 2)]
    return _plain(space, narrow=[(32, 64, 4, 3, 128)], wide=wide[space.width > 64 :])


def dbias(space: Space) -> list[Config]:
    return _plain(space, narrow=[(64, 64, 4, 3, 168)], wide=[(64, 32, 4, 2)])


def hopper(space: Space) -> list[Config]:
    """SHARERS, QUERY_TILES and KEYS. Which grid of consumers wins depends most on how evenly it divides the queries."""
    shapes = [(2, 2, 64), (1, 4, 64), (4, 1, 64)] if space.width <= 32 else [(1, 2, 128), (2, 2, 64), (1, 2, 64)]
    return [config for shape in shapes if (config := _filling_shared_memory(space, *shape))]


def _filling_shared_memory(space: Space, sharers: int, query_tiles: int, keys: int) -> Config | None:
    block_bytes = sharers * query_tiles * CONSUMER_ROWS * space.width * 2
    stage = keys * (sharers * (2 * space.width * 2 + 4) + query_tiles * CONSUMER_ROWS * space.bias_bytes)
    for stages, block_stages in (4, 2), (3, 2), (2, 2), (2, 1):
        if stages * stage + block_bytes * (1 + block_stages * (1 + space.gated)) <= HOPPER_SHARED_BYTES:
            tiles = {"SHARERS": sharers, "QUERY_TILES": query_tiles, "KEYS": keys}
            return Config(tiles | {"STAGES": stages, "BLOCK_STAGES": block_stages})
    return None


def _plain(space: Space, narrow: Shapes, wide: Shapes) -> list[Config]:
    """Narrow heads have 32 elements at most."""
    shapes: Shapes
    if space.dtype == torch.float32:  # two warps stay off wgmma: see kgen.primitives.attention.matmul
        shapes = [(32, 32, 2, 2)] if space.width <= 32 else [(32, 32, 2, 1)] if space.width == 64 else [(16, 16, 2, 1)]
    else:
        shapes = narrow if space.width <= 32 else wide
    configs = [
        Config({"ROWS": min(rows, space.queries), "KEYS": min(keys, space.keys)}, warps, stages, 1, *registers)
        for rows, keys, warps, stages, *registers in shapes
    ]
    return list(dict.fromkeys(configs))
