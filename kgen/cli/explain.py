"""`kgen explain`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from kgen.cli.jobs import import_option, prepare
from kgen.cli.options import Command, json_option, parse_dtype, parse_shape, with_option
from kgen.cli.output import print_json, printable
from kgen.dtypes import DTYPES


@click.command(cls=Command)
@click.argument("operator", metavar="OP")
@click.option("--shape", type=parse_shape, metavar="SHAPE", required=True, help="The input's shape, such as 8x300.")
@click.option("--dim", default=-1, show_default=True, help="The dimension to reduce.")
@click.option(
    "--dtype", type=parse_dtype, metavar="DTYPE", default="fp32", show_default=True, help="The input's dtype."
)
@with_option
@import_option
@json_option
def explain(
    operator: str,
    shape: tuple[int, ...],
    dim: int,
    dtype: str,
    options: dict[str, Any],
    imports: Sequence[str],
    as_json: bool,
) -> None:
    """Say which variant and config a call would run, and why.

    \b
      kgen explain softmax --shape 4096x50257 --dtype bf16
      kgen explain softmax.backward --shape 16x21x262144 --dim 1
      kgen explain attention --shape 4x16x2048x64 --dtype bf16 --with is_causal
    """
    prepare(imports, keep_mode=True)
    import torch

    from kgen.autotune import Workload
    from kgen.autotune.operators.explanation import explain_task
    from kgen.autotune.operators.jobs import Job
    from kgen.autotune.operators.registry import operator_named

    workload = Workload(shape, getattr(torch, DTYPES[dtype].full_name), dim, options=options)
    explanation = explain_task(Job(operator_named(operator), workload).task())
    if as_json:
        print_json(asdict(explanation))
    else:
        click.echo("\n".join(map(printable, str(explanation).splitlines())))
