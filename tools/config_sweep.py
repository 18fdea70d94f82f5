"""Checks and times a grid of configs for one variant, to find the few that its operator should offer.

    python -m tools.config_sweep softmax inner_online --shape 4096x50257 --dtype bf16 TILE=2048,4096 num_warps=8,16

What the grid leaves out is as in the variant's first config. Nothing is stored.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import click

from kgen.cli.jobs import import_option, prepare
from kgen.cli.options import with_option
from kgen.cli.output import microseconds, print_table
from kgen.dtypes import DTYPES
from kgen.spelling import parse_dtype, parse_shape


def parse_axis(text: str) -> tuple[str, list[Any]]:
    name, _, values = text.partition("=")
    try:
        if parsed := json.loads(f"[{values}]"):
            return name, parsed
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not NAME=VALUE,VALUE with values such as 64, true or null")


def changed(config: Any, values: dict[str, Any]) -> Any:
    options = {name: value for name, value in vars(config).items() if name != "kwargs"}
    if unknown := [name for name in values if name not in config.kwargs and name not in options]:
        raise click.UsageError(f"the config has no {unknown[0]}; choose from {', '.join([*config.kwargs, *options])}")
    return type(config)(
        {name: values.get(name, value) for name, value in config.kwargs.items()},
        **{name: values.get(name, value) for name, value in options.items()},
    )


def candidate_at(task: Any, variant: str, kernel: int, values: dict[str, Any]) -> Any:
    from kgen.autotune.tuner.candidates import Candidate

    chosen: list[Any] = []

    def choose(offered: Sequence[Any]) -> Any:
        chosen.append(changed(offered[0], values) if len(chosen) + 1 == kernel else offered[0])
        return chosen[-1]

    calls = task.walk(variant)(choose)
    if len(chosen) < kernel:
        raise click.UsageError(f"--kernel is {kernel}, and {variant} tunes {len(chosen)}")
    return Candidate(variant, tuple(chosen), calls)


@click.command(help=__doc__)
@click.argument("operator")
@click.argument("variant")
@click.argument("grid", metavar="NAME=VALUES...", type=parse_axis, nargs=-1, required=True)
@click.option("--shape", type=parse_shape, metavar="SHAPE", required=True)
@click.option("--dtype", type=parse_dtype, metavar="DTYPE", default="bf16", show_default=True)
@click.option("--dim", type=int, default=-1, show_default=True)
@click.option("--kernel", type=click.IntRange(1), default=1, help="Which tuned kernel, if the variant has several.")
@with_option
@import_option
def main(
    operator: str,
    variant: str,
    grid: Sequence[tuple[str, list[Any]]],
    shape: tuple[int, ...],
    dtype: str,
    dim: int,
    kernel: int,
    options: dict[str, Any],
    imports: Sequence[str],
) -> None:
    prepare(imports)  # before Triton is imported
    import torch

    from kgen.autotune import Workload
    from kgen.autotune.operators.jobs import Job
    from kgen.autotune.operators.registry import operator_named
    from kgen.autotune.tuner.contest import hold_contest

    workload = Workload(shape, getattr(torch, DTYPES[dtype].full_name), dim, options=options)
    task = Job(operator_named(operator), workload).task()
    today = [candidate for candidate in task.candidates if candidate.variant == variant]
    if not today:
        offered = dict.fromkeys(candidate.variant for candidate in task.candidates)
        raise click.UsageError(f"{workload} is not offered the variant {variant}; choose from {', '.join(offered)}")
    names, axes = zip(*grid, strict=True)
    points = [dict(zip(names, values, strict=True)) for values in itertools.product(*axes)]
    task.candidates = [*today, *(candidate_at(task, variant, kernel, point) for point in points)]
    known = {candidate.config for candidate in today}
    rows = [
        (microseconds(trial.microseconds), trial.status, "offered" * (trial.config in known), trial.config, trial.note)
        for trial in hold_contest(task)
    ]
    print_table(["µs", "status", "today", "config", "note"], rows, ["µs"])


if __name__ == "__main__":
    main()
