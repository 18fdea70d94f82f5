"""Attention's own variants, after a launch that maps the BlockMask, and before those for captured gradients."""

from dataclasses import replace
from typing import Any

import torch

from kgen.autotune import Buffer, Variant
from kgen.ops.attention import plain, tile_lists
from kgen.ops.attention.configs import Space
from kgen.ops.attention.hopper import UNORDERED_BACKWARD
from kgen.ops.attention.op import Attention, AttentionBackward
from kgen.ops.flex_attention.problems import FlexProblem
from kgen.primitives.attention.block_map import map_blocks
from kgen.primitives.attention.captured import Sums, finish_sums, marked
from kgen.strides import broadcast_strides, ceil_div

MOST_COPIES, MOST_COPIED = 64, 1 << 22
FINISHED_AT_ONCE = 512
# Each score adds one term for each load of a tensor. The integer sums have room for so many.
LOADS = 16


def _launch_map(problem: FlexProblem, kernel: Any) -> None:
    if problem.rules.blocks is None:
        return
    kinds, lists = problem.rules.blocks.ptr, list[Any]([None] * 6)
    for place, (counts, indices) in enumerate(problem.lists):
        layout = *broadcast_strides(counts), *broadcast_strides(indices), indices.shape[-1]
        lists[3 * place : 3 * place + 3] = counts, indices, tuple(map(marked, layout))
    kernel[(kinds.numel() // kinds.shape[-1],)](kinds, *kinds.shape[1:], *lists, num_warps=1)


def _gradient_kernels(problem: FlexProblem) -> list[Any]:
    terms, add = (plain.attention_kernel("attention_backward", name, problem.dtype) for name in ("terms", "dcaptured"))
    return [terms, add, finish_sums, *tile_lists.KERNELS]


def _launch_gradients(problem: FlexProblem, find_terms: Any, add: Any, finish: Any, *listing: Any) -> None:
    if (gradients := problem.others.get("dcaptured")) is None or not (count := gradients.numel()):
        return
    size, copies = plain.square_tile(Space.of(problem)), max(1, min(MOST_COPIES, MOST_COPIED // count))
    sums = Sums(Buffer((copies, count), torch.int64 if problem.sums_in_order else torch.float32, zeroed=True))
    if problem.sums_in_order:
        terms = problem.groups * problem.group * problem.queries * problem.keys * LOADS
        sums = sums._replace(largest=Buffer((), torch.int32, zeroed=True), headroom=2.0**62 / terms)
    arguments = problem.arguments("q", "k", "v", "dout") | {
        "rules": tile_lists.Lister(problem, listing).listed(size, size)
    }
    arguments |= {
        "terms": plain.launch_terms(problem, find_terms),
        "starts": problem.starts,
        "ROWS": size,
        "KEYS": size,
    }
    programs = problem.groups * problem.group * ceil_div(problem.queries, size)
    for one in [sums._replace(ptr=None)] * problem.sums_in_order + [sums]:
        add[(programs,)](
            **arguments, sums=one, count=count, copies=copies, ADD_GRADIENTS=problem.add_gradients, num_stages=1
        )
    finish[(ceil_div(count, FINISHED_AT_ONCE),)](sums, gradients, count, copies, FINISHED_AT_ONCE)


def _around(variant: Any) -> Variant:
    def kernels(problem: FlexProblem) -> list[Any]:
        return [map_blocks, *variant.kernels(problem), *_gradient_kernels(problem)]

    def launch(problem: FlexProblem, map_blocks: Any, *rest: Any) -> None:
        _launch_map(problem, map_blocks)
        own = len(variant.kernels(problem))
        variant.launch(problem, *rest[:own])
        _launch_gradients(problem, *rest[own:])

    return replace(variant, kernels=kernels, launch=launch, renamed={})


# A kernel of one tile reads no list.
FORWARD = [_around(variant) for variant in Attention.variants if variant is not plain.ONE_TILE]
BACKWARD = [_around(variant) for variant in AttentionBackward.variants if variant is not UNORDERED_BACKWARD]
