"""Finds the built-in operators: each module or folder of kgen.ops lists its own in `OPERATORS`.

Where an operator's arguments are not those of its public function, `PUBLIC_ARGUMENTS` has the function between them.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.autotune import Operator
from kgen.autotune.explanation import Explanation, explain_task
from kgen.autotune.operator import task_for


def _modules() -> list[ModuleType]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [importlib.import_module(f"kgen.ops.{name}") for name in names]


@cache
def operators() -> dict[str, Operator]:
    return {operator.name: operator for module in _modules() for operator in getattr(module, "OPERATORS", ())}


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
    for module in _modules():
        if convert := getattr(module, "PUBLIC_ARGUMENTS", {}).get(operator):
            return explain_task(task_for(operator, convert(*args, **kwargs)))
    call = inspect.signature(operator.describe).bind(*args, **kwargs)
    call.apply_defaults()
    return explain_task(task_for(operator, list(call.arguments.values())))
