"""The schedules of kgen/templates/_row_reduction.py.jinja as variants: their decorators and launches."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton

from kgen.autotune import Buffer, Variant, autotune, current_gpu, heuristics
from kgen.primitives.tiles import tag
from kgen.rows import configs
from kgen.rows.configs import Space
from kgen.rows.problem import RowProblem
from kgen.strides import ceil_div
from kgen.templates.kernels import kernel_of

# Polls before a shared kernel does its neighbours' work: about 0.1 ms. The interpreter runs one program at a time.
PATIENCE = 1 if triton.knobs.runtime.interpret else 128
# The parts' statistics that one program of split_merge reads.
MERGED_AT_ONCE = 2048
_KERNELS = {"split": ["split_reduce", "split_write"], "split_merged": ["split_reduce", "split_merge", "merged_write"]}

Arguments = dict[str, Any]
Decorator = Callable[[Any], Any]


def _blocks(problem: RowProblem, arguments: Arguments) -> int:
    return problem.rows.shape.block_count(arguments["ROWS"])


def _launch_by_rows(problem: RowProblem, kernel: Any) -> Arguments:
    rows = problem.rows
    return kernel[lambda meta: (_blocks(problem, meta),)](**problem.inputs, **problem.targets, shape=rows.shape)


def _launch_split(problem: RowProblem, reduce: Any, write: Any) -> Arguments:
    rows = problem.rows
    chosen = reduce[lambda meta: (_blocks(problem, meta) * meta["PARTS"],)](**problem.inputs, shape=rows.shape)
    per_row = problem.per_row
    same = ("partials", "ROWS", "PARTS", "num_warps") + (() if per_row else ("TILE",))
    return write[(_blocks(problem, chosen) * (1 if per_row else chosen["PARTS"]),)](
        **problem.inputs, **problem.targets, shape=rows.shape, **{name: chosen[name] for name in same}
    )


def _launch_split_merged(problem: RowProblem, reduce: Any, merge: Any, write: Any) -> Arguments:
    rows, count = problem.rows, problem.rows.shape.row_count()
    chosen = reduce[lambda meta: (_blocks(problem, meta) * meta["PARTS"],)](**problem.inputs, shape=rows.shape)
    partials, parts = chosen["partials"], chosen["PARTS"]
    merged, width = Buffer((count, 2), partials.dtype), MERGED_AT_ONCE // parts
    merge[(ceil_div(count, width),)](partials, merged, tag(count), width, parts)
    same = {name: chosen[name] for name in ("ROWS", "TILE", "num_warps")}
    return write[(_blocks(problem, chosen) * ceil_div(rows.n, chosen["TILE"]),)](
        **problem.inputs, **problem.targets, merged=merged, shape=rows.shape, **same
    )


def _launch_shared(problem: RowProblem, kernel: Any) -> Arguments:
    rows = problem.rows
    return kernel[lambda meta: (_blocks(problem, meta) * meta["slots"].shape[1],)](
        **problem.inputs, **problem.targets, shape=rows.shape, patience=PATIENCE
    )


def _launch_cluster(problem: RowProblem, kernel: Any) -> Arguments:
    rows = problem.rows
    return kernel[lambda meta: (_blocks(problem, meta), ceil_div(rows.n, meta["TILE"]))](
        **problem.inputs, **problem.targets, shape=rows.shape
    )


def _partials(dtype: torch.dtype, arguments: Arguments) -> Buffer:
    accumulator = torch.promote_types(dtype, torch.float32)
    return Buffer((arguments["shape"].row_count(), 2, arguments["PARTS"]), accumulator)


def _slots(arguments: Arguments) -> Buffer:
    shape, part_length = arguments["shape"], arguments["TILE"] * arguments.get("STEPS", 1)
    return Buffer((shape.row_count(), ceil_div(shape.row_length(), part_length)), torch.int64, zeroed=True)


@cache
def _decorated(space: Space, schedule: str, around_write: Decorator) -> list[Any]:
    """The schedule's kernels under the configs that suit a bucket, or none if no config does."""
    if not (offered := getattr(configs, schedule)(space)):
        return []

    def kernel(name: str) -> Any:
        stem = Path(space.template).name.removesuffix(".py.jinja")
        return kernel_of(space.template, f"{stem}_{'inner' if space.inner else 'non_inner'}_{name}", space.dtype)

    try:
        kernels = [*map(kernel, _KERNELS.get(schedule, [schedule]))]
    except AttributeError:
        if schedule in ("one_tile", "split", "online"):
            raise
        return []  # the template sets `sharing` or `merging` to false
    known: Arguments = {"STRANDS": partial(configs.strands, space), "partials": partial(_partials, space.dtype)}
    known["slots"] = _slots
    values = {name: function for name, function in known.items() if name in kernels[0].arg_names}
    kernels[-1] = around_write(kernels[-1])
    return [autotune(offered, key=[])(heuristics(values)(kernels[0])), *kernels[1:]]


def can_run(schedule: str) -> bool:
    return schedule != "cluster" or current_gpu().capability >= (9, 0)


def _variant(inner: bool, schedule: str, around_write: Decorator) -> Variant:
    def kernels(problem: RowProblem) -> list[Any]:
        return _decorated(Space.of(problem), schedule, around_write)

    def supports(problem: RowProblem) -> bool:
        return problem.rows.inner == inner and can_run(schedule) and bool(kernels(problem))

    return Variant(f"{'inner' if inner else 'non_inner'}_{schedule}", kernels, _LAUNCHES[schedule], supports=supports)


# The shared ones are last, and so never the best guess: their rounding can depend on timing.
_LAUNCHES: dict[str, Callable[..., Any]] = {
    "one_tile": _launch_by_rows,
    "split": _launch_split,
    "online": _launch_by_rows,
    "cluster": _launch_cluster,
    "split_merged": _launch_split_merged,
    "shared": _launch_shared,
    "shared_online": _launch_shared,
}
_ONLY_ACROSS_MEMORY = "split_merged", "shared_online"


def row_variants(*schedules: str, around_write: Decorator = lambda kernel: kernel) -> list[Variant]:
    """The variants for a Problem from `describe_rows`. Each launch returns the arguments of the kernel that writes.

    Args:
        schedules: Some of "one_tile", "split", "online", "cluster", "split_merged", "shared" and "shared_online", the
            best guess first. By default, all.
        around_write: Decorates the kernel that writes, for a target that depends on the config.
    """
    if unknown := [schedule for schedule in schedules if schedule not in _LAUNCHES]:
        raise ValueError(f"there is no schedule {unknown[0]!r}; choose from {', '.join(_LAUNCHES)}")
    schedules = schedules or tuple(_LAUNCHES)
    along = [_variant(True, schedule, around_write) for schedule in schedules if schedule not in _ONLY_ACROSS_MEMORY]
    return along + [_variant(False, schedule, around_write) for schedule in schedules]
