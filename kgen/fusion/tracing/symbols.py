"""Symbol: what a traced function has for a tensor. All of torch's functions come down to the few steps here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from operator import index
from typing import Any, Protocol

import torch
from torch import Tensor

from kgen.fusion.ir.graph import DTYPES
from kgen.fusion.ir.nodes import Kind, Node, apply, compare, constant, kind_of
from kgen.fusion.tracing.axes import Axis, Dims, broadcast, roots
from kgen.fusion.tracing.errors import Refusal
from kgen.fusion.tracing.program import Number, dtype_of_number, fixed

HALVES = (torch.float16, torch.bfloat16)
_RANKS = {"bool": 0, "int": 1, "float": 2}


class Owner(Protocol):
    """What a Symbol needs of its tracer."""

    def number(self, number: Number, kind: Kind) -> Node: ...
    def note_shape(self, dims: Dims) -> None: ...
    def note_reduction(self, dims: Dims, axes: Sequence[Axis]) -> None: ...
    def setting(self, function: Callable[[], Any]) -> Any: ...
    def of_first_tensor(self, attribute: str) -> Any: ...
    def type_of(self, tensor: "Symbol") -> type: ...
    def trace_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...


@dataclass
class Storage:
    """What a tensor shares with its views."""

    node: Node
    is_writable: bool = True


class Symbol(Tensor):
    """`declared` is the dtype that torch would give it. Its values are float32 even if that is a half type."""

    tracer: Owner
    memory: Storage
    dims: Dims
    declared: torch.dtype
    is_detached = False
    is_dense: bool
    """Torch would make it contiguous, whatever the order of the inputs."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        symbols = (one for one in (*args, *(kwargs or {}).values()) if isinstance(one, Symbol))
        return next(symbols).tracer.trace_call(function, args, kwargs or {})

    @property
    def node(self) -> Node:
        return detached(self.memory.node) if self.is_detached else self.memory.node

    @property
    def _is_param(self) -> bool:  # type: ignore[override]
        """What `isinstance(x, nn.Parameter)` asks."""
        return self.tracer.type_of(self) is torch.nn.Parameter


def detached(node: Node) -> Node:
    return node if node.op in ("detach", "constant") or node.kind != "float" else apply("detach", node)


def symbol(tracer: Owner, node: Node | Storage, dims: Dims, dtype: torch.dtype, is_dense: bool = False) -> Symbol:
    with torch._C.DisableTorchFunction():
        new = Tensor._make_subclass(Symbol, torch.empty(0, device="meta"))
    new.tracer, new.dims, new.declared, new.is_dense = tracer, dims, dtype, is_dense
    new.memory = node if isinstance(node, Storage) else Storage(node)
    tracer.note_shape(dims)
    return new


def like(x: Symbol, node: Node, dtype: torch.dtype | None = None) -> Symbol:
    return symbol(x.tracer, node, x.dims, dtype or x.declared, x.is_dense)


def view(x: Symbol, dims: Sequence[Axis | None], *, detach: bool = False) -> Symbol:
    new = symbol(x.tracer, x.memory, tuple(dims), x.declared, x.is_dense and roots(dims) == roots(x.dims))
    new.is_detached = detach or x.is_detached
    return new


def dense(x: Symbol) -> Symbol:
    (new := view(x, x.dims)).is_dense = True
    return new


def checked(dtype: Any) -> torch.dtype:
    builtin: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
    if (dtype := builtin.get(dtype, dtype)) not in DTYPES.values():
        raise Refusal(f"the dtypes are float16, bfloat16, float32, bool and the integers, not {dtype}")
    return dtype


def default_float(tracer: Owner) -> torch.dtype:
    return checked(tracer.setting(torch.get_default_dtype))


def promoted(tracer: Owner, operands: Sequence[Any]) -> torch.dtype:
    """torch's rule: a tensor of no dimensions counts only if it is of a higher kind, and so does a number."""
    tensors = [one for one in operands if isinstance(one, Symbol)]
    groups = [[one.declared for one in tensors if bool(one.dims) is has_dims] for has_dims in (True, False)]
    groups.append([dtype_of_number(one) for one in operands if not isinstance(one, Symbol)])
    found = [reduce(torch.promote_types, group) for group in groups if group]
    dtype = max(found, key=lambda dtype: _RANKS[kind_of(dtype)])
    is_a_numbers = dtype.is_floating_point and not any(one.declared.is_floating_point for one in tensors)
    return default_float(tracer) if is_a_numbers else dtype


def node_of(tracer: Owner, operand: Any, kind: Kind) -> Node:
    if not isinstance(operand, Symbol | Real):
        raise Refusal(f"it takes tensors and real numbers, not {type(operand).__name__}")
    if not isinstance(operand, Symbol | Number):
        return constant(operand, kind)  # type: ignore[arg-type]
    node = (
        operand.node if isinstance(operand, Symbol) else tracer.number(operand, "float" if kind == "float" else "int")
    )
    if node.kind == kind:
        return node
    if kind == "bool":
        return compare("ne", node, 0)
    return (
        apply("to_float", node, kind=kind) if kind == "float" else apply("to_int", node, kind=kind, value=torch.int64)
    )


