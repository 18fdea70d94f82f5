"""Options that several commands share, read as people type them."""

import ast
import re
from collections.abc import Callable
from typing import Any

import click

from kgen.dtypes import DTYPES, short_name

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def parse_shape(text: str) -> tuple[int, ...]:
    inside = text.strip().removeprefix("torch.Size").strip("()[] ").removesuffix(",")
    sizes = re.split(r"\s*[x*,\N{MULTIPLICATION SIGN}]\s*|\s+", inside, flags=re.IGNORECASE)
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", size) for size in sizes):
        raise ValueError(f"{text!r} is not a shape; write whole numbers, as in 8x300 or 8,300")
    # In 4,096x512 the comma groups digits, and in 8,300 it parts sizes. Do not guess.
    if "," in inside and (re.search(r"[^0-9_,\s]", inside) or any(re.match(r"0[0-9]", size) for size in sizes)):
        raise ValueError(f"{text!r} is ambiguous; write sizes without thousands separators, as in 4096x512")
    shape = tuple(map(int, sizes))
    if any(size >= 1 << 48 for size in shape):
        raise ValueError(f"{text!r} is larger than any GPU's memory")
    return shape


def parse_dtype(text: str) -> str:
    if (name := short_name(text)) not in DTYPES:
        raise ValueError(f"{text!r} is not a dtype that kgen has kernels for; choose from {', '.join(DTYPES)}")
    return name


def parse_option(text: str) -> tuple[str, Any]:
    name, has_value, value = (part.strip() for part in text.partition("="))
    if not name or (has_value and not value):
        raise ValueError(f"{text!r} is not an option; write NAME or NAME=VALUE, as in is_causal or window=1023,0")
    value = re.sub(r"\b(true|false|none)\b", lambda word: word[0].title(), value or "true", flags=re.IGNORECASE)
    try:
        return name.replace("-", "_"), ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name.replace("-", "_"), value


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
