"""The configs of a fused function: those of the built-in row reductions, and a few for what only fused ones do."""

from typing import NamedTuple

import torch
from triton import Config

from kgen.fusion.codegen.kernels import Kernels
from kgen.fusion.problem import FusedProblem
from kgen.rows import configs as rows
from kgen.rows.configs import WARP

# The float32 values that a program may keep, which is most of an SM's registers.
MOST_VALUES = 56 << 10
MOST_BUFFERED_BYTES = 256 << 10
SUMMING_TILE, LONE_WARP_TILE = 4096, 1024


class Space(NamedTuple):
    """All that the configs depend on."""

    rows: rows.Space
    kernels: Kernels
    held: int
    """How many values a tile has for each element: one for each input, and for each accumulated output."""

    @classmethod
    def of(cls, problem: FusedProblem) -> "Space":
        kernels, layout = problem.kernels, problem.rows
        loads = [kernels.load_of(node) for node in kernels.nodes if node.op == "input" and node.kind != "bool"]
        dtype = torch.bfloat16 if problem.dtype.itemsize < 4 else torch.float32
        n, count, run = map(problem.bucket, ("n", "rows", "run"))
        traits = loads.count("tile") > 1, kernels.reads < 2, True
        space = rows.Space("", dtype, layout.inner, layout.crosswise, layout.vectorised, n, count, run, *traits)
        return cls(space, kernels, loads.count("tile") + loads.count("column") + len(kernels.accumulated))


def pointwise(space: Space) -> list[Config]:
    if space.kernels.reducing_passes:
        return []
    shapes = [(16, 4), (8, 8), (8, 4)] if space.rows.dtype.itemsize == 2 else [(8, 4), (4, 8), (16, 4)]
    configs = []
    for depth, warps in shapes:
        tile = min(space.rows.n, depth * WARP * warps // space.rows.width)
        values = {"ROWS": min(space.rows.run, depth * WARP * warps // tile), "TILE": tile}
        configs.append(Config(values | ({"STAGES": 1, "waves": 8} if space.kernels.accumulated else {}), warps))
    return rows.distinct(configs)


def one_tile(space: Space) -> list[Config]:
    if not space.kernels.reducing_passes:
        return []
    if not space.kernels.accumulated:
        return rows.one_tile(space.rows)
    count = min(space.rows.run, max(space.rows.width, SUMMING_TILE // space.rows.n))
    if (elements := count * space.rows.n) * space.held > MOST_VALUES:
        return []
    # Depth, STAGES and programs for each SM. Few programs with many loads under way leave few partial sums to add.
    shapes = [(16, 4, 1), (16, 3, 2), (32, 4, 1), (8, 1, 4)]
    if elements > SUMMING_TILE:
        shapes = [(16, 3, 1), (32, 3, 1), (16, 1, 1), (32, 1, 1)]
    return rows.distinct(
        Config(
            {"ROWS": count, "TILE": space.rows.n, "STAGES": stages, "waves": waves * max(1, SUMMING_TILE // elements)},
            num_warps=max(1, elements // (WARP * depth)),
        )
        for depth, stages, waves in shapes
        if stages == 1 or stages * elements * space.held * space.rows.dtype.itemsize <= MOST_BUFFERED_BYTES
    )


def online(space: Space) -> list[Config]:
    if not space.kernels.reducing_passes or space.kernels.accumulated:
        return []
    return rows.online(space.rows) + (
        [Config({"ROWS": 1, "TILE": LONE_WARP_TILE}, 1)] if _suits_lone_warps(space, 1) else []
    )


def _suits_lone_warps(space: Space, parts: int) -> bool:
    """Each statistic of each tile is a reduction across the program. Within one warp that takes no barrier."""
    is_read_once = space.kernels.reads == 1 and not space.rows.crosswise and space.rows.vectorised
    return is_read_once and space.rows.rows * parts >= 1024 and space.rows.n >= 4 * parts * LONE_WARP_TILE


def split(space: Space) -> list[Config]:
    if not space.kernels.reducing_passes:
        return []
    if not space.kernels.accumulated:
        parts = min(128, space.rows.n // (8 * LONE_WARP_TILE))
        lone = [Config({"ROWS": 1, "TILE": LONE_WARP_TILE, "PARTS": parts}, 1)]
        return (lone if parts > 1 and _suits_lone_warps(space, parts) else []) + rows.split(space.rows)
    width = space.rows.width
    if space.rows.n * width < 8192 and one_tile(space):
        return []
    tile = min(space.rows.n, SUMMING_TILE // 2 // width)
    parts = max(1, min(1024 * width // space.rows.rows, space.rows.n // tile, 64))
    return [Config({"ROWS": width, "TILE": tile, "PARTS": parts}, num_warps=4)]


def cluster(space: Space) -> list[Config]:
    return [] if space.kernels.reads < 2 or space.kernels.accumulated else rows.cluster(space.rows)


def shared(space: Space) -> list[Config]:
    if space.kernels.reads < 2 or space.kernels.accumulated:
        return []
    configs = rows.shared(space.rows)
    if not configs or space.rows.crosswise or not space.rows.vectorised or space.rows.reads_two:
        return configs
    # Where there is much arithmetic, it pays to run more programs at once.
    first = configs[0]
    return [*configs, Config(first.kwargs, first.num_warps, maxnreg=64)]
