"""Imported only while Dynamo traces a call of `kgen.flex_attention`. kgen.fusion._dynamo has the method.

A score function is mostly a closure that the compiled code itself has just made. Dynamo cannot look inside one as the
trace's program does, so the program gets a plain object with the same attributes.
"""

import sys
import threading
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime

from kgen.fusion._dynamo import cell_contents, example, local_variable

_traces, _latest = SimpleNamespace(), threading.local()


def traced_in_graph(functions: Any, function: Any, query: torch.Tensor) -> Any:
    """As `functions.traced`, or None if Dynamo cannot follow."""
    comptime(_trace_now)
    if key := _latest_key():
        found = getattr(_traces, key)
        if (values := found.read(_mirrored(function), (query,), {})) is not None:
            return found, values
    return None


def _trace_now(context: Any) -> None:
    try:
        functions, function, query = (
            example(local_variable(context, name)) for name in ("functions", "function", "query")
        )
        found = functions.traced(function, query)[0]
    except Exception:
        _latest.key = ""
    else:
        _latest.key = f"trace_{id(found)}"
        vars(_traces).setdefault(_latest.key, found)


@torch.compiler.assume_constant_result
def _latest_key() -> str:
    return _latest.key


class _Holder:
    def __init__(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)


class _Globals:
    def __init__(self, module: str) -> None:
        self.module = sys.modules[module]

    def __getitem__(self, name: str) -> Any:
        return getattr(self.module, name)


def _mirrored(value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_mirrored(one) for one in value])
    parts: list[Any] = []
    comptime(_take_apart)
    if not parts:
        return value
    code, module, contents, defaults, kwdefaults = parts
    return _Holder(
        __code__=code,
        __globals__=_Globals(module),
        __closure__=[_Holder(cell_contents=_mirrored(one)) for one in contents],
        __defaults__=_mirrored(defaults),
        __kwdefaults__=kwdefaults,
    )


def _take_apart(context: Any) -> None:
    function, constant = local_variable(context, "value"), variables.ConstantVariable.create
    if isinstance(function, variables.NestedUserFunctionVariable):
        contents = variables.TupleVariable([constant(None) if one is None else one for one in cell_contents(function)])
        defaults = [constant(None) if one is None else one for one in (function.defaults, function.kwdefaults)]
        parts = function.code, constant(function.f_globals["__name__"]), contents, *defaults
        local_variable(context, "parts").items.extend(parts)
