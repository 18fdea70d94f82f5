"""A fused function's schedules as variants: their decorators, workspaces and launches."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from kgen.autotune import Buffer, Variant, autotune, current_gpu, heuristics
from kgen.fusion import configs
from kgen.fusion.codegen.kernels import Kernels
from kgen.fusion.codegen.rendering import kernel_of
from kgen.fusion.configs import Space
from kgen.fusion.problem import FusedProblem, plain
from kgen.primitives.partial_sums import Span, add_up
from kgen.primitives.tiles import UNIT_STRIDE, tag, untag
from kgen.rows.variants import PATIENCE, Arguments, can_run
from kgen.strides import ceil_div, contiguous_strides

SUMMED_AT_ONCE, SUMMING_WIDTH = 4096, 32


def _blocks(arguments: Arguments) -> int:
    return arguments["shape"].block_count(arguments["ROWS"])


def _tiles(arguments: Arguments) -> int:
    return ceil_div(arguments["shape"].row_length(), arguments["TILE"])


def _batch(arguments: Arguments) -> int:
    return math.prod(untag(size) for size in arguments["shape"].batch)


def _groups(arguments: Arguments) -> int:
    """The fewest programs for each run of rows that need no more iterations than a full GPU would."""
    blocks = ceil_div(untag(arguments["shape"].rows), arguments["ROWS"])
    that_fit = max(1, arguments["waves"] * current_gpu().sm_count // (_tiles(arguments) * _batch(arguments)))
    return ceil_div(blocks, ceil_div(blocks, that_fit))


def _partial_sums(arguments: Arguments) -> Buffer:
    return Buffer((_batch(arguments), arguments["groups"], arguments["shape"].row_length()), torch.float32)


@lru_cache(4096)
def _decorated(space: Space, schedule: str) -> list[Any]:
    """The schedule's kernels under the configs that suit a bucket, or none if no config does."""
    if not (offered := getattr(configs, schedule)(space)):
        return []
    kernels, tuned = space.kernels, autotune(offered, key=[])
    sums = {kernels.parameters[one.name]: _partial_sums for one in kernels.accumulated}
    summing = heuristics({"groups": _groups, **sums}) if sums else lambda kernel: kernel

    def with_slots(parts: Callable[[Arguments], int], zeroed: bool) -> Any:
        def workspace(arguments: Arguments) -> Buffer:
            shape = arguments["shape"].row_count(), kernels.first_slot(kernels.reducing_passes + 1), parts(arguments)
            return Buffer(shape, torch.int64, zeroed=zeroed)

        return heuristics({"workspace": workspace})

    if schedule == "split":
        first, *later = (kernel_of(kernels, f"split_{number + 1}") for number in range(kernels.reducing_passes))
        first = tuned(with_slots(lambda arguments: arguments["PARTS"], zeroed=False)(first))
        return [add_up, first, *later, summing(kernel_of(kernels, "split_write"))]
    layer = with_slots(_tiles, zeroed=True) if schedule == "shared" else summing
    return [add_up, tuned(layer(kernel_of(kernels, schedule)))]


def _arguments(problem: FusedProblem) -> Arguments:
    return {**problem.arguments, "shape": problem.rows.shape, **_options(problem.kernels)}


@lru_cache(1024)
def _options(kernels: Kernels) -> Arguments:
    nodes = kernels.graph.nodes
    # A maximum's place is found by computing its row again in a later pass, which must round as the first did.
    computed = [arg for node in nodes if node.op == "eq" for arg in node.args if arg.args]
    options = {"enable_fp_fusion": not any(node.kind == "float" for node in computed)}
    return options | ({"debug": True, "sanitize_overflow": False} if any(one.op == "gather" for one in nodes) else {})


def _has_pdl() -> bool:
    return current_gpu().capability >= (9, 0)


def _launch_summing(problem: FusedProblem, kernel: Any, **arguments: Any) -> Arguments:
    return kernel[lambda meta: (_batch(meta) * meta["groups"] * _tiles(meta),)](
        **_arguments(problem), **arguments, PDL=_has_pdl()
    )


def _launch_by_rows(problem: FusedProblem, kernel: Any) -> Arguments:
    if problem.kernels.accumulated:
        return _launch_summing(problem, kernel)
    return kernel[lambda meta: (_blocks(meta),)](**_arguments(problem))


def _launch_by_tiles(problem: FusedProblem, kernel: Any) -> Arguments:
    if problem.kernels.accumulated or not problem.kernels.writing_pass:
        return _launch_by_rows(problem, kernel)
    return kernel[lambda meta: (_blocks(meta) * _tiles(meta),)](**_arguments(problem))


