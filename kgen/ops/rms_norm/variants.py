"""The variants of the backward pass: their configs, decorators and launches.

`waves` is how many programs each SM gets, and STAGES how many blocks of rows each has under way.
"""

from functools import cache
from typing import Any

import torch
from triton import Config

from kgen.autotune import Buffer, Variant, autotune, current_gpu, heuristics
from kgen.ops.kernels import Arguments
from kgen.rows.configs import WARP, Space
from kgen.rows.problem import RowProblem
from kgen.strides import ceil_div
from kgen.templates.kernels import kernel_of

# x, dy, the weight and its gradient are all in registers.
LARGEST_TILE, SMALLEST_TILE = 16384, 2048
MERGE_DEPTH, MERGE_WIDTH = 128, 32


def one_tile_configs(space: Space) -> list[Config]:
    rows = min(space.run, max(space.width, SMALLEST_TILE // space.n))
    if (elements := rows * space.n) > LARGEST_TILE:
        return []
    # Depth and STAGES. More than two programs of 4096 elements on an SM only make more partials to add.
    shapes = [(32, 1), (16, 1)] if elements == LARGEST_TILE else [(32, 3), (16, 4), (8, 1)]
    values = {"ROWS": rows, "TILE": space.n, "waves": min(16, max(1, 8192 // elements))}
    return [Config(values | {"STAGES": stages}, max(1, elements // (WARP * depth))) for depth, stages in shapes]


def looped_configs(space: Space) -> list[Config]:
    if space.n * space.width < LARGEST_TILE:
        return []
    return [Config({"ROWS": space.width, "TILE": SMALLEST_TILE // space.width, "STAGES": 1, "waves": 8})]


def _tile_count(arguments: Arguments) -> int:
    return ceil_div(arguments["shape"].row_length(), arguments["TILE"])


def _parts(arguments: Arguments) -> int:
    """The fewest programs that need no more iterations than a full GPU would, so that all have about equal work."""
    blocks = arguments["shape"].block_count(arguments["ROWS"])
    that_fit = max(1, arguments["waves"] * current_gpu().sm_count // _tile_count(arguments))
    return ceil_div(blocks, ceil_div(blocks, that_fit))


def _partials(arguments: Arguments) -> Buffer | None:
    shape = arguments["parts"], arguments["shape"].row_length()
    return Buffer(shape, torch.float32) if arguments["partials"] else None


@cache
def _kernels(space: Space, schedule: str) -> list[Any]:
    if not (offered := one_tile_configs(space) if schedule == "one_tile" else looped_configs(space)):
        return []
    names = "sums", schedule, "merge"
    sums, gradients, merge = (kernel_of(space.template, f"rms_norm_backward_{name}", space.dtype) for name in names)
    return [sums, autotune(offered, key=[])(heuristics({"parts": _parts, "partials": _partials})(gradients)), merge]


def _launch_one_tile(problem: RowProblem, find_sums: Any, gradients: Any, merge: Any, **sums: Buffer) -> None:
    shape, dweight = problem.rows.shape, problem.outputs[1:]
    pdl = bool(dweight) and current_gpu().capability >= (9, 0)
    chosen = gradients[lambda meta: (meta["parts"] * _tile_count(meta),)](
        **problem.inputs, **problem.targets, **sums, partials=bool(dweight), shape=shape, PDL=pdl
    )
    if dweight:
        merge[(ceil_div(problem.rows.n, MERGE_WIDTH),)](
            chosen["partials"], chosen["parts"], *dweight, shape.n, pdl, MERGE_DEPTH, MERGE_WIDTH, launch_pdl=pdl
        )


def _launch_looped(problem: RowProblem, find_sums: Any, gradients: Any, merge: Any) -> None:
    shape, rows = problem.rows.shape, Space.of(problem).width
    sums, (x, dy, _, weight) = Buffer((shape.row_count(), 2), torch.float32), problem.inputs.values()
    find_sums[(shape.block_count(rows),)](x, dy, weight, sums, shape, rows, 8192 // rows, num_warps=16)
    _launch_one_tile(problem, find_sums, gradients, merge, sums=sums)


def _variant(schedule: str, launch: Any) -> Variant:
    def kernels(problem: RowProblem) -> list[Any]:
        return _kernels(Space.of(problem), schedule)

    return Variant(schedule, kernels, launch, supports=lambda problem: bool(kernels(problem)))


BACKWARD = [_variant("one_tile", _launch_one_tile), _variant("looped", _launch_looped)]