def tracer_of(operands: Sequence[Any]) -> Owner:
    return next(one.tracer for one in operands if isinstance(one, Symbol))


def result_of(operands: Sequence[Any], node: Node, dtype: torch.dtype) -> Symbol:
    """Of an elementwise step."""
    tensors = [one for one in operands if isinstance(one, Symbol)]
    is_dense = max(tensors, key=lambda one: len(roots(one.dims))).is_dense
    return symbol(tensors[0].tracer, node, broadcast([one.dims for one in tensors]), dtype, is_dense)


def elementwise(op: str, *operands: Any, floats: bool = False) -> Symbol:
    """With `floats`, integers are converted first."""
    dtype = promoted(tracer := tracer_of(operands), operands)
    if floats and not dtype.is_floating_point:
        dtype = default_float(tracer)
    is_logical = op in ("and", "or", "xor", "not")
    if is_logical and dtype.is_floating_point:
        raise Refusal("bitwise operations take booleans and integers")
    kind: Kind = "int" if dtype == torch.bool and not is_logical else kind_of(dtype)
    node = apply(op, *(node_of(tracer, one, kind) for one in operands))
    if kind == "int" and dtype != torch.int64:  # it wraps around
        node = compare("ne", node, 0) if dtype == torch.bool else apply("to_int", node, value=dtype)
    return result_of(operands, node, dtype)


def _is_rounded(operand: Any) -> bool:
    node = getattr(operand, "node", None) if isinstance(operand, Symbol) else None
    while node and node.op in ("abs", "neg", "detach"):
        node = node.args[0]
    return node is not None and node.op in ("input", "to_half")


def comparison(op: str, left: Any, right: Any) -> Symbol:
    dtype = promoted(tracer := tracer_of(operands := (left, right)), operands)
    nodes = [node_of(tracer, one, "float" if dtype.is_floating_point else "int") for one in operands]
    # As in torch, a bfloat16 0.1 equals 0.1. What was computed in float32 is compared in float32.
    if dtype in HALVES and any(_is_rounded(one) and one.declared == dtype for one in operands):
        is_wider = [getattr(one, "declared", None) != dtype for one in operands]
        nodes = [
            apply("to_half", one, value=dtype) if wider else one for one, wider in zip(nodes, is_wider, strict=True)
        ]
    return result_of(operands, compare(op, *nodes), torch.bool)


def cast(x: Symbol, dtype: Any) -> Symbol:
    """It rounds, even if torch would have had that dtype already."""
    if (dtype := checked(dtype)) == x.declared and (dtype not in HALVES or _is_rounded(x)):
        return x
    node = node_of(x.tracer, x, kind_of(dtype))
    if dtype in HALVES or (node.kind == "int" and dtype != torch.int64):
        node = apply("to_half" if dtype in HALVES else "to_int", node, value=dtype)
    result = like(x, node, dtype)
    if dtype == x.declared:  # in torch they would be one tensor
        x.memory.is_writable = result.memory.is_writable = False
    return result


def declared_as(x: Symbol, dtype: torch.dtype) -> Symbol:
    """As another float type, with no rounding."""
    return x if x.declared == dtype else like(x, node_of(x.tracer, x, "float"), dtype)


def dim_of(dim: Any, ndim: int) -> int:
    dim, rank = index(fixed(dim)), max(ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim {dim} is out of range for {ndim} dimensions: it must be from {-rank} to {rank - 1}")
    return dim % rank


class Rows:
    """A tensor, and the dimensions along which it is reduced. None, or an empty list, means all."""

    def __init__(self, x: Symbol, dim: Any, keepdim: bool = True) -> None:
        given = [] if dim is None else dim if isinstance(dim, tuple | list) else [dim]
        places = [dim_of(one, len(x.dims)) for one in given] or [*range(len(x.dims))]
        if len({*places}) < len(places):
            raise ValueError(f"dim names a dimension twice: {dim}")
        self._x, self.axes = x, roots(axis for place, axis in enumerate(x.dims) if place in places)
        kept = [(place, axis) for place, axis in enumerate(x.dims) if keepdim or place not in places]
        self._dims = tuple(None if place in places else axis for place, axis in kept)
        if self.axes:
            x.tracer.note_reduction(x.dims, self.axes)

    def reduce(self, op: str, node: Node) -> Node:
        if self.axes:
            return apply(op, node)
        return apply("detach", node) if op == "shift" else node  # of one element

    def in_row(self, node: Node, of_one_element: float) -> Node:
        return node if self.axes else constant(of_one_element, node.kind)

    def result(self, node: Node, dtype: torch.dtype | None = None) -> Symbol:
        return symbol(self._x.tracer, node, self._dims, dtype or self._x.declared)
