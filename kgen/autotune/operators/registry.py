"""Finds operators: those of each `op` module under kgen.ops, and of each module that users name or register.

A module's operators are those that its Definitions and fused functions make, and any that it lists in `OPERATORS`.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.autotune.decorators.layers import Layer, live_layers
from kgen.autotune.operators.defined import DefinedOperator
from kgen.autotune.operators.explanation import Explanation, explain_kernel, explain_task
from kgen.autotune.operators.operator import Operator
from kgen.autotune.operators.wrapper import first_task, fused_behind, is_wrapper

ENTRY_POINTS = "kgen.operators"
FUSED = "fuse."

# By the folder that a module is imported from, and its name.
_included: dict[tuple[str, str], ModuleType] = {}


def include(module: str, *, for_kernels: bool = False) -> None:
    """Adds a user's operators, from a `.py` file or a module's name. `for_kernels`, decorated kernels will do."""
    path = Path(module).absolute()
    if path.suffix != ".py":
        return _include([(str(Path.cwd()), module)], for_kernels)
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is None or found.origin is None or Path(found.origin).resolve() != path.resolve():
        raise ValueError(f"rename {path}: Python cannot import it as {path.stem}, or has another module of that name")
    return _include([(str(path.parent), path.stem)], for_kernels)


def portable_finder() -> Callable[[str], Operator]:
    """`operator_named` for another process, which must first import what this one has."""
    return partial(_named_after_including, tuple(_included))


def _named_after_including(modules: Iterable[tuple[str, str]], name: str) -> Operator:
    _include(modules)
    return operator_named(name)


def _include(modules: Iterable[tuple[str, str]], for_kernels: bool = False) -> None:
    for folder, name in modules:
        if (folder, name) not in _included:
            sys.path.append(folder)
            _included[folder, name] = _imported(name, for_kernels)
            operators.cache_clear()


def _imported(name: str, for_kernels: bool = False) -> ModuleType:
    earlier = set(live_layers)
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise ValueError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    listed = getattr(module, "OPERATORS", ())
    is_list = isinstance(listed, list | tuple) and all(isinstance(operator, Operator) for operator in listed)
    has_kernels = for_kernels and _has_kernels(name, earlier)
    if not is_list or not (hasattr(module, "OPERATORS") or _operators_in(module) or has_kernels):
        raise ValueError(
            f"{module.__file__} must have a Definition, a fused function, {'a decorated kernel, ' * for_kernels}"
            "or a list of kgen.autotune.Operator named OPERATORS"
        )
    return module


def _has_kernels(module: str, earlier: set[Layer]) -> bool:
    """Decorated kernels of its own package, or of a library that it has just imported."""
    packages = {layer: getattr(layer._kernel, "fn", layer).__module__.partition(".")[0] for layer in list(live_layers)}
    new = {package for layer, package in packages.items() if layer not in earlier}
    return module.partition(".")[0] in packages.values() or bool(new - {"kgen"})


def _operators_in(module: ModuleType) -> list[Operator]:
    defined = (vars(value).get("operator") for value in vars(module).values() if isinstance(value, type))
    fused = (one.operators for value in vars(module).values() if (one := fused_behind(value)))
    return [
        *(one for one in defined if isinstance(one, DefinedOperator)),
        *chain(*fused),
        *getattr(module, "OPERATORS", ()),
    ]


def _built_in() -> list[ModuleType]:
    folder = Path(__file__).parents[2] / "ops"
    names = [module.name for module in pkgutil.iter_modules([str(folder)]) if module.ispkg]
    return [importlib.import_module(f"kgen.ops.{name}.op") for name in names]


@cache
def operators() -> dict[str, Operator]:
    registered = [_imported(entry.module) for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)]
    found: dict[str, Operator] = {}
    for module in (*_built_in(), *registered, *_included.values()):
        for operator in _operators_in(module):
            if found.setdefault(operator.name, operator) is not operator:
                raise ValueError(f"{module.__name__} declares {operator.name!r}, and another operator has that name")
    return found


def operator_of_record(name: str) -> Operator | None:
    """A fused function's stored call holds its graph, so its module need not be imported."""
    if name.startswith(FUSED) and name not in operators():
        return importlib.import_module("kgen.fusion.operator").operator_for(name)
    return operators().get(name)


def operator_named(name: str) -> Operator:
    if not (found := operator_of_record(name) or operators().get(FUSED + name)):
        raise ValueError(f"there is no operator {name!r}; choose from {', '.join(operators())}")
    return found


def operators_named(names: Sequence[str]) -> list[Operator]:
    """`softmax` brings `softmax.backward` with it, and no names bring all."""
    if unknown := [name for name in names if operator_named(name).name not in operators()]:
        raise ValueError(f"there is no fused function for {unknown[0]}: name its module with --import")
    prefixes = tuple(f"{operator_named(name).name}." for name in names) or ("",)
    return [operator for name, operator in operators().items() if f"{name}.".startswith(prefixes)]


def explain(operator: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which variant and config a call would run, and why, without running it.

    >>> print(kgen.explain(kgen.softmax, x, dim=-1))

    `operator` is a wrapper such as kgen's own functions, an Operator, a name, or a decorated kernel. The rest are the
    call's arguments.
    """
    if isinstance(operator, Layer):
        return explain_kernel(operator, args, kwargs)
    if isinstance(operator, str):
        operator = operator_named(name := operator)
        if isinstance(operator, DefinedOperator):
            public = getattr(sys.modules.get(operator.definition.__module__), name, None)
            operator = public if public is not None and is_wrapper(public) else operator
        elif fused := getattr(operator, "fused", None):
            public = getattr(sys.modules.get(fused.function.__module__), name, None)
            operator = public if public is not None and is_wrapper(public) else fused.call
    if is_wrapper(operator) or fused_behind(operator) or isinstance(operator, DefinedOperator):
        return explain_task(first_task(operator, *args, **kwargs))
    if not isinstance(operator, Operator):
        raise TypeError(
            f"explain takes one of kgen's functions, its name, an Operator or a decorated kernel, not {operator!r}"
        )
    call = inspect.signature(operator.describe).bind(*args, **kwargs)
    call.apply_defaults()
    return explain_task(operator.task(list(call.arguments.values())))
