"""Options that several commands share."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import click

from kgen.cli.output import warn
from kgen.spelling import parse_dtype, parse_option, parse_shape

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Command(click.Command):
    """Warns of a repeated option that takes one value, of which click keeps the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                warn(f"{option.opts[0]} takes one value, so only the last counts")
        return super().parse_args(ctx, args)


def _by_name(context: click.Context, parameter: click.Parameter, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            warn(f"--with {name} takes one value, so only the last counts")
    return dict(pairs)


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
    callback=_by_name,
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
