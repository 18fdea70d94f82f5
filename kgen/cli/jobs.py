"""Turns the command line into jobs, on the GPU or else in Triton's interpreter."""

import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kgen.cli.options import together
from kgen.cli.output import warn
from kgen.dtypes import DTYPES
from kgen.spelling import TOO_LARGE

if TYPE_CHECKING:
    from kgen.autotune import Operator, Workload
    from kgen.autotune.operators.jobs import Job

SMALL_ELEMENTS = 1 << 14
"""Built-in workloads up to this size are the ones for the interpreter."""
MOST_INTERPRETED_ELEMENTS = 1 << 20

INTERPRETER_NOTICE = (
    "The kernels ran in Triton's interpreter, on the CPU and on small shapes. These are not GPU timings."
)


def _input_path(text: str) -> Path:
    return Path("/dev/stdin" if text == "-" else text)


_SIZE = click.IntRange(1, TOO_LARGE - 1)

import_option = click.option(
    "--import",
    "imports",
    metavar="MODULE",
    multiple=True,
    help="Also find the operators of this module or .py file. Repeatable.",
)
file_options = together(
    click.option("--workload", type=_input_path, metavar="FILE", help="The workloads in a TOML file."),
    click.option("--model", type=_input_path, metavar="PATH", help="Those of a Hugging Face config."),
    click.option(
        "--batch-size", "batch_sizes", type=_SIZE, metavar="N", multiple=True, help="For --model. Repeatable."
    ),
    click.option("--max-length", type=_SIZE, metavar="N", help="For --model: the longest sequence."),
    click.option("--training", is_flag=True, help="For --model: backward passes too."),
    click.option("--patch", is_flag=True, help="For --model: its calls after kgen.patch too."),
)


def prepare(imports: Sequence[str], ray_address: str | None = None, *, keep_mode: bool = False) -> bool:
    """Imports users' operators, and says whether kernels will be interpreted. It must come before Triton's import."""
    import torch

    if not keep_mode:
        os.environ["KGEN_MODE"] = "tune"  # for the processes that this one starts too
    if not torch.cuda.is_available() and ray_address is None:
        os.environ["TRITON_INTERPRET"] = "1"
    from kgen.autotune.operators.registry import include
    from kgen.runtime.compat import INTERPRETING

    for module in imports:
        include(module)
    if ray_address is None:
        return INTERPRETING
    return not _wants_cluster_gpus(ray_address)


def _wants_cluster_gpus(address: str) -> bool:
    """Ray does not say whether a cluster that has no GPU could start one, so the user does."""
    from kgen.serving.cluster import connect

    if connect(address):
        return True
    if os.environ.get("TRITON_INTERPRET") == "0":
        warn("the Ray cluster has no GPU up; the jobs ask for one, and wait until it starts")
        return True
    warn(
        "the Ray cluster has no GPU up, so the kernels run in the interpreter, which tunes nothing for a GPU; "
        "if the cluster autoscales, set TRITON_INTERPRET=0 to ask it for one"
    )
    return False


def is_small(workload: "Workload") -> bool:
    return math.prod(workload.shape) <= SMALL_ELEMENTS


def make_jobs(
    names: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dim: int | None,
    dtypes: Sequence[str],
    options: dict[str, Any],
    interpreting: bool,
    by_default: Callable[["Operator"], Sequence["Workload"]] = lambda operator: operator.workloads,
) -> list["Job"]:
    """Raises for a bad workload before any work is done, unless it is built in and the operator takes others."""
    if (dim is not None or options) and not shapes:
        raise click.UsageError(f"{'--with' if options else '--dim'} needs --shape: the built-in shapes have their own")
    import torch

    from kgen.autotune import Workload
    from kgen.autotune.operators.jobs import Job
    from kgen.autotune.operators.registry import operators_named

    chosen, jobs, refusals = [getattr(torch, DTYPES[name].full_name) for name in dtypes], [], []
    taken: set[object] = set()
    for operator in operators_named(names):
        workloads = [work for work in operator.workloads if is_small(work)] if interpreting else by_default(operator)
        if interpreting and not (workloads or shapes) and operator.workloads:
            workloads = [min(operator.workloads, key=lambda work: math.prod(work.shape))]
        if names and not (workloads or shapes):
            raise click.UsageError(f"{operator.name} declares no workloads for this, so it needs --shape")
        if shapes or chosen:
            dims = -1 if dim is None else dim
            inputs = [Workload(shape, torch.float32, dims, options=options) for shape in shapes] or workloads
            each_dtype = chosen or [work.dtype for work in workloads] or [torch.float32]
            workloads = [replace(work, dtype=dtype) for dtype in each_dtype for work in inputs]
        for workload in dict.fromkeys(workloads):
            try:
                (job := Job(operator, workload)).task()
                jobs.append(job)
                taken |= {workload.shape, workload.dtype, (operator.name, workload.dtype)}
            except (TypeError, ValueError, NotImplementedError) as refusal:
                is_implied = operator.name.endswith(".backward") and operator.name not in names
                if not (is_implied and isinstance(refusal, NotImplementedError)):  # the call has no backward pass
                    refusals.append((operator.name, workload, refusal))
    # With no operator named, each shape and dtype is for those that take it, and one of them must.
    untaken = {*shapes, *chosen} - taken
    for name, workload, error in refusals:
        if not shapes and (name, workload.dtype) in taken:
            warn(f"leaving out {name} {workload}: {error}")
        elif names or not jobs or untaken & {workload.shape, workload.dtype}:
            raise error
    return _checked(jobs, interpreting)


def random_jobs(names: Sequence[str], count: int, seed: int, dtypes: Sequence[str], interpreting: bool) -> list["Job"]:
    import torch

    from kgen.bench.drawing import draw_jobs

    chosen, jobs = [getattr(torch, DTYPES[name].full_name) for name in dtypes], []
    for job in draw_jobs(names, count, seed, chosen, small=interpreting):
        try:
            job.task()
            jobs.append(job)
        except (TypeError, ValueError):  # with no operator named, a dtype or a GPU is for those that take it
            if names:
                raise
    return jobs


def file_jobs(
    dtypes: Sequence[str], interpreting: bool, *, workload: Path | None, model: Path | None, **of_model: Any
) -> list["Job"]:
    import torch

    if model is None and (any(of_model.values()) or (dtypes and workload)):
        raise click.UsageError(
            "--batch-size, --max-length, --training and --patch need --model, and a --workload has its dtypes"
        )
    jobs = []
    if workload:
        from kgen.serving.workload_file import read_workloads

        jobs += read_workloads(workload)
    if model:
        from kgen.serving.model_config import model_workloads

        given = {name: value for name, value in of_model.items() if value}
        has_transformers = importlib.util.find_spec("transformers") is not None
        if "patch" in given and not has_transformers:
            raise click.UsageError("--patch needs transformers: pip install transformers")
        chosen = [getattr(torch, DTYPES[name].full_name) for name in dtypes]
        jobs += model_workloads(model, dtypes=chosen, probe=has_transformers, warn=warn, **given)
    return _checked(jobs, interpreting)


def _checked(jobs: list["Job"], interpreting: bool) -> list["Job"]:
    for job in jobs:
        if job.task().is_empty:
            raise click.UsageError(f"{job.workload} is empty, so no kernel runs on it")
        if interpreting and job.largest_tensor().numel() > MOST_INTERPRETED_ELEMENTS:
            raise click.UsageError(
                f"{job.workload} needs a GPU: the interpreter takes {MOST_INTERPRETED_ELEMENTS} elements at most"
            )
    return jobs
