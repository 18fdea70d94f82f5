"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from kgen.spelling import parse_dtype, parse_option, parse_shape

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")

with_option = click.option(
    "--with",
    "options",
    type=parse_option,
    metavar="NAME[=VALUE]",
    multiple=True,
    callback=lambda context, parameter, pairs: dict(pairs),
    help="An option of the operator for --shape, such as is_causal. Repeatable.",
)

workload_options = together(
    click.argument("operators", metavar="[OP]...", nargs=-1),
    click.option(
        "--shape",
        "shapes",
        type=parse_shape,
        metavar="SHAPE",
        multiple=True,
        help="An input shape such as 8x300, instead of the built-in ones. Repeatable.",
    ),
    click.option("--dim", type=int, help="The dimension of --shape to reduce.  [default: -1]"),
    click.option(
        "--dtype", "dtypes", type=parse_dtype, metavar="DTYPE", multiple=True, help="Such as bf16. Repeatable."
    ),
    with_option,
)
