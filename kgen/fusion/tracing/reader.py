"""Notes all that a traced function reads from outside itself: arguments, globals, closures, attributes and items.

The function runs as a copy, in which each of those is a stand-in. So does every Python function that it calls, except
torch's, which the tracer sees, and the standard library's, which the program calls anew each time.
"""

import builtins
import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from numbers import Real
from traceback import walk_stack
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from kgen.autotune.operators.wrapper import fused_behind, is_wrapper
from kgen.fusion.tracing.errors import Line, unsupported, users_line
from kgen.fusion.tracing.origins import LIBRARIES, has_users_methods, is_torchs, package_of
from kgen.fusion.tracing.outside import ANY_KEY, Outside, TypeFunction
from kgen.fusion.tracing.program import Number, Program, concrete
from kgen.runtime import compat

_PLAIN = (type(None), bool, str, bytes, enum.Enum, torch.dtype, torch.device, torch.memory_format)
_MUTATORS = {"append", "extend", "insert", "add", "update", "clear", "pop", "remove", "setdefault"}
_ABOUT_A_TENSOR = {"is_tensor", "is_floating_point", "is_complex"}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class Reader:
    def __init__(self, program: Program, tensor: Callable[[Tensor, str, str], Any], kgens: Callable[..., Any]) -> None:
        """`tensor(value, variable, label)` makes a tensor's stand-in. `kgens` traces a call of a kgen operator."""
        self.program, self._tensor, self._kgens = program, tensor, kgens
        self._stand_ins: dict[str, Any] = {}
        self._objects: dict[int, Outside] = {}
        self._sources: dict[str, tuple[int, Any]] = {}
        self._writes: dict[tuple[int, Any], tuple[str, Line]] = {}
        self._conversions = {kind.__name__: Outside(self, kind.__name__, kind, "number") for kind in (float, int)}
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
        if (isinstance(value, _PLAIN) and not has_users_methods(value)) or is_torchs(value):
            sign = "==" if isinstance(value, str | bytes | torch.device) else "is"
            program.require(f"{variable} {sign} {program.constant(value)}")
            if not isinstance(value, ModuleType | torch.device | type):
                program.choices.add(f"{label} = {getattr(value, '__name__', value)}")
            return self.from_library(value) if is_torchs(value) else value
        condition = f"type({variable}) is {program.constant(type(value))}"
        value = compat.size_hint(value)
        if not inspect.isroutine(value):  # which is checked by its code, or is called each time
            program.require(condition, of_type=True)
        if isinstance(value, Real):
            return Number(program, variable, value, label)
        if isinstance(value, tuple) and not has_users_methods(value):
            program.require(f"len({variable}) == {len(value)}")
            elements = [self.read(one, f"{variable}[{place}]", f"{label}_{place}") for place, one in enumerate(value)]
            return getattr(value, "_make", tuple)(elements)
        for other in self._objects.values():  # so that `is` keeps its answer
            if type(other._value) is type(value) and (other._value is value or not inspect.isroutine(value)):
                program.require(f"{variable} is {'not ' * (other._value is not value)}{other._variable}")
        return self._objects.setdefault(id(value), Outside(self, variable, value, label))

    def from_library(self, value: Any) -> Any:
        """What torch and math hold does not change. A function that asks for torch's settings is called each time."""
        name = getattr(value, "__name__", "")
        asks = name.startswith(("is_", "get_", "are_")) and name not in _ABOUT_A_TENSOR
        if isinstance(value, ModuleType) or asks or (callable(value) and package_of(value) == "math"):
            return Outside(self, self.program.constant(value), value, name)
        return value

    def write(self, holder: Any, key: Any, name: str, value: Any) -> Any:
        """It happens once, now, as a `print` would."""
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            raise unsupported(f"storing a tensor in `{name}`", "return it instead")
        self._writes[id(holder), key] = name, users_line()
        return tree_map(concrete, value)

    def check_writes(self, results: Sequence[str]) -> None:
        for variable in self.program.used_by(results, with_types=False) & self._sources.keys():
            holder, key = self._sources[variable]
            for (written, place), (name, line) in self._writes.items():
                if written == holder and (place == key or ANY_KEY in (place, key)):
                    raise unsupported(f"changing `{name}`", "the maths depends on it", line)

    def check_is_copied(self, frame: FrameType) -> None:
        """The user's code must run as a copy, or what it reads would go unnoticed."""
        is_library = (frame.f_globals.get("__name__") or "").partition(".")[0] in (*LIBRARIES, "kgen")
        copies = (isinstance(one.f_globals, _Globals) for one, _ in walk_stack(frame))
        if not is_library and not next(copies) and any(copies):
            raise unsupported(
                f"`{frame.f_code.co_qualname}`", "its object was made inside the function; make it outside"
            )

    def call(self, callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(callee, Outside):
            return callee(*args, **kwargs)
        function = callee._value
        owner = getattr(function, "__self__", None)
        if fused_behind(function):
            return self.call(callee.__wrapped__, args if owner is None else (callee.__self__, *args), kwargs)
        if isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__:
            self._check_no_hooks(callee)
            return self.call(callee.forward, args, kwargs)
        if isinstance(function, partial):
            return self.call(callee.func, (*callee.args, *args), {**callee.keywords, **kwargs})
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            raise unsupported(f"the autograd Function {owner.__name__}")
        if isinstance(function, FunctionType) and is_wrapper(function):
            self.program.require(f"{callee._variable} is {self.program.constant(function)}")
            return self._kgens(function, args, kwargs)
        if package_of(function) not in LIBRARIES and not is_torchs(function):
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
            return function(*self.write(owner, ANY_KEY, name, args), **self.write(owner, ANY_KEY, name, kwargs))
        return self._call_each_time(callee, args, kwargs)

    def _check_no_hooks(self, module: Outside) -> None:
        every_module = torch.nn.modules.module
        for holder, variable, prefix, why in (
            (module._value, module._variable, "", "it has hooks"),
            (every_module, self.program.constant(every_module), "_global", "a hook is registered for all modules"),
        ):
            if any(getattr(holder, prefix + hooks) for hooks in _HOOKS):
                raise unsupported(f"calling {type(module._value).__name__}", why)
            self.program.require(f"not ({' or '.join(f'{variable}.{prefix}{hooks}' for hooks in _HOOKS)})")

    def _call_each_time(self, callee: Outside, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        program, function = self.program, callee._value
        owner = getattr(function, "__self__", None)
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            if isinstance(owner, Mapping) and function.__name__ == "get":
                return callee.__self__[args[0]] if args[0] in callee.__self__ else args[1]
            is_users_class = isinstance(function, type) and package_of(function) not in LIBRARIES
            is_record = is_users_class and (issubclass(function, tuple) or is_dataclass(function))
            if (is_users_class and not is_record) or not isinstance(owner, ModuleType | None):
                raise unsupported(f"passing a tensor to `{getattr(function, '__name__', callee._label)}`")
            program.require(f"{callee._variable} == {program.constant(function)}")
            return function(*args, **kwargs)
        texts = [
            *map(program.text_of, args),
            *(f"**{{{key!r}: {program.text_of(one)}}}" for key, one in kwargs.items()),
        ]
        with torch.set_grad_enabled(self._grad_mode):
            result = function(*concrete([*args]), **{key: concrete(one) for key, one in kwargs.items()})
        variable = program.assign(f"{callee._variable}({', '.join(texts)})", again=True)
        return self.read(result, variable, callee._label, (owner, ANY_KEY))

    def _run_copy(self, callee: Outside, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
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

        own = {"__import__": import_module, "super": no_super, "callable": lambda value: callable(concrete(value))}
        return vars(builtins) | self._conversions | own | {"type": TypeFunction(self, "type", type, "type")}

    def type_of(self, value: Any) -> Any:
        """The very stand-in that the class's name would give."""
        kind = value.tracer.type_of(value) if isinstance(value, Tensor) else value.__class__  # type: ignore[attr-defined]
        if package_of(kind) == "builtins":
            return self._conversions.get(kind.__name__, kind)
        return self.read(kind, self.program.constant(kind), "type")


class _Globals(dict[str, Any]):
    def __init__(self, reader: Reader, real: dict[str, Any], function: str) -> None:
        super().__init__(__builtins__=reader.builtins(), __name__=real.get("__name__"))
        self._reader, self._real, self._function = reader, real, function

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        return self._reader.read(value, f"{self._function}.__globals__[{name!r}]", name, (self._real, name))
