"""Follows numbers through plain Python, and writes down what happens to them as a function without branches.

Arithmetic on a Symbol becomes a line of that function. A comparison becomes a *guard*: a line that gives up unless the
comparison comes out the same again. Any other use, such as a hash or a format, guards the number's exact value.
"""

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any


class Trace:
    def __init__(self, values: Sequence[int]) -> None:
        self.inputs = [Symbol(self, f"n{place}", value) for place, value in enumerate(values)]
        self._lines: dict[str, None] = {}
        self._symbols: dict[str, Symbol] = {}
        self._scope: dict[str, Any] = {"ceil": math.ceil, "floor": math.floor}

    def name_of(self, value: Any) -> str:
        """How the function refers to a Symbol, or to any other value as a constant."""
        if type(value) is Symbol:
            assert value.trace is self, "a size was kept from an earlier call"
            return value.name
        if type(value) is int:
            return f"({value})"
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def assign(self, expression: str, value: Any) -> "Symbol":
        if expression not in self._symbols:
            self._symbols[expression] = Symbol(self, name := f"v{len(self._symbols)}", value)
            self._lines[f"{name} = {expression}"] = None
        return self._symbols[expression]

    def guard(self, condition: str, outcome: bool) -> bool:
        self._lines[f"if {'not ' * outcome}{condition}: return None"] = None
        return outcome

    def function(self, result: str) -> Callable[..., Any]:
        """It takes the inputs, and gives the expression `result`, or None if a guard fails."""
        header = f"def traced({', '.join(symbol.name for symbol in self.inputs)}):"
        exec("\n    ".join([header, *self._lines, f"return {result}"]), self._scope)
        return self._scope["traced"]


def _binary(sign: str, function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        pair = (other, self) if reflected else (self, other)
        if type(other) not in (Symbol, int, bool, float):
            is_number = isinstance(other, Number)
            return function(*[one.pinned() if one is self else one for one in pair]) if is_number else NotImplemented
        result = function(*[one.value if type(one) is Symbol else one for one in pair])
        expression = f" {sign} ".join(map(self.trace.name_of, pair))
        return self.trace.guard(expression, result) if type(result) is bool else self.trace.assign(expression, result)

    return method


def _both_ways(sign: str, function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(sign, function), _binary(sign, function, reflected=True)


def _unary(name: str, function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: self.trace.assign(f"{name}({self.name})", function(self.value))


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(self.pinned(), *args)


class Symbol:
    """It is no subclass of int, whose value C code could read without leaving a guard."""

    __slots__ = "name", "trace", "value"

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` takes the branch that it takes for a real size."""
        return type(self.value)

    def pinned(self) -> Any:
        self.trace.guard(f"{self.name} == {self.trace.name_of(self.value)}", True)
        return self.value

    def bit_length(self) -> int:
        return self.trace.assign(f"{self.name}.bit_length()", self.value.bit_length()).pinned()

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    __add__, __radd__ = _both_ways("+", operator.add)
    __sub__, __rsub__ = _both_ways("-", operator.sub)
    __mul__, __rmul__ = _both_ways("*", operator.mul)
    __truediv__, __rtruediv__ = _both_ways("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways("//", operator.floordiv)
    __mod__, __rmod__ = _both_ways("%", operator.mod)
    __pow__, __rpow__ = _both_ways("**", operator.pow)
    __lshift__, __rlshift__ = _both_ways("<<", operator.lshift)
    __rshift__, __rrshift__ = _both_ways(">>", operator.rshift)
    __and__, __rand__ = _both_ways("&", operator.and_)
    __or__, __ror__ = _both_ways("|", operator.or_)
    __eq__, __ne__ = _binary("==", operator.eq), _binary("!=", operator.ne)
    __lt__, __le__ = _binary("<", operator.lt), _binary("<=", operator.le)
    __gt__, __ge__ = _binary(">", operator.gt), _binary(">=", operator.ge)
    __neg__, __abs__, __round__ = _unary("-", operator.neg), _unary("abs", abs), _unary("round", round)
    __ceil__, __floor__ = _unary("ceil", math.ceil), _unary("floor", math.floor)
    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    __hash__, __repr__, __format__ = _pinning(hash), _pinning(repr), _pinning(format)
