"""Turns the command line into jobs, on the GPU or else in Triton's interpreter."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from kgen.dtypes import DTYPES

if TYPE_CHECKING:
    from kgen.autotune import Operator, Workload
    from kgen.autotune.ahead import Job

SMALL_ELEMENTS = 1 << 14
"""Built-in workloads up to this size are the ones for the interpreter."""
MOST_INTERPRETED_ELEMENTS = 1 << 20

INTERPRETER_NOTICE = (
    "The kernels ran in Triton's interpreter, on the CPU and on small shapes. These are not GPU timings."
)


def interpret_without_gpu() -> bool:
    """Whether the kernels will be interpreted. Triton settles that on import, so this must come first."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    from kgen.autotune.compat import INTERPRETING

    return INTERPRETING


def is_small(workload: "Workload") -> bool:
    return math.prod(workload.shape) <= SMALL_ELEMENTS


def make_jobs(
    names: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dim: int | None,
    dtypes: Sequence[str],
    options: dict[str, Any],
    by_default: Callable[["Operator"], Sequence["Workload"]] = lambda operator: operator.workloads,
) -> list["Job"]:
    """Raises for a bad workload before any work is done."""
    if (dim is not None or options) and not shapes:
        raise click.UsageError(f"{'--with' if options else '--dim'} needs --shape: the built-in shapes have their own")
    interpreting = interpret_without_gpu()
    import torch

    from kgen.autotune import Workload
    from kgen.autotune.ahead import Job
    from kgen.ops.registry import operators_named

    chosen, jobs, refusals = [getattr(torch, DTYPES[name].full_name) for name in dtypes], [], []
    for operator in operators_named(names):
        workloads = [work for work in operator.workloads if is_small(work)] if interpreting else by_default(operator)
        if shapes or chosen:
            dims = -1 if dim is None else dim
            inputs = [Workload(shape, torch.float32, dims, options=options) for shape in shapes] or workloads
            each_dtype = chosen or [work.dtype for work in workloads]
            workloads = [replace(work, dtype=dtype) for dtype in each_dtype for work in inputs]
        own = [Job(operator, workload) for workload in dict.fromkeys(workloads)]
        try:
            jobs += [job for job in own if job.task()]
        except (TypeError, ValueError) as refusal:
            refusals.append(refusal)
    # With no operator named, the workloads are for those that take them.
    if refusals and (names or not jobs):
        raise refusals[0]
    for job in jobs:
        if job.task().is_empty:
            raise click.UsageError(f"{job.workload} is empty, so no kernel runs on it")
        if interpreting and math.prod(job.workload.shape) > MOST_INTERPRETED_ELEMENTS:
            raise click.UsageError(
                f"{job.workload} needs a GPU: the interpreter takes {MOST_INTERPRETED_ELEMENTS} elements at most"
            )
    return jobs
