"""torch's casts and views, the tensors that it makes from a number, and what a function may ask about a tensor."""

import math
from functools import partial
from typing import Any

import torch

from kgen.fusion.ir.nodes import apply, kind_of
from kgen.fusion.tracing.axes import Axis, broadcast, must_be_units, reshaped, same_size
from kgen.fusion.tracing.errors import Refusal
from kgen.fusion.tracing.functions import FUNCTIONS, traces
from kgen.fusion.tracing.program import Number, concrete, fixed
from kgen.fusion.tracing.symbols import HALVES, Owner, Symbol, cast, checked, dense, dim_of, like, node_of, symbol, view

_CASTS = "float half bfloat16 double long int short bool"


def _cast_to(dtype: torch.dtype, input: Symbol) -> Symbol:
    return cast(input, dtype)


def _listed(values: Any) -> Any:
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


FUNCTIONS |= {name: partial(_cast_to, getattr(torch, name)) for name in _CASTS.split()}
FUNCTIONS |= {
    "type": lambda input, dtype: cast(input, dtype),
    "type_as": lambda input, other: cast(input, other.declared),
    "clone": lambda input: like(input, input.node),
    "dtype": lambda input: input.declared,
    "device": lambda input: input.tracer.of_first_tensor("device"),
    "is_cuda": lambda input: input.tracer.of_first_tensor("is_cuda"),
    "is_floating_point": lambda input: input.declared.is_floating_point,
    "is_complex": lambda input: False,
    "element_size": lambda input: input.declared.itemsize,
    **dict.fromkeys(["dim", "ndim", "ndimension"], lambda input: len(input.dims)),
    **dict.fromkeys(["numel", "nelement"], lambda input: math.prod(input.shape)),
    "repr": lambda input, **options: f"a traced {input.declared} tensor of shape {list(input.shape)}",
    "format": lambda input, spec: repr(input),
    "hash": lambda input: id(input),
    "view_as": lambda input, other: input.view(other.shape),
    "reshape_as": lambda input, other: input.view(other.shape),
    "expand_as": lambda input, other: input.expand(other.shape),
    "broadcast_tensors": lambda *tensors: [view(one, broadcast([x.dims for x in tensors])) for one in tensors],
    "T": lambda input: view(input, input.dims[::-1]),
    "t": lambda input: view(input, input.dims[::-1]),
    "mT": lambda input: input.transpose(-1, -2),
}


@traces()
def _contiguous(input: Symbol, memory_format: torch.memory_format = torch.contiguous_format) -> Symbol:
    if memory_format != torch.contiguous_format:
        raise Refusal("a result is contiguous, or has the order of the largest input")
    if not input.is_dense:  # whether torch would copy it depends on the strides
        input.memory.is_writable = False
    return dense(input)


