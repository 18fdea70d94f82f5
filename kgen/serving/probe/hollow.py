"""Runs torch at any size, in little time and memory.

A small tensor is computed as usual, so a model reads its padding, positions and cache lengths, and branches as it would
in a real run. A large one is *hollow*: an ordinary CPU tensor, whose memory is a read-only mapping of zeros.
"""

import mmap
import warnings
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Small tensors may always have so many elements: `kgen.patch` compares a rotary function on its first call.
SMALL = 1 << 17
# Routing takes a few integers for each token and expert. A mask of [queries, keys] takes more, and is not read.
INTEGERS_PER_TOKEN = 16
_mapped: set[int] = set()


@cache
def _zeros(bits: int) -> mmap.mmap:
    """The system sets no memory aside for pages that cannot be written."""
    return mmap.mmap(-1, 1 << bits, mmap.MAP_PRIVATE, mmap.PROT_READ)


def hollow(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        flat = torch.frombuffer(_zeros((span * dtype.itemsize).bit_length()), dtype=dtype, count=span)
    _mapped.add(flat.data_ptr())
    return flat.set_(flat.untyped_storage(), 0, shape, strides)


def is_hollow(tensor: Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() in _mapped


class Hollowing(TorchDispatchMode):
    """Skips each operation on large tensors. Its results have the right sizes and strides, and are zero."""

    def __init__(self, tokens: int) -> None:
        """`tokens` is those of the largest batch. Its padding mask is small, whatever the dtype."""
        super().__init__()
        self._most_floats, self._most_integers = max(SMALL, tokens), max(SMALL, INTEGERS_PER_TOKEN * tokens)
        self._results: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op is torch.ops.aten.index.Tensor:
            args = args[0], _as_places(args[1])
        values = [*args, *kwargs.values()]
        tensors = _tensors_in(values)
        if op._schema.is_mutable:
            written = _written(op, args, kwargs)
            if any(map(is_hollow, _tensors_in(written))) or any(map(self._is_large, tensors)):
                return None if not op._schema.returns else written[0] if len(op._schema.returns) == 1 else (*written,)
            return op(*args, **kwargs)
        if (key := (op, _described(values), *kwargs)) not in self._results:
            self._results[key] = self._unless_small(op, args, kwargs, tensors)
        return op(*args, **kwargs) if (results := self._results[key]) is None else self.zeros_like(results)

    def zeros_like(self, results: Any) -> Any:
        """Of meta tensors."""
        if isinstance(results, list | tuple):
            return type(results)([*map(self.zeros_like, results)])
        if not isinstance(results, Tensor):
            return results
        if self._is_large(results):
            return hollow(results.shape, results.stride(), results.dtype)
        return torch.empty_strided(results.shape, results.stride(), dtype=results.dtype).zero_()

    def _is_large(self, tensor: Tensor) -> bool:
        return tensor.numel() > (self._most_floats if tensor.is_floating_point() else self._most_integers)

    def _unless_small(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """The results as meta tensors, or None if the operation is to run."""
        if torch.Tag.data_dependent_output in op.tags:
            return None
        named = {name: on_meta(value) for name, value in kwargs.items()}
        if any(one.name == "device" for one in op._schema.arguments):
            named["device"] = torch.device("meta")
        try:
            results = op(*on_meta(args), **named)
        except (RuntimeError, NotImplementedError):  # its sizes depend on values, or running it will say what is wrong
            return None
        return results if any(map(self._is_large, tensors + _tensors_in([results]))) else None


def on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return [*map(on_meta, value)] if isinstance(value, list | tuple) else value


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple([_described(one) for one in value]) if isinstance(value, list | tuple) else (type(value), value)


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    flat = [one for value in values for one in (value if isinstance(value, list | tuple) else [value])]
    return [one for one in flat if isinstance(one, Tensor)]


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    places = [(at, one.name) for at, one in enumerate(op._schema.arguments) if one.alias_info and one.is_write]
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in places]


def _as_places(indices: Sequence[Any]) -> list[Any]:
    """With these in place of boolean masks, the result's size is known beforehand."""
    is_mask = [one is not None and one.dtype == torch.bool and one.ndim > 0 for one in indices]
    parts = (one.nonzero().unbind(1) if mask else [one] for one, mask in zip(indices, is_mask, strict=True))
    return [place for part in parts for place in part]
