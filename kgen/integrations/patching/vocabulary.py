"""Reads a function's code for what a comparison on small inputs would miss, such as a rule for long sequences."""

import dis
import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from kgen.integrations.patching.methods import Left, codes_in

_VIEWS = "torch shape size dtype device to type type_as float float32 contiguous unsqueeze view reshape transpose cat"
ROTATION = frozenset(f"{_VIEWS} stack flatten unflatten split chunk unbind repeat_interleave".split())
ATTENTION = frozenset(
    f"""{_VIEWS} nn F functional matmul softmax dropout tanh expand max values logsumexp sigmoid
    training num_key_value_groups head_dim sinks hasattr getattr""".split()
)
# Dimensions and halves. A larger number could be a length or a count of heads that no comparison reaches.
_NUMBERS = frozenset([*range(-4, 5), -0.5])


def check(function: Any, names: Collection[str], *, may_compare: bool) -> None:
    """It and the functions that it calls may mention only these names."""
    for code, scope in _codes_of(function, set()):
        strange = [
            name for name in code.co_names if name not in names and not isinstance(scope.get(name), FunctionType)
        ]
        strange += [str(one) for one in _constants(code.co_consts) if one not in _NUMBERS]
        strange += [one.argval for one in dis.get_instructions(code) if one.opname == "COMPARE_OP" and not may_compare]
        if strange:
            raise Left(f"{code.co_name} has `{strange[0]}`, whose effect a comparison on small inputs could miss")


def _codes_of(function: Any, seen: set[Any]) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    if isinstance(function, torch.nn.Module) and "_create_func_module" in type(function).__qualname__:
        # The package `kernels` has wrapped it.
        held = inspect.getclosurevars(function.forward).nonlocals.values()
        function = next((one for one in held if isinstance(one, FunctionType)), function)
    if not isinstance(function, FunctionType) or function.__closure__:
        raise Left(f"{getattr(function, '__name__', type(function).__name__)} is not a plain function")
    seen.add(function)
    for code in function.__code__, *codes_in(function.__code__):
        yield code, function.__globals__
        for called in map(function.__globals__.get, code.co_names):
            if isinstance(called, FunctionType) and called not in seen:
                yield from _codes_of(called, seen)


def _constants(values: tuple[Any, ...]) -> Iterator[float]:
    for value in values:
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, tuple):
            yield from _constants(value)
        elif isinstance(value, int | float):
            yield value