def _launch_shared(problem: FusedProblem, kernel: Any) -> Arguments:
    return kernel[lambda meta: (_blocks(meta) * _tiles(meta),)](**_arguments(problem), patience=PATIENCE)


def _launch_cluster(problem: FusedProblem, kernel: Any) -> Arguments:
    return kernel[lambda meta: (_blocks(meta), _tiles(meta))](**_arguments(problem))


def _launch_split(problem: FusedProblem, first: Any, *later: Any) -> Arguments:
    kernels = problem.kernels
    arguments = _arguments(problem) | dict.fromkeys(kernels.parameters[one.name] for one in kernels.accumulated)
    chosen = first[lambda meta: (_blocks(meta) * meta["PARTS"],)](**arguments)
    same = {name: chosen[name] for name in ("workspace", "ROWS", "TILE", "PARTS", "num_warps")}
    for kernel in later[:-1]:
        kernel[(_blocks(chosen) * chosen["PARTS"],)](**arguments, **same)
    if kernels.accumulated:
        return _launch_summing(problem, later[-1], **same, STAGES=1, waves=8)
    parts = chosen["PARTS"] if kernels.writing_pass > kernels.reducing_passes else 1
    return later[-1][(_blocks(chosen) * parts,)](**arguments, **same)


class _Dimension(NamedTuple):
    size: int
    stride: int
    """In the partial sums."""
    out_stride: int
    """0 if it is summed over."""


def _add_up(kernel: Any, partials: Buffer, out: Buffer, dimensions: Sequence[_Dimension]) -> None:
    ordered = sorted(dimensions, key=lambda one: -one.stride)
    kept = [one for one in ordered if one.out_stride] or [_Dimension(1, 0, 1)]
    summed = [one for one in ordered if not one.out_stride]

    def span(own: Sequence[_Dimension]) -> Span:
        strides = [UNIT_STRIDE if one is ordered[-1] else tag(one.stride) for one in own]
        return Span(tag(math.prod(one.size for one in own)), tuple(tag(one.size) for one in own), tuple(strides))

    width, pdl = SUMMING_WIDTH if ordered[-1].out_stride else 1, _has_pdl()
    grid = (ceil_div(math.prod(one.size for one in kept), width),)
    out_strides = tuple(tag(one.out_stride) for one in kept)
    kernel[grid](
        partials, span(kept), span(summed), out, out_strides, pdl, width, SUMMED_AT_ONCE // width, launch_pdl=pdl
    )


def _finish_sums(problem: FusedProblem, kernel: Any, chosen: Arguments) -> None:
    kernels, shape = problem.kernels, problem.rows.shape
    for output, out in zip(kernels.graph.outputs, problem.outputs, strict=True):
        if output in kernels.accumulated:
            partials, operand = chosen[kernels.parameters[output.name]], problem.rows.operands[output.name]
            sizes = [*map(untag, shape.batch), chosen["groups"], *map(untag, shape.reduced)]
            tagged = [*operand.row_strides[: len(shape.batch)], 0, *operand.reduced_strides]
            strides, out_strides = contiguous_strides(sizes), [untag(plain(stride)) for stride in tagged]
        elif output.name in problem.spilled:
            partials, axes = problem.spilled[output.name]
            own = dict(zip(output.axes, out.stride(), strict=True))
            sizes, strides, out_strides = [*partials.shape], partials.stride(), [own.get(axis, 0) for axis in axes]
        else:
            continue
        _add_up(kernel, partials, out, [*map(_Dimension, sizes, strides, out_strides)])


def _variant(schedule: str, launch_schedule: Callable[..., Arguments]) -> Variant:
    def kernels(problem: FusedProblem) -> list[Any]:
        return _decorated(Space.of(problem), schedule)

    def launch(problem: FusedProblem, add_up: Any, *own: Any) -> None:
        _finish_sums(problem, add_up, launch_schedule(problem, *own))

    return Variant(schedule, kernels, launch, supports=lambda problem: can_run(schedule) and bool(kernels(problem)))


# Shared is last, and so never the best guess.
VARIANTS = [
    _variant("pointwise", _launch_by_tiles),
    _variant("one_tile", _launch_by_rows),
    _variant("split", _launch_split),
    _variant("online", _launch_by_rows),
    _variant("cluster", _launch_cluster),
    _variant("shared", _launch_shared),
]
