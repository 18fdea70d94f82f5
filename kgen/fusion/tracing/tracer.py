"""Runs a function on Symbols, under a TorchFunctionMode that sees each of its torch calls."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from kgen.fusion.ir.graph import DTYPES, Graph, Input, Output, fresh_name, is_name
from kgen.fusion.ir.nodes import Kind, Node, in_order
from kgen.fusion.ir.rewriting import optimised
from kgen.fusion.tracing import losses, pointwise, reductions, views  # noqa: F401 (they fill the table)
from kgen.fusion.tracing.axes import (
    Axis,
    Dims,
    FoundUnits,
    Member,
    Noted,
    join_if_apart,
    must_be_units,
    one_space,
    roots,
)
from kgen.fusion.tracing.errors import Refusal, unsupported, users_frame, users_line
from kgen.fusion.tracing.functions import FUNCTIONS
from kgen.fusion.tracing.outside import Outside
from kgen.fusion.tracing.program import Number, Program, concrete
from kgen.fusion.tracing.reader import Reader
from kgen.fusion.tracing.subclasses import check_is_plain
from kgen.fusion.tracing.symbols import HALVES, Storage, Symbol, checked, declared_as, detached, promoted, symbol, view
from kgen.runtime import compat
from kgen.runtime.source import digest

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor"
_FACTORIES = {"tensor": "new_tensor", "as_tensor": "new_tensor"} | {
    name: f"new_{name}" for name in ("zeros", "ones", "full")
}
_NO_MATHS = {"_set_grad_enabled", "device"}


class Trace(NamedTuple):
    graph: Graph
    read: Callable[..., tuple[Any, ...] | None]
    """From the function, args and kwargs to the graph's inputs. None, or an error, if this graph is not theirs."""
    structure: pytree.TreeSpec | None
    """Of the results, unless they are one tensor or a tuple of several."""


def trace(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], is_builtin: bool = False
) -> Trace:
    """A built-in takes any subclass as a plain tensor, as kgen's other operators do."""
    return with_units_found(lambda units: Tracer(units, is_builtin).run(function, args, kwargs))


def with_units_found(attempt: Callable[[set[Member]], Any]) -> Any:
    units: set[Member] = set()
    while True:
        try:
            with compat.outside_of_modes():
                return attempt(units)
        except FoundUnits as found:
            units |= found.members


def _without_gradient(result: Any, args: Sequence[Any]) -> Any:
    def cut(tensor: Symbol) -> Symbol:
        if any(tensor.memory is one.memory for one in args if isinstance(one, Symbol)):
            return tensor if tensor is args[0] else view(tensor, tensor.dims, detach=True)
        tensor.memory.node = detached(tensor.node)
        return tensor

    return pytree.tree_map_only(Symbol, cut, result)