class _Size(tuple[Any, ...]):
    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return _Size(found) if isinstance(key, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


@traces("size", "shape")
def _size(input: Symbol, dim: Any = None) -> Any:
    sizes = _Size(axis.root.number if axis else 1 for axis in input.dims)
    return sizes if dim is None else sizes[dim_of(dim, len(sizes))]


FUNCTIONS["len"] = lambda input: _size(input, 0).__index__()


def _check_device(tracer: Owner, device: Any) -> None:
    if device is not None:
        own, wanted = tracer.of_first_tensor("device"), torch.device(fixed(device))
        if wanted.type != own.type or wanted.index not in (None, own.index):
            raise Refusal(f"its tensors are on {own}, and stay there")


@traces()
def _to(
    input: Symbol, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False, copy: bool = False
) -> Symbol:
    for target in targets:
        if isinstance(target, Symbol | torch.dtype | type):
            dtype = getattr(target, "declared", target)
        elif not isinstance(target, bool):
            device = target
    _check_device(input.tracer, device)
    source = like(input, input.node) if copy else input
    return source if dtype is None else cast(source, dtype)


@traces("detach", "data")
def _detach(input: Symbol) -> Symbol:
    return view(input, input.dims, detach=True)


@traces()
def _unsqueeze(input: Symbol, dim: Any) -> Symbol:
    place = dim_of(dim, len(input.dims) + 1)
    return view(input, (*input.dims[:place], None, *input.dims[place:]))


@traces()
def _squeeze(input: Symbol, *dims: Any, dim: Any = None) -> Symbol:
    given = _listed(dims if dim is None else [dim]) or range(len(input.dims))
    places = [dim_of(one, len(input.dims)) for one in given]
    chosen = [axis for place, axis in enumerate(input.dims) if place in places]
    must_be_units(chosen)
    for axis in filter(None, chosen):
        axis.number._program.require(f"{axis.number._variable} != 1")
    return view(input, [axis for place, axis in enumerate(input.dims) if axis or place not in places])


@traces("view", "reshape")
def _view(input: Symbol, *sizes: Any, shape: Any = None) -> Symbol:
    if any(isinstance(size, torch.dtype) for size in sizes):
        raise Refusal("it cannot read the bits as another dtype")
    return view(input, reshaped(input.dims, _listed(sizes) if shape is None else shape))


@traces()
def _flatten(input: Symbol, start_dim: Any = 0, end_dim: Any = -1) -> Symbol:
    start, end = (dim_of(dim, len(input.dims)) for dim in (start_dim, end_dim))
    return _view(input, (*_size(input)[:start], -1, *_size(input)[end + 1 :]))


@traces("expand", "broadcast_to")
def _expand(input: Symbol, *sizes: Any) -> Symbol:
    given = _listed(sizes)
    dims = [*[None] * (len(given) - len(input.dims)), *input.dims]
    for own, size in zip(dims, given, strict=True):
        if not getattr(size, "axis", None):
            if concrete(size) not in (-1, own.size if own else 1):
                raise Refusal("a new size must be that of another tensor, such as x.shape[-1]")
            same_size(own, size)
    expanded = view(input, broadcast([tuple(dims), tuple(getattr(size, "axis", None) for size in given)]))
    expanded.memory.is_writable = False
    return expanded


@traces()
def _permute(input: Symbol, *order: Any, dims: Any = None) -> Symbol:
    places = [dim_of(dim, len(input.dims)) for dim in dims or _listed(order)]
    if sorted(places) != [*range(len(input.dims))]:
        raise ValueError(f"{places} is no order of {len(input.dims)} dimensions")
    return view(input, [input.dims[place] for place in places])


@traces("transpose", "swapaxes", "swapdims")
def _transpose(input: Symbol, dim0: Any, dim1: Any) -> Symbol:
    dims, (first, second) = [*input.dims], (dim_of(dim, len(input.dims)) for dim in (dim0, dim1))
    dims[first], dims[second] = dims[second], dims[first]
    return view(input, dims)


@traces("movedim", "moveaxis")
def _movedim(input: Symbol, source: Any, destination: Any) -> Symbol:
    dims = [*input.dims]
    dims.insert(dim_of(destination, len(dims)), dims.pop(dim_of(source, len(dims))))
    return view(input, dims)


@traces()
def _getitem(input: Symbol, key: Any) -> Symbol:
    keys = [*key] if isinstance(key, tuple) else [key]
    is_index = [isinstance(one, int | Number) and not isinstance(one, bool) for one in keys]
    is_whole = [isinstance(one, slice) and one == slice(None) for one in keys]
    remaining, dims = [*input.dims], list[Axis | None]()
    for one, picks, keeps in zip(keys, is_index, is_whole, strict=True):
        if one is None:
            dims.append(None)
        elif one is ...:
            dims += [remaining.pop(0) for _ in range(len(input.dims) - sum(is_index) - sum(is_whole))]
        elif keeps:
            dims.append(remaining.pop(0))
        else:
            must_be_units(remaining[:picks])
            if not picks or remaining.pop(0) or fixed(one) not in (0, -1):
                raise Refusal("it may only add or drop dimensions of size 1; slice outside the function, or gather")
    return view(input, dims + remaining)


@traces()
def _full_like(input: Symbol, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Symbol:
    _check_device(input.tracer, device)
    dtype = checked(dtype or input.declared)
    node = node_of(input.tracer, fill_value, kind_of(dtype))
    return like(input, apply("to_half", node, value=dtype) if dtype in HALVES else node, dtype)


FUNCTIONS["zeros_like"] = lambda input, **options: _full_like(input, 0, **options)
FUNCTIONS["ones_like"] = lambda input, **options: _full_like(input, 1, **options)


@traces()
def _new_tensor(input: Symbol, data: Any, *, dtype: Any = None, device: Any = None) -> Symbol:
    return _full_like(symbol(input.tracer, input.node, (), input.declared), data, dtype=dtype, device=device)


@traces()
def _new_full(input: Symbol, size: Any, fill_value: Any, **options: Any) -> Symbol:
    return _expand(_new_tensor(input, fill_value, **options), size)


def _new_filled(value: int, input: Symbol, *sizes: Any, size: Any = (), **options: Any) -> Symbol:
    return _new_full(input, _listed(sizes) or size, value, **options)


FUNCTIONS |= {"new_zeros": partial(_new_filled, 0), "new_ones": partial(_new_filled, 1)}
