"""Finds operators: each package in kgen.ops, and each module that users name or register, lists its own in `OPERATORS`.

Where an operator's arguments are not those of its public function, `PUBLIC_ARGUMENTS` has the function between them.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.autotune import Operator
from kgen.autotune.explanation import Explanation, explain_task
from kgen.autotune.operator import task_for

ENTRY_POINTS = "kgen.operators"

# By the folder that a module is imported from, and its name.
_included: dict[tuple[str, str], ModuleType] = {}


def include(module: str) -> None:
    """Adds a user's operators, from a `.py` file or a module's name."""
    path = Path(module).absolute()
    if path.suffix != ".py":
        return _include([(str(Path.cwd()), module)])
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is None or found.origin is None or Path(found.origin).resolve() != path.resolve():
        raise ValueError(f"rename {path}: Python cannot import it as {path.stem}, or has another module of that name")
    return _include([(str(path.parent), path.stem)])


def portable_finder() -> Callable[[str], Operator]:
    """`operator_named` for another process, which must first import what this one has."""
    return partial(_named_after_including, tuple(_included))


def _named_after_including(modules: Iterable[tuple[str, str]], name: str) -> Operator:
    _include(modules)
    return operator_named(name)


def _include(modules: Iterable[tuple[str, str]]) -> None:
    for folder, name in modules:
        if (folder, name) not in _included:
            sys.path.append(folder)
            _included[folder, name] = _imported(name)
            operators.cache_clear()


def _imported(name: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise ValueError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    listed = getattr(module, "OPERATORS", None)
    if not isinstance(listed, list | tuple) or not all(isinstance(operator, Operator) for operator in listed):
        raise ValueError(f"{module.__file__} must have a list of kgen.autotune.Operator named OPERATORS")
    return module


def _built_in() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]
    return [importlib.import_module(f"kgen.ops.{name}") for name in names]


@cache
def operators() -> dict[str, Operator]:
    registered = [_imported(entry.module) for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)]
    found: dict[str, Operator] = {}
    for module in (*_built_in(), *registered, *_included.values()):
        for operator in getattr(module, "OPERATORS", ()):
            if found.setdefault(operator.name, operator) is not operator:
                raise ValueError(f"{module.__name__} declares {operator.name!r}, and another operator has that name")
    return found


def operator_named(name: str) -> Operator:
    if name not in operators():
        raise ValueError(f"there is no operator {name!r}; choose from {', '.join(operators())}")
    return operators()[name]


def operators_named(names: Sequence[str]) -> list[Operator]:
    """`softmax` brings `softmax.backward` with it, and no names bring all."""
    prefixes = tuple(f"{operator_named(name).name}." for name in names) or ("",)
    return [operator for name, operator in operators().items() if f"{name}.".startswith(prefixes)]


def explain(operator: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which variant and config a call would run, and why, without running it.

    >>> print(kgen.explain(kgen.softmax, x, dim=-1))

    `operator` is one of kgen's functions, its name, or an Operator. The other arguments are those of the call.
    """
    if not isinstance(operator, Operator | str):
        if not getattr(operator, "__module__", "").startswith("kgen."):
            raise TypeError(f"explain takes one of kgen's functions, its name or an Operator, not {operator!r}")
        operator = operator.__name__
    if isinstance(operator, str):
        operator = operator_named(operator)
    for module in _built_in():
        if convert := getattr(module, "PUBLIC_ARGUMENTS", {}).get(operator):
            return explain_task(task_for(operator, convert(*args, **kwargs)))
    call = inspect.signature(operator.describe).bind(*args, **kwargs)
    call.apply_defaults()
    return explain_task(task_for(operator, list(call.arguments.values())))
