"""Launches the kernels that list a mask's tiles: see kgen.primitives.attention.tile_lists."""

from collections.abc import Callable
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer, Variant
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.scores import Rules
from kgen.primitives.attention.tile_lists import RANKED_AT_ONCE, TileLists, Tiling, list_tiles, order_blocks
from kgen.primitives.tiles import tag, untag
from kgen.strides import ceil_div

# A smaller call takes under 50 microseconds on an H100, and would feel one more launch.
FEWEST_SCORES = 1 << 25
# Up to so many rows, reading the keys takes longer than the products.
FREE_ROWS = 128


def skips_tiles(problem: AttentionProblem) -> bool:
    mask, (groups, queries, keys) = problem.rules.mask, map(problem.bucket, ("groups", "queries", "keys"))
    scores = groups * max(queries * problem.group, FREE_ROWS) * keys
    is_worth_it = mask is not None and mask.ptr.dtype == torch.bool and scores >= FEWEST_SCORES
    return is_worth_it or problem.rules.blocks is not None


class Lister:
    """Each method launches what a kernel's lists need, if it should have any, and gives the rules that hold them."""

    def __init__(self, problem: AttentionProblem, list_tiles: Any, order_blocks: Any) -> None:
        self._problem, self._list_tiles, self._order_blocks = problem, list_tiles, order_blocks

    def of_rows(self, chosen: Arguments) -> Rules:
        """For a plain kernel that holds ROWS queries of a group, and takes KEYS keys at a time."""
        return self.listed(chosen["ROWS"], chosen["KEYS"], rows_per_query=self._problem.group)

    def of_keys(self, chosen: Arguments) -> Rules:
        return self.listed(chosen["KEYS"], chosen["ROWS"], of_keys=True)

    def listed(
        self, block: int, tile: int, *, of_keys: bool = False, rows_per_query: int = 1, is_persistent: bool = False
    ) -> Rules:
        problem, rules = self._problem, self._problem.rules
        if not skips_tiles(problem):
            return rules
        has_heads = untag(rules.mask.strides[-1]) != 0 if rules.blocks is None else rules.blocks.ptr.shape[1] > 1
        sharers, members = (1, problem.group) if has_heads else (untag(problem.shape.kv_heads), 1)
        own, other = (problem.keys, problem.queries) if of_keys else (problem.queries * rows_per_query, problem.keys)
        sets, blocks, pitch = problem.groups // sharers, ceil_div(own, block), 2 + ceil_div(other, tile)
        lists = TileLists(Buffer((sets, blocks, pitch), torch.int32), *map(tag, (sharers, blocks, pitch)))
        rules = rules._replace(tiles=lists)
        if rules.blocks is not None:
            rows, keys = (tile, block) if of_keys else (block, tile)
            fits = rules.BLOCK_QUERIES.value * rows_per_query % rows == 0 and rules.BLOCK_KEYS.value % keys == 0
            rules = rules._replace(MIXES_BLOCKS=constexpr(not fits or members > 1))
        tiling = Tiling(*map(constexpr, (of_keys, block, tile, rows_per_query, is_persistent and not of_keys)))
        warps = 8 if rules.blocks is None else 2
        self._list_tiles[(sets * blocks,)](members, problem.shape, rules, tiling, num_warps=warps)
        if is_persistent:
            self._order_blocks[(sets * ceil_div(blocks, RANKED_AT_ONCE.value),)](lists)
        return rules


def with_lister(name: str, kernels: Callable[[Any], list[Any]], launch: Callable[..., None], **more: Any) -> Variant:
    """A variant whose `launch` gets a Lister before its kernels."""
    return Variant(
        name,
        lambda problem: [list_tiles, order_blocks, *kernels(problem)],
        lambda problem, first, second, *rest: launch(problem, Lister(problem, first, second), *rest),
        **more,
    )
