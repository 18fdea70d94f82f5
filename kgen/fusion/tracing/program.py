"""The host's part of a trace: straight-line Python that reads a call's inputs, and checks that the graph still holds.

For `x * self.scale / x.shape[-1]` it reads the attribute and the size, checks x's dtype and rank, and returns
those three.
"""

import operator
import re
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

_VARIABLE = re.compile(r"\bv\d+\b")
_TYPE_CHECK = "type"


class _Statement(NamedTuple):
    text: str
    owner: str | None
    """It is left out unless this variable is used. A check, which has None or _TYPE_CHECK, is always kept."""


class Program:
    def __init__(self) -> None:
        self._statements: list[_Statement] = []
        self._variables: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        self.choices: set[str] = set()
        """The flags and branches that the graph depends on."""

    def assign(self, expression: str, *, again: bool = False) -> str:
        """A variable with that value. `again` is for a call, which may answer differently each time."""
        if again or expression not in self._variables:
            self._variables[expression] = variable = f"v{len(self._statements)}"
            self._statements.append(_Statement(f"{variable} = {expression}", variable))
        return self._variables[expression]

    def require(self, condition: str, *, of_type: bool = False) -> None:
        if (
            statement := _Statement(f"if not ({condition}): return None", _TYPE_CHECK if of_type else None)
        ) not in self._statements:
            self._statements.append(statement)

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return f"({value})"
        name = next((name for name, known in self._constants.items() if known is value), f"c{len(self._constants)}")
        self._constants[name] = value
        return name

    def text_of(self, value: Any) -> str:
        if isinstance(value, Traced):
            return value._variable
        if isinstance(value, tuple | list):
            elements = "".join(f"{self.text_of(element)}, " for element in value)
            return f"({elements})" if isinstance(value, tuple) else f"[{elements}]"
        return self.constant(value)

    def used_by(self, results: Sequence[str], with_types: bool = True) -> set[str]:
        used = {*_VARIABLE.findall(" ".join(results)), *[_TYPE_CHECK] * with_types}
        for text, owner in reversed(self._statements):
            if owner is None or owner in used:
                used.update(_VARIABLE.findall(text))
        return used

    def function(self, results: Sequence[str]) -> Callable[..., tuple[Any, ...] | None]:
        """Of the traced function, and of a call's args and kwargs. It gives None where the graph does not hold."""
        kept = {None, *self.used_by(results)}
        body = [text for text, owner in self._statements if owner in kept] + [f"return {', '.join(results)},"]
        source = "def read(function, args, kwargs):\n" + "".join(f"    {line}\n" for line in body)
        scope = dict(self._constants)  # with no `__name__`, which Dynamo would try to import
        exec(compile(source, "<kgen_read>", "exec"), scope)
        return scope["read"]


class Traced:
    """Stands for a value that the program reads anew at each call. Its own attributes keep out of that value's way."""

    _variable: str
    _value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        """So that torch's argument parser takes it for any type. The tracer gets the call first."""
        return NotImplemented


def concrete(value: Any) -> Any:
    """As it is in the traced call, with no promise for later calls."""
    if isinstance(value, Traced):
        return value._value
    if type(value) is list:
        return [*map(concrete, value)]
    return getattr(value, "_make", tuple)(map(concrete, value)) if isinstance(value, tuple) else value


def _arithmetic(function: Callable[..., Any], template: str) -> tuple[Any, Any]:
    def forward(left: Any, right: Any) -> Any:
        if not (isinstance(left, Real) and isinstance(right, Real)):
            return NotImplemented
        program = (left if isinstance(left, Number) else right)._program  # type: ignore[attr-defined]
        variable = program.assign(template.format(program.text_of(left), program.text_of(right)))
        return Number(program, variable, function(concrete(left), concrete(right)))

    return forward, lambda right, left: forward(left, right)


def _comparison(function: Callable[..., Any], sign: str) -> Any:
    def compare(self: "Number", other: Any) -> Any:
        if not isinstance(other, Real):
            return NotImplemented
        outcome = bool(function(self._value, concrete(other)))
        self._program.require(f"{'not ' * (not outcome)}{self._variable} {sign} {self._program.text_of(other)}")
        self._program.choices.add(f"{self.label} {sign} {getattr(other, 'label', other)}: {outcome}")
        return outcome

    return compare


class Number(Traced):
    """Arithmetic on it is done at each call. A branch on it is checked at each call."""

    def __init__(self, program: Program, variable: str, value: Any, label: str = "number", axis: Any = None) -> None:
        self._program, self._variable, self._value, self.label = program, variable, value, label
        self.axis = axis
        """If it is a tensor's size."""

    def fixed(self) -> Any:
        """Its value, which from now on the graph depends on."""
        self._program.require(f"{self._variable} == {self._program.constant(self._value)}")
        return self._value

    def _chosen(self) -> Any:
        self._program.choices.add(f"{self.label} = {self._value}")
        return self.fixed()

    def __index__(self) -> int:
        return operator.index(self._chosen())

    def __int__(self) -> int:
        return int(self._chosen())

    def __float__(self) -> float:
        return float(self._chosen())

    def __hash__(self) -> int:
        return hash(self._chosen())

    def __bool__(self) -> bool:
        return self != 0

    def __format__(self, spec: str) -> str:
        return format(self._chosen(), spec)

    def __repr__(self) -> str:
        return repr(self._chosen())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} object has no attribute {name!r}")
        return getattr(self._chosen(), name)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return Number(self._program, self._program.assign(f"abs({self._variable})"), abs(self._value))

    def __round__(self, digits: int | None = None) -> Any:
        variable = self._program.assign(f"round({self._variable}, {self._program.text_of(digits)})")
        return Number(self._program, variable, round(self._value, concrete(digits)))

    __add__, __radd__ = _arithmetic(operator.add, "{} + {}")
    __sub__, __rsub__ = _arithmetic(operator.sub, "{} - {}")
    __mul__, __rmul__ = _arithmetic(operator.mul, "{} * {}")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "{} / {}")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "{} // {}")
    __mod__, __rmod__ = _arithmetic(operator.mod, "{} % {}")
    __pow__, __rpow__ = _arithmetic(operator.pow, "{} ** {}")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "{} << {}")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, "{} >> {}")
    __and__, __rand__ = _arithmetic(operator.and_, "{} & {}")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")


def fixed(value: Any) -> Any:
    return value.fixed() if isinstance(value, Number) else value


def dtype_of_number(value: Any) -> torch.dtype:
    return torch.bool if isinstance(value, bool) else torch.int64 if isinstance(value, Integral) else torch.float32
