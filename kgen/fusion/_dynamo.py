"""Imported only while Dynamo traces a call of a fused function.

The function is traced on Dynamo's fake tensors. Dynamo then follows the trace's program, which is plain Python, and so
guards on every attribute that it reads. The operator goes into the graph whole.
"""

import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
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
        fused, args, kwargs = (
            _example(context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()) for name in names
        )
        found = fused.traced(args, kwargs)[0]
    except Exception:
        _latest.key = ""
    else:
        _latest.key = f"trace_{id(found)}"
        vars(_traces).setdefault(_latest.key, (found.read, fused.name, found.graph.text, found.structure))
        vars(_traces)[f"{_latest.key}_kept"] = found  # so that its id is not used again


def _example(variable: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.lists.SizeVariable):
        return torch.Size(_example_number(one) for one in variable.items)
    if isinstance(variable, variables.TupleVariable | variables.ListVariable):
        return variable.python_type()(map(_example, variable.items))
    if isinstance(variable, variables.ConstDictVariable):
        return {key.vt.as_python_constant(): _example(value) for key, value in variable.items.items()}
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.value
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
