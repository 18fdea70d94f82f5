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
SMALLEST_SUMMING_TILE = 2048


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
    shapes = [(8, 4), (16, 4), (32, 4)] if space.rows.dtype.itemsize == 2 else [(8, 4), (4, 4), (16, 4)]
    if space.kernels.accumulated:
        shapes = [(16, 4), (8, 4)]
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
    count = min(space.rows.run, max(space.rows.width, SMALLEST_SUMMING_TILE // space.rows.n))
    if (elements := count * space.rows.n) * space.held > MOST_VALUES:
        return []
    values = {"ROWS": count, "TILE": space.rows.n, "waves": min(16, max(1, 8192 // elements))}
    return rows.distinct(
        Config(values | {"STAGES": stages}, max(1, elements // (WARP * depth)))
        for depth, stages in [(16, 3), (32, 3), (16, 1), (8, 1)]
        if elements <= depth * WARP * rows.MOST_WARPS
    )


def online(space: Space) -> list[Config]:
    return rows.online(space.rows) if space.kernels.reducing_passes and not space.kernels.accumulated else []


def split(space: Space) -> list[Config]:
    if not space.kernels.reducing_passes:
        return []
    if not space.kernels.accumulated:
        return rows.split(space.rows)
    width = space.rows.width
    if space.rows.n * width < 8192 and one_tile(space):
        return []
    tile = min(space.rows.n, SMALLEST_SUMMING_TILE // width)
    parts = max(1, min(1024 * width // space.rows.rows, space.rows.n // tile, 64))
    return [Config({"ROWS": width, "TILE": tile, "PARTS": parts}, num_warps=4)]


def shared(space: Space) -> list[Config]:
    kernels = space.kernels
    return rows.shared(space.rows) if kernels.reads > 1 and not kernels.accumulated else []
