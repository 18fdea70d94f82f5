"""A mask that holds only its structure, unless a model reads it.

"sdpa" gives None instead, and leaves each layer to say whether it is causal. Not all of them know.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kgen.integrations.huggingface.structure import Structure

_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "_base", "_version"
_METHODS = "size", "dim", "numel", "get_device", "stride", "storage_offset", "untyped_storage", "element_size"
_NAMES = *_PROPERTIES, *_METHODS, *(name for name in dir(Tensor) if name.startswith(("is_", "_is_", "has_")))
# What reads no values.
_METADATA = {
    *(
        one if callable(one) else one.__get__
        for one in (getattr(Tensor, name) for name in _NAMES if name != "is_nonzero")
    ),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
}
_ARITHMETIC = "add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"
_OPERATIONS = *_ARITHMETIC, "logical_and", "logical_not", "where", "masked_fill", "cat", "clone", "gather", "any", "all"
_OPERATORS = *_ARITHMETIC, "radd", "rsub", "rmul", "and", "or", "invert"
# What neither writes to a tensor nor gives a view of it.
_ONLY_READING = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _OPERATIONS if hasattr(owner, name)),
    *(getattr(Tensor, f"__{name}__") for name in _OPERATORS),
    torch.nn.functional.pad,
}
_VIEWS = {Tensor.__getitem__, Tensor.view, Tensor.reshape, Tensor.expand}


class LazyMask(Tensor):
    """[batch, 1, queries, keys]. It turns into the plain tensor on any use that could change it."""

    structure: Structure
    dense: Tensor | None
    """Its values, once something has needed them."""
    is_exposed: bool
    """The model has the values, and may have changed them. In a graph the mask cannot change its class to say so."""
    has_views: bool
    """The model has views of the values, so their version says whether it has changed them."""

    @classmethod
    def of(cls, structure: Structure, shape: Any, dtype: torch.dtype, device: Any) -> "LazyMask":
        mask = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        mask.structure, mask.dense, mask.is_exposed, mask.has_views = structure, None, False, False
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _METADATA:
                return function(*args, **kwargs)
            if args and isinstance(mask := args[0], cls) and is_unchanged(mask):
                # Checkpointing, device maps and `generate` do these to a mask without caring what it holds.
                if function in (Tensor.detach, Tensor.contiguous):
                    return mask
                if function is Tensor.__getitem__ and _keeps_all(args[1], mask.shape):
                    return mask
                if function is Tensor.to:
                    moved = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                    if moved.dtype == mask.dtype and moved.device == mask.device and not kwargs.get("copy"):
                        return mask
                    if moved.dtype == mask.dtype:
                        return cls.of(mask.structure.to(moved.device), mask.shape, mask.dtype, moved.device)
                    return values_of(mask).to(*args[1:], **kwargs)
                # Checkpointing runs earlier layers again, and they must take the path that they took before.
                may_be_checkpointed = not torch.compiler.is_compiling() and torch.is_grad_enabled()
                if may_be_checkpointed and function in _VIEWS and not values_of(mask).is_inference():
                    mask.has_views = True
                    return function(values_of(mask), *args[1:], **kwargs)
            leaves_lazy = function in _ONLY_READING and "out" not in kwargs
            args, kwargs = tree_map_only(LazyMask, values_of if leaves_lazy else _built, (args, kwargs))
        return function(*args, **kwargs)


def is_unchanged(mask: LazyMask) -> bool:
    """Whether its structure is sure to describe it still."""
    if mask.has_views and (torch.compiler.is_compiling() or values_of(mask)._version):
        return False
    return not mask.is_exposed


def values_of(mask: LazyMask) -> Tensor:
    """For what only reads them. The mask stays lazy."""
    if mask.dense is not None:
        return mask.dense
    seen = mask.structure.seen(mask.shape, mask.device)
    dense = seen if mask.dtype == torch.bool else additive(seen, mask.dtype)
    if not torch.compiler.is_compiling():  # a checkpointed part of a graph may not change an object from outside it
        mask.dense = dense
    return dense


def _built(mask: Any) -> Tensor:
    dense = values_of(mask)
    mask.dense, mask.is_exposed = dense, True
    if torch.compiler.is_compiling():
        return dense
    # The same object, so that it is built once, and attention sees what the model changes in place.
    mask.separates_documents = mask.structure.separates_documents
    mask.data, mask.__class__ = dense, Tensor
    return mask


def lower_triangle(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.arange(queries, device=device)[:, None] >= torch.arange(keys, device=device)


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """As "eager" has it."""
    return torch.zeros((), dtype=dtype, device=seen.device).where(seen, torch.finfo(dtype).min)


def narrowed(mask: Tensor | None, seen: Tensor) -> Tensor:
    if mask is None:
        return seen
    return mask.where(seen, -math.inf) if mask.is_floating_point() else mask & seen


def _keeps_all(index: Any, shape: torch.Size) -> bool:
    """As in `mask[:, :, :, :keys]`."""
    if not isinstance(index, tuple) or not index:
        return False
    parts, sizes = (index[1:], shape[5 - len(index) :]) if index[0] is ... else (index, shape)
    return len(parts) <= len(sizes) and all(
        isinstance(part, slice) and part.indices(size) == (0, size, 1) for part, size in zip(parts, sizes, strict=False)
    )
