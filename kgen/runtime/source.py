"""Fingerprints a kernel's source together with the helpers and constants that it uses.

Triton's own hash is missing in the interpreter, and changes when a kernel merely moves down its file.
"""

import ast
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import triton.language as tl

from kgen.runtime.compat import KERNEL_TYPES

_MAY_HOLD_FUNCTIONS = (tuple, tl.constexpr, *KERNEL_TYPES)


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def stable_name(value: Any) -> str:
    """Text that is the same in every process, so without the addresses that a `repr` may hold."""
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def source_digest(values: Iterable[Any]) -> str:
    """Of the `@triton.jit` functions that these values are or hold."""
    kernels = with_helpers(functions_in(values))
    return digest(sorted(_read(kernel)[0] for kernel in kernels if not _is_tritons(kernel)))


def functions_in(values: Iterable[Any]) -> list[Any]:
    """The `@triton.jit` functions among the values, also inside tuples and constexprs."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, _MAY_HOLD_FUNCTIONS):
            inner = value if isinstance(value, tuple) else [value.value] if isinstance(value, tl.constexpr) else None
            found += [value] if inner is None else functions_in(inner)
    return found


def function_words(values: Iterable[Any]) -> list[str]:
    """For a bucket's layout, so that calls which pass different functions share no winner."""
    return [f"{function.__name__}@{source_digest([function])[:8]}" for function in functions_in(values)]


def with_helpers(kernels: Iterable[Any]) -> list[Any]:
    """The kernels and every `@triton.jit` function that they reach, each after those that it calls."""
    seen, ordered = set(), []

    def visit(kernel: Any) -> None:
        if kernel.fn not in seen:
            seen.add(kernel.fn)
            for helper in () if _is_tritons(kernel) else _read(kernel)[1]:
                visit(helper)
            ordered.append(kernel)

    for kernel in kernels:
        visit(kernel)
    return ordered


def _is_tritons(kernel: Any) -> bool:
    return kernel.fn.__module__.startswith("triton.")


def _read(kernel: Any) -> tuple[str, list[Any]]:
    # Triton has read the lines already, except in the interpreter.
    return _parse(kernel.fn, "".join(getattr(kernel, "raw_src", ())))


@cache
def _parse(function: Any, source: str) -> tuple[str, list[Any]]:
    """A function's code without its comments or decorators, and the `@triton.jit` helpers that it names."""
    definition: Any = ast.parse(textwrap.dedent(source or inspect.getsource(function))).body[0]
    definition.decorator_list = []
    text, helpers = ast.unparse(definition), []
    for value in _values_named(definition, function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)):
        if isinstance(value, KERNEL_TYPES):
            helpers.append(value)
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


def python_digest(function: Any) -> str:
    """Of a plain function's own source, or else of its name."""
    try:
        return digest([inspect.getsource(function)])
    except (OSError, TypeError):
        return digest([stable_name(function)])


def imported(source: str, name: str) -> ModuleType:
    """A module made of this text, with no file. Triton and tracebacks get its lines from its loader."""
    module = ModuleType(f"{name}_{digest([source])}")
    vars(module)["__loader__"] = SimpleNamespace(get_source=lambda _: source)
    sys.modules[module.__name__] = module  # where `inspect` looks for the loader
    exec(compile(source, f"<kgen>/{module.__name__}.py", "exec"), vars(module))
    return module
