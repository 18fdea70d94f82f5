"""torch's reductions, and the norms that are made of them."""

import math
from functools import partial
from typing import Any

import torch

from kgen.fusion.ir.nodes import LENGTH, Node, apply, argmax, constant
from kgen.fusion.tracing.axes import broadcast, must_be_units, same_size
from kgen.fusion.tracing.errors import Refusal
from kgen.fusion.tracing.functions import FUNCTIONS, traces
from kgen.fusion.tracing.pointwise import as_float
from kgen.fusion.tracing.program import Number, concrete
from kgen.fusion.tracing.symbols import Rows, Symbol, cast, declared_as, dense, dim_of, like, node_of, symbol


def _floats(input: Symbol, dtype: Any = None) -> Symbol:
    if not (x := input if dtype is None else cast(input, dtype)).declared.is_floating_point:
        raise ValueError(f"it needs a floating tensor, not one of {x.declared}")
    return x


@traces()
def _sum(input: Symbol, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Symbol:
    x = cast(input, dtype or torch.int64) if dtype or not input.declared.is_floating_point else input
    rows = Rows(x, dim, keepdim)
    return rows.result(rows.reduce("sum", node_of(x.tracer, x, "float" if x.declared.is_floating_point else "int")))


def _mean_of(rows: Rows, node: Node) -> Node:
    return rows.reduce("sum", node) / rows.in_row(LENGTH, 1)


@traces()
def _mean(input: Symbol, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Symbol:
    rows = Rows(x := _floats(input, dtype), dim, keepdim)
    return rows.result(_mean_of(rows, x.node))


def _extreme(sign: int, input: Symbol, dim: Any = None, keepdim: bool = False, op: str = "max") -> Symbol:
    x = cast(input, torch.int64) if input.declared == torch.bool else input
    rows = Rows(x, dim, keepdim)
    found = rows.result(rows.reduce(op, x.node) if sign > 0 else -rows.reduce(op, -x.node))
    return found if x is input else cast(found, torch.bool)


def _with_indices(sign: int, input: Symbol, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` or `min` along a dimension. The first extreme alone gets the gradient, unlike with `amax`."""
    values = _extreme(sign, input, dim, keepdim, "first_max")
    rows, node = (
        Rows(input, dim, keepdim),
        node_of(input.tracer, input, "float" if input.is_floating_point() else "int"),
    )
    if len(rows.axes) > 1:
        raise Refusal("it needs a dim")
    indices = rows.result(rows.in_row(argmax(node if sign > 0 else -node), 0), torch.int64)
    return (torch.return_types.max if sign > 0 else torch.return_types.min)((values, indices))


def _max(sign: int, input: Symbol, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    if isinstance(other := dim if other is None else other, Symbol):
        return torch.maximum(input, other) if sign > 0 else torch.minimum(input, other)
    return _extreme(sign, input) if dim is None else _with_indices(sign, input, dim, keepdim)


def _argmax(sign: int, input: Symbol, dim: Any = None, keepdim: bool = False) -> Symbol:
    return _with_indices(sign, input, dim, keepdim).indices


for _name, _sign in ("max", 1), ("min", -1):
    FUNCTIONS |= {_name: partial(_max, _sign), f"a{_name}": partial(_extreme, _sign)}
    FUNCTIONS[f"arg{_name}"] = partial(_argmax, _sign)
FUNCTIONS["any"] = lambda input, dim=None, keepdim=False: input.bool().sum(dim, keepdim) > 0
FUNCTIONS["all"] = lambda input, dim=None, keepdim=False: (~input.bool()).sum(dim, keepdim) == 0
FUNCTIONS["count_nonzero"] = lambda input, dim=None: input.bool().sum(dim)


@traces()
def _var_mean(
    input: Symbol, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Symbol, Symbol]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    rows = Rows(_floats(input), dim, keepdim)
    mean = _mean_of(rows, input.node)
    centred = input.node - apply("detach", mean)  # the gradient through the mean sums to 0
    lost = node_of(input.tracer, int(unbiased is not False) if correction is None else correction, "float")
    count = rows.in_row(LENGTH, 1) if lost.equals(0) else apply("clamp_min", rows.in_row(LENGTH, 1) - lost, constant(0))
    return rows.result(rows.reduce("sum", centred * centred) / count), rows.result(mean)


@traces()
def _std_mean(*args: Any, **kwargs: Any) -> tuple[Symbol, Symbol]:
    variance, mean = _var_mean(*args, **kwargs)
    return like(variance, apply("root", variance.node)), mean


FUNCTIONS["var"] = lambda *args, **kwargs: _var_mean(*args, **kwargs)[0]
FUNCTIONS["std"] = lambda *args, **kwargs: _std_mean(*args, **kwargs)[0]


@traces()
def _logsumexp(input: Symbol, dim: Any, keepdim: bool = False) -> Symbol:
    rows = Rows(x := as_float(input), dim, keepdim)
    if not rows.axes:
        return rows.result(x.node)
    shift = rows.reduce("shift", x.node)
    return rows.result(shift + apply("log", rows.reduce("sum", apply("exp", x.node - shift))))


def _softmax_parts(input: Symbol, dim: Any, dtype: Any) -> tuple[Symbol, Node, Node]:
    """The input, its shifted values, and the sum of their exps. A row that holds +inf is NaN throughout."""
    if dim is None:
        raise Refusal("it needs a dim")
    rows = Rows(x := _floats(input, dtype), dim)
    shifted = x.node - rows.reduce("shift", x.node)
    return x, shifted, apply("nan_if_infinite", rows.reduce("sum", apply("exp", shifted)))


@traces()
def _softmax(input: Symbol, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Symbol:
    x, shifted, total = _softmax_parts(input, dim, dtype)
    return dense(like(x, apply("exp", shifted) / total))


@traces()
def _log_softmax(input: Symbol, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Symbol:
    x, shifted, total = _softmax_parts(input, dim, dtype)
    return dense(like(x, shifted - apply("log", total)))


FUNCTIONS["softmin"] = lambda input, *args, **kwargs: _softmax(-input, *args, **kwargs)


@traces()
def _vector_norm(input: Symbol, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x: Any = _floats(input, dtype)
    order = float(ord) if isinstance(ord, Number) else ord
    if order == 2:
        return like(squares := _sum(x * x, dim, keepdim), apply("root", squares.node))
    if order in (math.inf, -math.inf):
        return _extreme(1 if order > 0 else -1, x.abs(), dim, keepdim)
    if order != 1:
        raise Refusal(f"the order must be 1, 2 or infinite, not {order}")
    return x.abs().sum(dim, keepdim)


@traces()
def _norm(input: Symbol, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _vector_norm(input, 2 if concrete(p) in (None, "fro") else p, dim, keepdim, dtype=dtype)


@traces()
def _linalg_norm(input: Symbol, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    count = len(input.dims) if dim is None else len(dim) if isinstance(dim, tuple | list) else 1
    if count > 1 and concrete(ord) not in (None, "fro"):
        raise Refusal("of the matrix norms, only Frobenius's is a reduction")
    return _norm(input, ord, dim, keepdim, dtype)


@traces()
def _normalize(input: Symbol, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return input / torch.linalg.vector_norm(input, p, dim, keepdim=True).clamp_min(eps)


@traces()
def _cosine_similarity(x1: Symbol, x2: Symbol, dim: Any = 1, eps: Any = 1e-8) -> Any:
    a, b = torch.broadcast_tensors(x1, x2)
    return (a * b).sum(dim) / (a.norm(2, dim).clamp_min(eps) * b.norm(2, dim).clamp_min(eps))


def _last_dims(input: Symbol, shape: Any, *parameters: Symbol | None) -> list[int]:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    for tensor in (one for one in (input, *parameters) if one is not None):
        dims = tensor.dims[-len(sizes) :] if tensor is input else tensor.dims
        if not sizes or [axis.size if axis else 1 for axis in dims] != concrete([*sizes]):
            raise ValueError(f"normalized_shape {list(sizes)} does not fit a tensor of shape {list(tensor.shape)}")
        for axis, size in zip(dims, sizes, strict=True):
            same_size(axis, size)
    return [*range(-len(sizes), 0)]


@traces()
def _layer_norm(input: Symbol, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Symbol:
    variance, mean = _var_mean(input, _last_dims(input, normalized_shape, weight, bias), False, True)
    y: Any = (input - mean) * torch.rsqrt(variance + eps)
    y = y if weight is None else y * weight
    return dense(declared_as(y if bias is None else y + bias, input.declared))


@traces()
def _rms_norm(input: Symbol, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Symbol:
    squares = (input * input).mean(_last_dims(input, normalized_shape, weight), True)
    y: Any = input * torch.rsqrt(squares + (torch.finfo(torch.float32).eps if eps is None else eps))
    return declared_as(y if weight is None else y * weight, input.declared)


@traces()
def _gather(input: Symbol, dim: Any, index: Symbol, *, sparse_grad: bool = False, broadcasts: bool = False) -> Symbol:
    if index.node.kind != "int" or len(index.dims) != len(input.dims):
        raise ValueError("the index must be an integer tensor with as many dimensions as the input")
    place = dim_of(dim, len(input.dims))
    must_be_units(index.dims[place : place + 1])
    others = [(own, theirs) for at, (own, theirs) in enumerate(zip(input.dims, index.dims, strict=True)) if at != place]
    is_whole = broadcasts or all(getattr(own, "size", 1) == getattr(theirs, "size", 1) for own, theirs in others)
    if sparse_grad or not input.dims or index.dims[place] or not is_whole:
        raise Refusal("it takes one index for each row, and no sparse gradient")
    if not broadcasts:
        must_be_units(own or theirs for own, theirs in others if not (own and theirs))
    if not Rows(input, place).axes:
        raise Refusal("its rows must not be broadcast")
    dims = broadcast([(*input.dims[:place], None, *input.dims[place + 1 :]), index.dims])
    return symbol(input.tracer, apply("gather", input.node, index.node, kind=input.node.kind), dims, input.declared)


FUNCTIONS["take_along_dim"] = lambda input, indices, dim: _gather(input, dim, indices, broadcasts=True)