class Tracer(TorchFunctionMode):
    def __init__(self, units: set[Member], is_builtin: bool) -> None:
        super().__init__()
        self._units, self._is_builtin, self._program = units, is_builtin, Program()
        self._reader = Reader(self._program, self._tensor, self.trace_call)
        self._tensors: dict[str, tuple[Tensor, str, Symbol]] = {}
        self._numbers: dict[str, Input] = {}
        """By their expressions in the program."""
        self._names: dict[Node, str] = {}
        self._shapes: list[Noted] = []
        self._reductions: list[tuple[Noted, Sequence[Axis]]] = []
        self._operation: str | None = None
        self._autocast = {device: torch.is_autocast_enabled(device) for device in ("cuda", "cpu")}
        self._is_over = False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        try:
            callee = self._reader.read(function, "function", "function")
            given, named = self._arguments(function, args, kwargs)
            with torch.inference_mode(False), torch.enable_grad(), self:
                result = self._reader.call(callee, given, named)
            return self._finished(result)
        finally:
            self._is_over = True

    # Inputs.

    def _arguments(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        read, labels = self._reader.read, [f"x{place or ''}" for place in range(len(args))]
        with suppress(TypeError, ValueError):  # torch's own functions have no signature
            names = [
                name for name, one in inspect.signature(function).parameters.items() if one.kind < one.VAR_POSITIONAL
            ]
            labels = [*names, *labels[len(names) :]]
        self._program.require(f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}")
        given = [read(value, f"args[{place}]", labels[place]) for place, value in enumerate(args)]
        named = {name: read(value, f"kwargs[{name!r}]", name) for name, value in kwargs.items()}
        for name in kwargs:
            self._program.require(f"{name!r} in kwargs")
        return given, named

    def _input_name(self, label: str) -> str:
        taken = [*self._tensors, *(one.name for one in self._numbers.values())]
        return fresh_name(label.strip("_") if is_name(label.strip("_")) else "x", taken)

    def _tensor(self, value: Tensor, variable: str, label: str) -> Symbol:
        if isinstance(value, Symbol):
            raise unsupported(f"`{label}`", "it was computed where kgen cannot follow")
        program, name = self._program, self._input_name(label)
        with torch._C.DisableTorchFunction():
            if value.is_nested or value.layout is not torch.strided:
                raise TypeError(f"{label} must be a dense tensor")
            sizes, dtype = [compat.size_hint(size) for size in value.shape], value.dtype
        program.require(f"isinstance({variable}, {program.constant(Tensor)})")
        if not self._is_builtin:
            check_is_plain(program, value, variable, label)
        shape, dims = program.assign(f"{variable}.shape"), list[Axis | None]()
        program.require(f"{variable}.dtype == {program.constant(dtype)} and len({shape}) == {len(sizes)}")
        for dim, size in enumerate(sizes):
            if (member := (len(self._tensors), dim)) in self._units:
                program.require(f"{shape}[{dim}] == 1")
            dims.append(
                None if member in self._units else Axis(program, program.assign(f"{shape}[{dim}]"), size, member)
            )
        stand_in = symbol(self, Storage(Input(name, dtype, ()).node, is_writable=False), tuple(dims), dtype)
        self._tensors[name] = value, variable, stand_in
        return stand_in

    def number(self, number: Number, kind: Kind) -> Node:
        expression = number._variable if type(concrete(number)).__name__ == kind else f"{kind}({number._variable})"
        if expression not in self._numbers:
            label = next((name for name, one in users_frame().f_locals.items() if one is number), number.label)
            dtype = torch.float32 if kind == "float" else torch.int64
            self._numbers[expression] = Input(self._input_name(label), dtype, None)
        return self._numbers[expression].node

    def type_of(self, tensor: Symbol) -> type:
        for value, variable, stand_in in self._tensors.values():
            if stand_in is tensor:
                is_parameter = isinstance(value, torch.nn.Parameter)
                self._program.require(
                    f"isinstance({variable}, {self._program.constant(torch.nn.Parameter)}) == {is_parameter}"
                )
                return torch.nn.Parameter if is_parameter else Tensor
        return Tensor

    def setting(self, function: Callable[[], Any]) -> Any:
        self._program.require(f"{self._program.constant(function)}() == {self._program.constant(value := function())}")
        return value

    def of_first_tensor(self, attribute: str) -> Any:
        tensor, variable, _ = next(iter(self._tensors.values()))
        self._program.require(
            f"{variable}.{attribute} == {self._program.constant(value := getattr(tensor, attribute))}"
        )
        return value

    # Operations.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.trace_call(function, args, kwargs or {})

    def trace_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_property = function.__name__ == "__get__"
        name = (function.__self__ if is_property else function).__name__
        if self._is_over:
            raise RuntimeError(f"`{name}` got a tensor that was kept from inside a fused function; return it instead")
        if name in _NO_MATHS and not is_property:
            return function(*concrete(args), **kwargs)
        if name == "where" and function is Tensor.where and len(args) > 1:
            args = args[1], args[0], *args[2:]
        if self._operation:
            return self._apply(name, args, kwargs)
        self._reader.check_is_copied(users_frame())
        self._operation = name
        self._name_variables()
        try:
            with compat.without_function_mode(self):
                result = self._apply(name, *pytree.tree_map(self._checked, ([*args], kwargs)))
                return result if torch.is_grad_enabled() else _without_gradient(result, args)
        except Refusal as refusal:
            raise unsupported(f"`{name}`" + " like this" * bool(str(refusal)), str(refusal)) from None
        except NotImplementedError:
            raise
        except (ValueError, IndexError, RuntimeError) as error:
            raise type(error)(f"kgen.fuse cannot trace `{name}`: {error}\n{users_line()}") from None
        finally:
            self._operation = None

    def _checked(self, value: Any) -> Any:
        if isinstance(value, Outside):
            return [*value] if isinstance(value._value, list) else value._value
        if isinstance(value, Symbol):
            if value.declared not in DTYPES.values():
                raise unsupported(f"a tensor of {value.declared}", "floats must be float16, bfloat16 or float32")
        elif isinstance(value, tuple):  # a shape
            return tuple(value)
        elif isinstance(value, Tensor):
            raise Refusal("it gets a tensor that kgen cannot find again at the next call; pass that as an argument")
        return value

    def _apply(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        options = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        if options.pop("out", None) is not None:
            raise Refusal("it takes no `out`")
        in_place = options.pop("inplace", False) or bool(re.fullmatch("[a-z].*_", name))
        if name.startswith("__"):
            if name in ("__bool__", "__float__", "__int__", "__index__"):
                raise Refusal("a tensor's values are not known on the host; for a branch, use torch.where")
            if (name := name.strip("_"))[1:] in _OPERATORS.split() and name[0] in "ri":
                args, in_place, name = args[::-1] if name[0] == "r" else args, name[0] == "i", name[1:]
        name = name.strip("_")
        if name == "scalar_tensor" and isinstance(args[0], Real):
            name, options["dtype"] = "tensor", options.get("dtype") or promoted(self, [0.0])
        if name in _FACTORIES and (name in ("zeros", "ones", "full") or isinstance(args[0], Real)):
            numbers = [args[-1] if name == "full" else 0.0 if name in ("zeros", "ones") else args[0]]
            options["dtype"] = options.get("dtype") or promoted(self, numbers)
            name, args = _FACTORIES[name], (next(iter(self._tensors.values()))[2], *args)
        if not (handler := FUNCTIONS.get(name) or FUNCTIONS.get(re.sub("^(special|linalg)_", "", name))):
            raise Refusal
        if not in_place:
            args = self._autocast_arguments(name, args, options)
        try:
            inspect.signature(handler).bind(*args, **options)
        except TypeError as error:
            raise Refusal(str(error)) from None
        result = handler(*args, **options)
        return self._written(args[0], result) if in_place else result

    def _autocast_arguments(self, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Sequence[Any]:
        halves = [isinstance(one, Symbol) and one.declared in HALVES for one in args]
        if not any(halves) or options.get("dtype") or not compat.autocast_widens(name, "cuda"):
            return args
        device = "cuda" if self.of_first_tensor("is_cuda") else "cpu"
        asks = self._program.constant(torch.is_autocast_enabled)
        self._program.require(f"{asks}({device!r}) == {self._autocast[device]}")
        if not (torch.is_autocast_enabled(device) and compat.autocast_widens(name, device)):
            return args
        return [declared_as(one, torch.float32) if half else one for one, half in zip(args, halves, strict=True)]

    def _written(self, target: Symbol, result: Symbol) -> Symbol:
        is_unseen = target.is_detached or not torch.is_grad_enabled()
        if is_unseen and detached(target.memory.node) is not target.memory.node:
            raise Refusal("it would change a tensor behind autograd's back; leave the result in a new tensor")
        if not target.memory.is_writable:
            raise Refusal("it would write to an input, or to memory that is shared; leave the result in a new tensor")
        if result.memory is target.memory:
            target.dims = result.dims
        elif [bool(axis) for axis in result.dims] != [bool(axis) for axis in target.dims]:
            must_be_units(axis for axis in result.dims if axis and axis.root not in roots(target.dims))
            raise ValueError(f"the result's shape {list(result.shape)} is not the tensor's {list(target.shape)}")
        elif result.node.kind != target.node.kind:
            raise ValueError(f"the result is {result.declared}, and the tensor {target.declared}")
        target.memory.node = detached(result.node) if is_unseen else result.node
        return target

    def note_shape(self, dims: Dims) -> None:
        self._shapes.append(Noted(dims, self._operation or "an input", users_line()))

    def note_reduction(self, dims: Dims, axes: Sequence[Axis]) -> None:
        self._reductions.append((Noted(dims, self._operation or "max", users_line()), axes))

    def _name_variables(self) -> None:
        for name, value in users_frame().f_locals.items():
            if type(value) is Symbol and value.node.args and is_name(name.strip("_")):
                self._names.setdefault(value.node, name.strip("_"))

    # The graph.

    def _finished(self, result: Any) -> Trace:
        results, structure = pytree.tree_flatten(result)
        if not results or not all(isinstance(one, Symbol) for one in results):
            raise unsupported(f"returning {result!r}", "a fused function returns one or more tensors")
        used = {*in_order(one.node for one in results)}
        tensors = {name: one for name, (_, _, one) in self._tensors.items() if one.node in used}
        needed = [Noted(one.dims, "return", self._shapes[-1].line) for one in (*results, *tensors.values())]
        for _, axes in self._reductions:
            join_if_apart(tuple(self._reductions[0][1]), tuple(axes), self._shapes)
        space = one_space(self._shapes, [*(noted for noted, _ in self._reductions), *needed])

        def axes_of(dims: Dims) -> tuple[int | None, ...]:
            return tuple(space.index(axis.root) if axis else None for axis in dims)

        # A tensor whose values are not used may still be needed for its sizes, or for its device.
        inputs = [
            Input(name, checked(one.declared), axes_of(one.dims))
            for name, (_, _, one) in self._tensors.items()
            if {*roots(one.dims)} <= {*space} and (name in tensors or one.declared in DTYPES.values())
        ]
        inputs = sorted([*inputs, *self._numbers.values()], key=lambda one: one.name)
        names = [
            fresh_name(f"out{place}" if results[1:] else "out", [one.name for one in inputs])
            for place in range(len(results))
        ]
        outputs = [
            Output(name, one.declared, axes_of(one.dims), one.node, contiguous=one.is_dense)
            for name, one in zip(names, results, strict=True)
        ]
        reduced = self._reduced(space, [one.axes or () for one in inputs] + [one.axes for one in outputs])
        case = f"case_{digest(sorted(self._program.choices))[:6]}" if self._program.choices else ""
        graph = Graph(tuple(inputs), tuple(outputs), len(space), reduced, self._names, case)
        graph = optimised(graph).without_unused_inputs()
        if all(one.axes is None for one in graph.inputs):
            raise unsupported("this function", "its result depends on no tensor")

        expressions = {one.name: expression for expression, one in self._numbers.items()}
        expressions |= {name: variable for name, (_, variable, _) in self._tensors.items()}
        returned = [expressions[one.name] for one in graph.inputs]
        self._reader.check_writes(returned)
        is_plain = isinstance(result, Symbol) or (type(result) is tuple and len(result) == len(results) > 1)
        return Trace(graph, self._program.function(returned), None if is_plain else structure)

    def _reduced(self, space: list[Axis], tensors: Sequence[Sequence[int | None]]) -> tuple[int, ...]:
        if not self._reductions:  # then a row is the last axes, as many as each tensor has all or none of
            start = len(space) - 1
            while start > 0 and all((start in axes) == (start - 1 in axes) for axes in tensors):
                start -= 1
            return tuple(range(max(start, 0), len(space)))
        first = {*roots(self._reductions[0][1])}
        for noted, axes in self._reductions:
            if (own := {*roots(axes)}) != first:
                must_be_units(own ^ first)
                why = "the reductions before it are along another dimension; do this one outside the function"
                raise unsupported(f"`{noted.operation}` here", why, noted.line)
        return tuple(sorted(map(space.index, first)))
