"""The schedules of kgen/templates/_row_reduction.py.jinja as variants: their decorators and launches."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton

from kgen.autotune import Buffer, Variant, autotune, heuristics
from kgen.rows import configs
from kgen.rows.configs import Space
from kgen.rows.problem import RowProblem
from kgen.templates.kernels import kernel_of

# Polls before a shared kernel does its neighbours' work: about 0.1 ms. The interpreter runs one program at a time.
PATIENCE = 1 if triton.knobs.runtime.interpret else 128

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


def _launch_shared(problem: RowProblem, kernel: Any) -> Arguments:
    rows = problem.rows
    return kernel[lambda meta: (_blocks(problem, meta) * meta["slots"].shape[1],)](
        **problem.inputs, **problem.targets, shape=rows.shape, patience=PATIENCE
    )


def _partials(dtype: torch.dtype, arguments: Arguments) -> Buffer:
    accumulator = torch.promote_types(dtype, torch.float32)
    return Buffer((arguments["shape"].row_count(), 2, arguments["PARTS"]), accumulator)


def _slots(arguments: Arguments) -> Buffer:
    shape = arguments["shape"]
    return Buffer((shape.row_count(), -(-shape.row_length() // arguments["TILE"])), torch.int64, zeroed=True)


@cache
def _decorated(space: Space, schedule: str, around_write: Decorator) -> list[Any]:
    """The schedule's kernels under the configs that suit a bucket, or none if no config does."""
    if not (offered := getattr(configs, schedule)(space)):
        return []

    def kernel(name: str) -> Any:
        stem = Path(space.template).name.removesuffix(".py.jinja")
        return kernel_of(space.template, f"{stem}_{'inner' if space.inner else 'non_inner'}_{name}", space.dtype)

    tuned = autotune(offered, key=[])
    if schedule == "split":
        with_partials = heuristics({"partials": partial(_partials, space.dtype)})
        return [tuned(with_partials(kernel("split_reduce"))), around_write(kernel("split_write"))]
    if schedule == "shared":
        try:
            shared = kernel("shared")
        except AttributeError:  # the template sets `sharing` to false
            return []
        return [tuned(heuristics({"slots": _slots})(around_write(shared)))]
    return [tuned(around_write(kernel(schedule)))]


def _variant(inner: bool, schedule: str, around_write: Decorator) -> Variant:
    def kernels(problem: RowProblem) -> list[Any]:
        return _decorated(Space.of(problem), schedule, around_write)

    name, launch = f"{'inner' if inner else 'non_inner'}_{schedule}", _LAUNCHES[schedule]
    return Variant(
        name, kernels, launch, supports=lambda problem: problem.rows.inner == inner and bool(kernels(problem))
    )


# Shared is last, and so never the best guess: its rounding can depend on timing.
_LAUNCHES: dict[str, Callable[..., Any]] = {
    "one_tile": _launch_by_rows,
    "split": _launch_split,
    "online": _launch_by_rows,
    "shared": _launch_shared,
}


def row_variants(*schedules: str, around_write: Decorator = lambda kernel: kernel) -> list[Variant]:
    """The variants for a Problem from `describe_rows`. Each launch returns the arguments of the kernel that writes.

    Args:
        schedules: Some of "one_tile", "split", "online" and "shared", the best guess first. By default, all.
        around_write: Decorates the kernel that writes, for a target that depends on the config.
    """
    if unknown := [schedule for schedule in schedules if schedule not in _LAUNCHES]:
        raise ValueError(f"there is no schedule {unknown[0]!r}; choose from {', '.join(_LAUNCHES)}")
    schedules = schedules or tuple(_LAUNCHES)
    return [_variant(inner, schedule, around_write) for inner in (True, False) for schedule in schedules]
