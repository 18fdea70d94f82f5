"""Outside: the stand-in for an object that a traced function reads, such as a module or a dict."""

import inspect
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from kgen.fusion.tracing.origins import LIBRARIES, is_torchs, package_of
from kgen.fusion.tracing.program import Traced, concrete

ANY_KEY = object()
"""Of a read or a write that may touch any part of an object."""


class Outside(Traced):
    """Whatever is asked of it goes through the Reader."""

    _reader: Any
    _label: str

    def __init__(self, reader: Any, variable: str, value: Any, label: str) -> None:
        vars(self).update(_reader=reader, _variable=variable, _value=value, _label=label)

    def __getattr__(self, name: str) -> Any:
        holder, reader = self._value, self._reader
        if isinstance(holder, ModuleType) and is_torchs(holder):
            return reader.from_library(getattr(holder, name))
        getter = getattr(inspect.getattr_static(type(holder), name, None), "fget", None)
        if isinstance(getter, FunctionType) and package_of(getter) not in (*LIBRARIES, "torch"):
            return reader.read(getter, reader.program.constant(getter), name)(self)
        if not hasattr(holder, name):
            reader.program.require(f"not hasattr({self._variable}, {reader.program.constant(name)})")
        value = getattr(holder, name)
        expression = f"getattr({self._variable}, {reader.program.constant(name)})"
        return reader.read(
            value, f"{self._variable}.{name}" if name.isidentifier() else expression, name, (holder, name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._value, name, self._reader.write(self._value, name, name, value))

    def __getitem__(self, key: Any) -> Any:
        expression, key = f"{self._variable}[{self._reader.program.text_of(key)}]", concrete(key)
        label = key if isinstance(key, str) else self._label
        return self._reader.read(self._value[key], expression, label, (self._value, repr(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._value[concrete(key)] = self._reader.write(self._value, repr(key), f"{self._label}[{key!r}]", value)

    def _through(self, function: Callable[..., Any], *args: Any) -> Any:
        program = self._reader.program
        expression = f"{program.constant(function)}({', '.join(map(program.text_of, (self, *args)))})"
        return self._reader.read(
            function(self._value, *concrete(args)), expression, self._label, (self._value, ANY_KEY)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._reader.call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._through(tuple))

    def __len__(self) -> int:
        return self._through(len).__index__()

    def __bool__(self) -> bool:
        return self._through(bool)

    def __contains__(self, item: Any) -> bool:
        return self._through(operator.contains, item)

    def __eq__(self, other: Any) -> Any:
        return self._through(operator.eq, other)

    def __add__(self, other: Any) -> Any:
        return self._through(operator.add, other)

    def __repr__(self) -> str:
        return self._through(repr)

    def __str__(self) -> str:
        return self._through(str)

    def __hash__(self) -> int:
        self._reader.program.require(f"{self._variable} is {self._reader.program.constant(self._value)}")
        return hash(self._value)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self._value)

    def __or__(self, other: Any) -> Any:
        return self._value | concrete(other)  # as in isinstance(eps, float | int)

    def __enter__(self) -> Any:
        return self._value.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self._value.__exit__(*error)


class TypeFunction(Outside):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._reader.type_of(*args) if len(args) == 1 else type(*args, **kwargs)
