"""Imported only while Dynamo traces a call of a fused function.

The function is traced on Dynamo's fake tensors. Dynamo then follows the trace's program, which is plain Python, and so
guards on every attribute that it reads. The operator goes into the graph whole.
"""

import threading
from collections.abc import Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils import _pytree as pytree

from kgen.fusion.operator import operator_for

_traces, _latest = SimpleNamespace(), threading.local()


def call_in_graph(fused: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    comptime(_trace_now)
    if key := _latest_key():
        read, name, text, structure = getattr(_traces, key)
        if (values := read(fused.function, args, kwargs)) is not None:
            result = _run(name, text, *values)
            if structure is None:
                return result
            return pytree.tree_unflatten(result if isinstance(result, tuple) else [result], structure)
    return torch.compiler.disable(fused.call)(*args, **kwargs)  # a graph break, after which it runs or raises


def _trace_now(context: Any) -> None:
    names = "fused", "args", "kwargs"
    try:
        fused, args, kwargs = (example(local_variable(context, name)) for name in names)
        found = fused.traces.holding(fused.function, args, kwargs)[0]
    except Exception:
        _latest.key = ""
    else:
        _latest.key = f"trace_{id(found)}"
        vars(_traces).setdefault(_latest.key, (found.read, fused.name, found.graph.text, found.structure))
        vars(_traces)[f"{_latest.key}_kept"] = found  # so that its id is not used again


def local_variable(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def cell_contents(function: Any) -> list[Any]:
    """Of a closure that the compiled code has made. A cell that is still empty gives None."""
    effects = InstructionTranslator.current_tx().output.side_effects
    cells = function.closure.items if function.closure else []
    is_set = [effects.has_pending_mutation_of_attr(one, "cell_contents") or one.pre_existing_contents for one in cells]
    return [effects.load_cell(cell) if has_value else None for cell, has_value in zip(cells, is_set, strict=True)]


def example(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.lists.SizeVariable):
        return torch.Size(_example_number(one) for one in variable.items)
    if isinstance(variable, variables.TupleVariable | variables.ListVariable):
        return variable.python_type()(map(example, variable.items))
    if isinstance(variable, variables.ConstDictVariable):
        return {key.vt.as_python_constant(): example(value) for key, value in variable.items.items()}
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.value
    if isinstance(variable, variables.UserMethodVariable):
        return MethodType(variable.fn, example(variable.obj))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: example(value) for name, value in variable.keywords.items()}
        return partial(example(variable.func), *map(example, variable.args), **keywords)
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = tuple(CellType() if one is None else CellType(example(one)) for one in cell_contents(variable))
        function = FunctionType(variable.get_code(), variable.f_globals, closure=cells)
        defaults = [None if one is None else example(one) for one in (variable.defaults, variable.kwdefaults)]
        function.__defaults__, function.__kwdefaults__ = defaults
        return function
    return _example_number(variable)


def _example_number(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, variables.tensor.SymNodeVariable):
        return variable.sym_num.node.hint
    return variable.as_python_constant()


@torch.compiler.assume_constant_result
def _latest_key() -> str:
    return _latest.key


@torch.compiler.allow_in_graph
def _run(name: str, text: str, *values: Any) -> Any:
    return operator_for(name).run((text, *values))
