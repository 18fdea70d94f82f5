"""Launches the kernels that list a mask's tiles: see kgen.primitives.attention.tile_lists."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer, Variant
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.kernels import Arguments
from kgen.primitives.attention.captured import marked
from kgen.primitives.attention.heads import LIFT
from kgen.primitives.attention.mask_bits import CHUNK, WORDS, MaskBits, write_bits
from kgen.primitives.attention.scores import Rules
from kgen.primitives.attention.tile_lists import RANKED_AT_ONCE, TileLists, Tiling, list_tiles, order_blocks
from kgen.primitives.tiles import tag, untag
from kgen.strides import broadcast_strides, ceil_div

# A smaller call takes under 50 microseconds on an H100, and would feel one more launch.
FEWEST_SCORES = 1 << 25
# Up to so many rows, reading the keys takes longer than the products.
FREE_ROWS = 128
KERNELS = list_tiles, order_blocks, write_bits


def skips_tiles(problem: AttentionProblem) -> bool:
    mask, (groups, queries, keys) = problem.rules.mask, map(problem.bucket, ("groups", "queries", "keys"))
    scores = groups * max(queries * problem.group, FREE_ROWS) * keys
    is_worth_it = mask is not None and mask.ptr.dtype == torch.bool and scores >= FEWEST_SCORES
    return is_worth_it or problem.rules.blocks is not None


class Lister:
    """Each method launches what a kernel's lists need, if it should have any, and gives the rules that hold them."""

    def __init__(self, problem: AttentionProblem, kernels: Sequence[Any]) -> None:
        self._problem, (self._list_tiles, self._order_blocks, self._write_bits) = problem, kernels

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
        if rules.blocks is None:
            has_heads = untag(rules.mask.strides[-1] - LIFT.value) != 0
        else:
            has_heads = rules.blocks.ptr.shape[1] > 1
        sharers, members = (1, problem.group) if has_heads else (untag(problem.shape.kv_heads), 1)
        own, other = (problem.keys, problem.queries) if of_keys else (problem.queries * rows_per_query, problem.keys)
        sets, blocks, pitch = problem.groups // sharers, ceil_div(own, block), 2 + ceil_div(other, tile)
        lists = TileLists(Buffer((sets, blocks, pitch), torch.int32), *map(tag, (sharers, blocks, pitch)))
        rules = rules._replace(tiles=lists)
        tiling = Tiling(*map(constexpr, (of_keys, block, tile, rows_per_query, is_persistent and not of_keys)))
        warps = 8 if rules.blocks is None else 2
        self._list_tiles[(sets * blocks,)](members, problem.shape, rules, tiling, num_warps=warps)
        if is_persistent:
            self._order_blocks[(sets * ceil_div(blocks, RANKED_AT_ONCE.value),)](lists)
        if rules.blocks is None:
            return rules
        rows, keys = (tile, block) if of_keys else (block, tile)

        def straddles(height: int, width: int) -> bool:
            return bool(height * rows_per_query % rows or width % keys or members > 1)

        if problem.mask_matrices is not None:
            return self._with_bits(rules, *problem.mask_matrices, of_keys, whole=straddles(CHUNK.value, CHUNK.value))
        return rules._replace(MIXES_BLOCKS=constexpr(straddles(rules.BLOCK_QUERIES.value, rules.BLOCK_KEYS.value)))

    def _with_bits(self, rules: Rules, batch: int, heads: int, of_keys: bool, *, whole: bool) -> Rules:
        problem, size = self._problem, CHUNK.value
        rows, columns = ceil_div(problem.queries, size), ceil_div(problem.keys, size)
        own, other = (columns, rows) if of_keys else (rows, columns)
        # The last block of a kernel may reach two chunks past the last line.
        bits = Buffer((batch, heads, other, (own + 2) * size, WORDS.value), torch.int32)
        rules = rules._replace(bits=MaskBits(bits, *map(marked, broadcast_strides(bits)[:3])))
        mixes = constexpr(bool(rules.BLOCK_QUERIES.value % size or rules.BLOCK_KEYS.value % size))
        arguments = heads, problem.shape, rules._replace(MIXES_BLOCKS=mixes), of_keys, whole
        self._write_bits[(batch * heads * rows * columns,)](*arguments, num_warps=8, num_stages=1)
        return rules._replace(MASK_MOD=None, mask_values=None)  # so one binary serves all masks


def with_lister(name: str, kernels: Callable[[Any], list[Any]], launch: Callable[..., None], **more: Any) -> Variant:
    """A variant whose `launch` gets a Lister before its kernels."""
    return Variant(
        name,
        lambda problem: [*KERNELS, *kernels(problem)],
        lambda problem, *own: launch(problem, Lister(problem, own[: len(KERNELS)]), *own[len(KERNELS) :]),
        **more,
    )
