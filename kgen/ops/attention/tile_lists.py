"""Launches the kernel that lists a boolean mask's tiles: see kgen.primitives.attention.tile_lists."""

from collections.abc import Callable
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.scores import Rules
from kgen.primitives.attention.tile_lists import TileLists, Tiling
from kgen.primitives.tiles import tag, untag
from kgen.strides import ceil_div

# A smaller call takes under 50 microseconds on an H100, and would feel one more launch.
FEWEST_SCORES = 1 << 25
# Up to so many rows, reading the keys takes longer than the products.
FREE_ROWS = 128


def skips_tiles(problem: AttentionProblem) -> bool:
    mask, (groups, queries, keys) = problem.rules.mask, map(problem.bucket, ("groups", "queries", "keys"))
    scores = groups * max(queries * problem.group, FREE_ROWS) * keys
    return mask is not None and mask.ptr.dtype == torch.bool and scores >= FEWEST_SCORES


def listed(
    problem: AttentionProblem,
    list_tiles: Any,
    block: int,
    tile: int,
    *,
    of_keys: bool = False,
    rows_per_query: int = 1,
    from_first: bool = False,
) -> Rules:
    """Launches `list_tiles` if that can pay, and gives the rules that hold its lists."""
    if not skips_tiles(problem):
        return problem.rules
    has_heads = untag(problem.rules.mask.strides[-1]) != 0
    sharers, members = (1, problem.group) if has_heads else (untag(problem.shape.kv_heads), 1)
    own, other = (problem.keys, problem.queries) if of_keys else (problem.queries * rows_per_query, problem.keys)
    shape = problem.groups // sharers, ceil_div(own, block), 2 + ceil_div(other, tile)
    rules = problem.rules._replace(tiles=TileLists(Buffer(shape, torch.int32), *map(tag, (sharers, *shape[1:]))))
    tiling = Tiling(*map(constexpr, (of_keys, block, tile, rows_per_query, from_first)))
    list_tiles[(shape[0] * shape[1],)](members, problem.shape, rules, tiling, num_warps=8)
    return rules


def of_rows(problem: AttentionProblem, list_tiles: Any) -> dict[str, Callable[[Arguments], Rules]]:
    """The `rules` of a plain kernel that holds ROWS queries of a group, and takes KEYS keys at a time."""
    return {
        "rules": lambda chosen: listed(
            problem, list_tiles, chosen["ROWS"], chosen["KEYS"], rows_per_query=problem.group
        )
    }
