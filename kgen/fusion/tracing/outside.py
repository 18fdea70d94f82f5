"""Notes all that a traced function reads from outside itself: arguments, globals, closures, attributes and items.

The function runs as a copy, in which each of those is a stand-in. So does every Python function that it calls, except
torch's, which the tracer sees, and the standard library's, which the program calls anew each time.
"""

import builtins
import enum
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kgen.autotune.operators.wrapper import fused_behind, is_wrapper
from kgen.fusion.tracing.errors import Line, unsupported, users_line
from kgen.fusion.tracing.program import Number, Program, Traced, concrete
from kgen.runtime import compat

_PLAIN = (type(None), bool, str, bytes, enum.Enum, torch.dtype, torch.device, torch.memory_format)
_LIBRARIES = {*sys.stdlib_module_names, "numpy"} - {"__main__", "test"}
_MUTATORS = {"append", "extend", "insert", "add", "update", "clear", "pop", "remove", "setdefault"}
_ABOUT_A_TENSOR = {"is_tensor", "is_floating_point", "is_complex"}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_EVERYWHERE = object()


class Reader:
    def __init__(self, program: Program, tensor: Callable[[Tensor, str, str], Any], kgens: Callable[..., Any]) -> None:
        """`tensor(value, variable, label)` makes a tensor's stand-in. `kgens` traces a call of a kgen operator."""
        self.program, self._tensor, self._kgens = program, tensor, kgens
        self._stand_ins: dict[str, Any] = {}
        self._objects: dict[int, Outside] = {}
        self._sources: dict[str, tuple[int, Any]] = {}
        self._writes: dict[tuple[int, Any], tuple[str, Line]] = {}
        self._grad_mode = torch.is_grad_enabled()

    def read(self, value: Any, expression: str, label: str, source: tuple[Any, Any] | None = None) -> Any:
        """`source` is the object that holds the value, and its key there."""
        variable = self.program.assign(expression)
        if source and not inspect.isroutine(value):
            self._sources[variable] = id(source[0]), source[1]
        if variable not in self._stand_ins:
            self._stand_ins[variable] = self._stand_in(value, variable, label)
        return self._stand_ins[variable]

    def _stand_in(self, value: Any, variable: str, label: str) -> Any:
        program = self.program
        if isinstance(value, Tensor):
            return self._tensor(value, variable, label)
        if isinstance(value, _PLAIN) or _is_torchs(value):
            sign = "==" if isinstance(value, str | bytes | torch.device) else "is"
            program.require(f"{variable} {sign} {program.constant(value)}")
            if not isinstance(value, ModuleType | torch.device | type):
                program.choices.add(f"{label} = {getattr(value, '__name__', value)}")
            return self.from_library(value) if _is_torchs(value) else value
        condition = f"type({variable}) is {program.constant(type(value))}"
        value = compat.size_hint(value)
        if not inspect.isroutine(value):  # which is checked by its code, or is called each time
            program.require(condition, if_used=variable if isinstance(value, Real) else None)
        if isinstance(value, Real):
            return Number(program, variable, value, label)
        if isinstance(value, tuple):
            program.require(f"len({variable}) == {len(value)}")
            elements = [self.read(one, f"{variable}[{place}]", f"{label}_{place}") for place, one in enumerate(value)]
            return getattr(value, "_make", tuple)(elements)
        if (known := self._objects.setdefault(id(value), Outside(self, variable, value, label)))._variable != variable:
            program.require(f"{variable} is {known._variable}")
        return known

    def from_library(self, value: Any) -> Any:
        """What torch and math hold does not change. A function that asks for torch's settings is called each time."""
        name = getattr(value, "__name__", "")
        asks = name.startswith(("is_", "get_", "are_")) and name not in _ABOUT_A_TENSOR
        if isinstance(value, ModuleType) or asks or (callable(value) and _package_of(value) == "math"):
            return Outside(self, self.program.constant(value), value, name)
        return value

    def write(self, holder: Any, key: Any, name: str, value: Any) -> Any:
        """It happens once, now, as a `print` would."""
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            raise unsupported(f"storing a tensor in `{name}`", "return it instead")
        self._writes[id(holder), key] = name, users_line()
        return tree_map(concrete, value)

    def check_writes(self, results: Sequence[str]) -> None:
        for variable in self.program.used_by(results) & self._sources.keys():
            holder, key = self._sources[variable]
            if write := self._writes.get((holder, key)) or self._writes.get((holder, _EVERYWHERE)):
                raise unsupported(f"changing `{write[0]}`", "the maths depends on it", write[1])

    def call(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(callee, Outside):
            return callee(*args, **kwargs)
        function = callee._value
        owner = getattr(function, "__self__", None)
        if fused_behind(function):
            return self.call(callee.__wrapped__, args if owner is None else (callee.__self__, *args), kwargs)
        if isinstance(function, torch.nn.Module):
            self.program.require(f"not ({' or '.join(f'{callee._variable}.{hooks}' for hooks in _HOOKS)})")
            if any(getattr(function, hooks) for hooks in _HOOKS):
                raise unsupported(f"calling {type(function).__name__}", "it has hooks")
            return self.call(callee.forward, args, kwargs)
        if isinstance(function, partial):
            return self.call(callee.func, (*callee.args, *args), {**callee.keywords, **kwargs})
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            raise unsupported(f"the autograd Function {owner.__name__}")
        if isinstance(function, FunctionType) and is_wrapper(function):
            self.program.require(f"{callee._variable} is {self.program.constant(function)}")
            return self._kgens(function, args, kwargs)
        if _package_of(function) not in _LIBRARIES and not _is_torchs(function):
            if isinstance(function, MethodType):
                args = callee.__self__, *args
                if not isinstance(function.__func__, FunctionType):
                    return self.call(callee.__func__, args, kwargs)
                # Even a method of torch's is traced, since it reads its object's attributes.
                variable = self.program.assign(f"{callee._variable}.__func__")
                return self._run_copy(Outside(self, variable, function.__func__, ""), args, kwargs)
            if isinstance(function, FunctionType):
                return self._run_copy(callee, args, kwargs)
            if isinstance(method := inspect.getattr_static(type(function), "__call__", None), FunctionType):
                return self.call(self.read(method, self.program.constant(method), "call"), (callee, *args), kwargs)
        if isinstance(owner, list | dict | set) and function.__name__ in _MUTATORS:
            name = f"a {type(owner).__name__}"
            return function(*self.write(owner, _EVERYWHERE, name, args), **self.write(owner, _EVERYWHERE, name, kwargs))
        return self._call_each_time(callee, args, kwargs)

    def _call_each_time(self, callee: "Outside", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        program, function = self.program, callee._value
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            program.require(f"{callee._variable} == {program.constant(function)}")
            return function(*args, **kwargs)
        texts = [
            *map(program.text_of, args),
            *(f"**{{{key!r}: {program.text_of(one)}}}" for key, one in kwargs.items()),
        ]
        with torch.set_grad_enabled(self._grad_mode):
            result = function(*concrete([*args]), **{key: concrete(one) for key, one in kwargs.items()})
        return self.read(result, program.assign(f"{callee._variable}({', '.join(texts)})", again=True), callee._label)

    def _run_copy(self, callee: "Outside", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        function, at = callee._value, callee._variable
        code, cells = function.__code__, function.__closure__ or ()
        self.program.require(f"{at}.__code__ is {self.program.constant(code)}")
        held = {}
        for place, (name, cell) in enumerate(zip(code.co_freevars, cells, strict=True)):
            with suppress(ValueError):  # the cell is still empty
                held[name] = self.read(cell.cell_contents, f"{at}.__closure__[{place}].cell_contents", name, (cell, ""))
        own_cells = tuple(CellType(held[name]) if name in held else CellType() for name in code.co_freevars)
        scope = _Globals(self, function.__globals__, at)
        copy = FunctionType(code, scope, function.__name__, None, own_cells)

        def default(name: str, value: Any, expression: str) -> Any:
            is_given = name in kwargs or name in code.co_varnames[: min(len(args), code.co_argcount)]
            return None if is_given else self.read(value, expression, name)

        defaults = function.__defaults__ or ()
        named = enumerate(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))
        copy.__defaults__ = tuple(default(name, one, f"{at}.__defaults__[{place}]") for place, (name, one) in named)
        copy.__kwdefaults__ = {
            name: default(name, one, f"{at}.__kwdefaults__[{name!r}]")
            for name, one in (function.__kwdefaults__ or {}).items()
        }
        result = copy(*args, **kwargs)
        for name, cell, own in zip(code.co_freevars, cells, own_cells, strict=True):
            if name in held and own.cell_contents is not held[name]:
                cell.cell_contents = self.write(cell, "", name, own.cell_contents)
        for name in scope.keys() - {"__builtins__", "__name__"}:
            function.__globals__[name] = self.write(function.__globals__, name, name, scope[name])
        return result

    def builtins(self) -> dict[str, Any]:
        """Those that would lose track of a stand-in are replaced."""

        def import_module(*args: Any) -> Any:
            return self.read(module := builtins.__import__(*args), self.program.constant(module), "module")

        def no_super(*args: Any) -> Any:
            raise unsupported("super()", "name the base class, as in Base.forward(self, x)")

        conversions = {kind.__name__: Outside(self, kind.__name__, kind, "number") for kind in (float, int)}
        return vars(builtins) | conversions | {"__import__": import_module, "super": no_super}


class _Globals(dict[str, Any]):
    def __init__(self, reader: Reader, real: dict[str, Any], function: str) -> None:
        super().__init__(__builtins__=reader.builtins(), __name__=real.get("__name__"))
        self._reader, self._real, self._function = reader, real, function

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        return self._reader.read(value, f"{self._function}.__globals__[{name!r}]", name, (self._real, name))


class Outside(Traced):
    """Any other object."""

    _reader: Reader
    _label: str

    def __init__(self, reader: Reader, variable: str, value: Any, label: str) -> None:
        vars(self).update(_reader=reader, _variable=variable, _value=value, _label=label)

    def __getattr__(self, name: str) -> Any:
        holder, reader = self._value, self._reader
        if isinstance(holder, ModuleType) and _is_torchs(holder):
            return reader.from_library(getattr(holder, name))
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
        return self._reader.read(function(self._value, *concrete(args)), expression, self._label, (self._value, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._reader.call(self, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._through(tuple))

    def __len__(self) -> int:
        return self._through(len).__index__()

    def __bool__(self) -> bool:
        return self._through(bool)

    def __contains__(self, item: Any) -> bool:
        return self._through(_contains, item)

    def __eq__(self, other: Any) -> Any:
        return self._through(_equals, other)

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


def _contains(holder: Any, item: Any) -> bool:
    return item in holder


def _equals(one: Any, other: Any) -> Any:
    return one == other


def _package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = getattr(value, "__objclass__", value)
    return (getattr(owner, "__module__", None) or "builtins").partition(".")[0]


def _is_torchs(value: Any) -> bool:
    """A module, function or class of torch's or math's, and not an object such as a layer."""
    is_code = isinstance(value, ModuleType | type) or (inspect.isroutine(value) and not isinstance(value, MethodType))
    return is_code and _package_of(value) in ("torch", "math") and not fused_behind(value)
