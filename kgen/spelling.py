"""Reads shapes, dtypes and options as people type them. It imports neither torch nor click."""

import ast
import re
from typing import Any

from kgen.dtypes import DTYPES, short_name

TOO_LARGE = 1 << 48
MOST_SHAPE_CHARACTERS = 1000


def check_shape_length(text: str) -> None:
    if len(text) > MOST_SHAPE_CHARACTERS:
        raise ValueError(
            f"{text[:20]!r}... is longer than the limit of {MOST_SHAPE_CHARACTERS:,} characters for a shape"
        )


def parse_shape(text: str) -> tuple[int, ...]:
    check_shape_length(text)
    inside = text.strip().removeprefix("torch.Size").strip("()[] ").removesuffix(",")
    sizes = re.split(r"\s*[x*,\N{MULTIPLICATION SIGN}]\s*|\s+", inside, flags=re.IGNORECASE)
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", size) for size in sizes):
        raise ValueError(f"{text!r} is not a shape; write whole numbers, as in 8x300 or 8,300")
    # In 4,096x512 the comma groups digits, and in 8,300 it parts sizes. Do not guess.
    if "," in inside and (re.search(r"[^0-9_,\s]", inside) or any(re.match(r"0[0-9]", size) for size in sizes)):
        raise ValueError(f"{text!r} is ambiguous; write sizes without thousands separators, as in 4096x512")
    shape = tuple(map(int, sizes))
    if any(size >= TOO_LARGE for size in shape):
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
    return name.replace("-", "_"), parse_value(value or "true")


def parse_value(text: str) -> Any:
    """A Python literal, with `true`, `false` and `none` in any case. Anything else stays text."""
    text = re.sub(r"\b(true|false|none)\b", lambda word: word[0].title(), text.strip(), flags=re.IGNORECASE)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return text
