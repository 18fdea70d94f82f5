"""Arithmetic on shapes and strides, for tensors and Buffers alike."""

from collections.abc import Sequence
from typing import Protocol

import torch


class HasStrides(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def stride(self) -> tuple[int, ...]: ...


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * (shape[dim] if shape[dim] > 1 else 1)
    return tuple(strides)


def broadcast_strides(tensor: HasStrides) -> tuple[int, ...]:
    """With 0 for each dimension of size 1, whose stride could be anything."""
    shape, strides = tensor.shape, tensor.stride()
    if 1 not in shape:
        return strides
    return tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])  # noqa: B905 (slower)


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """With no gaps, and in the order of the strides `like`. A dimension that has 0 there keeps its place."""
    movable = [dim for dim, stride in enumerate(like) if stride != 0]
    moved = dict(zip(movable, sorted(movable, key=lambda dim: -like[dim]), strict=True))
    order = [moved.get(dim, dim) for dim in range(len(shape))]
    by_dim = dict(zip(order, contiguous_strides([shape[dim] for dim in order]), strict=True))
    return tuple([by_dim[dim] for dim in range(len(shape))])


def dense_strides_like(model: HasStrides, *, last_is_innermost: bool = False) -> tuple[int, ...]:
    """Strides with no gaps, and with the dimensions in the model's order in memory."""
    shape = model.shape
    own = [stride if size > 1 else 0 for size, stride in zip(shape, model.stride(), strict=True)]
    dense = dense_strides(shape, own[: len(shape) - last_is_innermost])
    is_same = all(size <= 1 or new == old for size, new, old in zip(shape, dense, own, strict=True))
    return model.stride() if is_same and not last_is_innermost else dense


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage, which can be changed in place even where the tensor is expanded."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())
