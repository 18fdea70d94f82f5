"""Fingerprints a kernel's source together with the helpers and constants that it uses.

Triton's own hash is missing in the interpreter, and changes when a kernel merely moves down its file.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

import triton.language as tl

from kgen.autotune.candidates import stable_name
from kgen.autotune.compat import KERNEL_TYPES


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def source_digest(values: Iterable[Any]) -> str:
    """Of those values that are `@triton.jit` functions."""
    texts: dict[Any, str] = {}
    pending = [value.fn for value in values if isinstance(value, KERNEL_TYPES)]
    while pending:
        function = pending.pop()
        if function not in texts:
            texts[function], helpers = _read(function)
            pending += helpers
    return digest(sorted(texts.values()))


@cache
def _read(function: Any) -> tuple[str, list[Any]]:
    """A function's code without its comments or decorators, and the `@triton.jit` helpers that it names."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.decorator_list = []
    text, helpers = ast.unparse(definition), []
    for value in _values_named(definition, function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)):
        if isinstance(value, KERNEL_TYPES) and not value.fn.__module__.startswith("triton."):
            helpers.append(value.fn)
        elif isinstance(value, tl.constexpr):
            text += f"\n{stable_name(value.value)}"
    return text, helpers


def _values_named(tree: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
    def look_up(node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            return scope.get(node.id)
        if isinstance(node, ast.Attribute) and isinstance(module := look_up(node.value), ModuleType):
            return getattr(module, node.attr, None)
        return None

    return map(look_up, ast.walk(tree))
