"""Reads a Definition's annotations: they check a call's arguments, and they give the torch.library schema."""

import dataclasses
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.autotune.operators.declaration import Workload
from kgen.runtime.buffer import Buffer

_SCHEMA_TYPES = {Tensor: "Tensor", int: "int", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
_SCHEMA_TYPES[torch.SymInt] = "SymInt"
_LIST_TYPES: dict[Any, str] = {tuple[int, ...]: "int[]", tuple[float, ...]: "float[]"}
_LIST_TYPES[tuple[torch.SymInt, ...]] = "SymInt[]"
_ACCEPTED = {Tensor: Buffer, int: int | torch.SymInt, float: float | int | torch.SymFloat | torch.SymInt}
_ABSENT: Any = dataclasses.MISSING


class Parameter(NamedTuple):
    name: str
    kinds: tuple[Any, ...]
    """The members of its annotation, if that is a union."""
    default: Any

    @property
    def record(self) -> Any:
        """Its class, if it is a NamedTuple of options. A schema has each of them as a parameter."""
        return self.kinds[0] if len(self.kinds) == 1 and hasattr(self.kinds[0], "_fields") else None

    @property
    def number(self) -> Any:
        """int or float, if it is that or a tensor. A schema has no unions, so it has one parameter for each."""
        return next((kind for kind in (int, float) if set(self.kinds) == {kind, Tensor}), None)

    def accepted(self) -> Any:
        if not all(kind in _SCHEMA_TYPES or kind is type(None) or _is_tuple(kind) for kind in self.kinds):
            return object
        return tuple(_ACCEPTED.get(kind) or typing.get_origin(kind) or kind for kind in self.kinds)

    def schema(self, alias: str = "") -> str:
        """Raises KeyError for a type that a schema cannot have."""
        if self.record:
            hints = typing.get_type_hints(self.record)
            fields = (_parameter(name, hints[name], _ABSENT) for name in self.record._fields)
            return ", ".join(field.schema() for field in fields)
        if self.number:
            return f"Tensor? {self.name}s, {_SCHEMA_TYPES[self.number]} {self.name}"
        kinds = [kind for kind in self.kinds if kind is not type(None)]
        if set(kinds) == {int, torch.SymInt}:  # a compiler then keeps it symbolic, where it would fix an int
            kinds = [torch.SymInt]
        if len(kinds) > 1:
            raise KeyError(self.name)
        text = (_LIST_TYPES.get(kinds[0]) or _SCHEMA_TYPES[kinds[0]]) + alias + "?" * (type(None) in self.kinds)
        return f"{text} {self.name}"


class Parameters:
    def __init__(self, definition: Any, reserved: Collection[str]) -> None:
        hints, fields = typing.get_type_hints(definition), dataclasses.fields(definition)
        self._title = definition.__name__
        self.each = [_parameter(field.name, hints[field.name], field.default) for field in fields]
        self.names = [parameter.name for parameter in self.each]
        if taken := [name for name in self.names if name in reserved or name == "operator"]:
            raise TypeError(f"{self._title} cannot have an argument named {taken[0]}: Definition uses that name")
        if any(field.kw_only or not field.init or field.default_factory is not _ABSENT for field in fields):
            raise TypeError(f"the arguments of {self._title} take a type and a plain default, and no other option")
        self._accepted = [parameter.accepted() for parameter in self.each]
        self._floats = [place for place, one in enumerate(self.each) if float in one.kinds and int not in one.kinds]

    def checked(self, name: str, buffers: list[Any]) -> list[Any]:
        """The arguments have Buffers for tensors. An int becomes a float where the schema would make it one."""
        if not all(map(isinstance, buffers, self._accepted)):
            parameter, value = next(
                (parameter, value)
                for parameter, value, accepted in zip(self.each, buffers, self._accepted, strict=True)
                if not isinstance(value, accepted)
            )
            wanted = " or ".join(_type_name(kind) for kind in parameter.kinds)
            raise TypeError(f"{name}'s {parameter.name} must be {wanted}, not {_type_name(type(value))}")
        for place in self._floats:
            if type(buffers[place]) is int:
                buffers[place] = float(buffers[place])
        return buffers

    def schema(self, written: Collection[str]) -> str | None:
        """None if an argument has a type that a schema cannot have."""
        texts: list[str] = []
        may_have_default = True
        for place, parameter in reversed(list(enumerate(self.each))):
            try:
                text = parameter.schema(f"(a{place}!)" if parameter.name in written else "")
            except KeyError:
                return None
            default = parameter.default
            is_literal = default is None or type(default) in (bool, int, float, str)
            may_have_default &= is_literal and not parameter.record
            if may_have_default and parameter.number:
                text = text.replace(",", "=None,")
            texts.append(f"{text}={default!r}" if may_have_default else text)
        return ", ".join(reversed(texts))

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        """As the schema has them."""
        flat: list[Any] = []
        for parameter, value in zip(self.each, args, strict=True):
            if parameter.number:
                flat += (value, 0) if isinstance(value, Tensor) else (None, value)
            else:
                flat += value if parameter.record else [value]
        return flat

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        values, args = (tuple(value) if isinstance(value, list) else value for value in flat), []
        for parameter in self.each:
            if parameter.record:
                args.append(parameter.record(*(next(values) for _ in parameter.record._fields)))
            elif parameter.number:
                tensor, number = next(values, None), next(values, parameter.default)
                args.append(number if tensor is None else tensor)
            else:
                args.append(next(values, parameter.default))
        return args

    def for_workload(self, workload: Workload, options: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(options) | ({"dim": workload.dim} if "dim" in self.names else {})
        if workload.dim != -1 and "dim" not in self.names:
            raise ValueError(f"{self._title} takes no dim, not {workload}")
        for name, kinds, default in self.each:
            if default is _ABSENT and name not in given:
                if Tensor not in kinds:
                    raise ValueError(f"a workload of {self._title} needs the option {name}")
                given[name] = Buffer(workload.shape, workload.dtype)
        return given

    @property
    def options(self) -> list[str]:
        """What a workload may set, by default."""
        return [name for name, kinds, _ in self.each if name != "dim" and set(kinds) - {Tensor, type(None)}]


def _parameter(name: str, annotation: Any, default: Any) -> Parameter:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return Parameter(name, typing.get_args(annotation) if is_union else (annotation,), default)


def _is_tuple(kind: Any) -> bool:
    return typing.get_origin(kind) is tuple or (isinstance(kind, type) and issubclass(kind, tuple))


def _type_name(kind: Any) -> str:
    return {Tensor: "a tensor", Buffer: "a tensor", type(None): "None"}.get(kind) or kind.__name__
