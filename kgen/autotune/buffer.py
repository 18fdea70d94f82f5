"""Buffer: a tensor's description without its memory."""

import math
from dataclasses import KW_ONLY, dataclass, replace

import torch

from kgen.autotune.signature import ALIGNMENT
from kgen.dtypes import short_name

NARROW_GAP = 128


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for a tensor while an operator plans its launches."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    _: KW_ONLY
    strides: tuple[int, ...] | None = None
    """None is contiguous."""
    misalignment: int = 0
    """Bytes by which the address is past a 16-byte boundary."""
    zeroed: bool = False
    """For an output or a workspace: fill it with zeros before each call."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        strides = strides_of(self)
        return strides if dim is None else strides[dim]

    def data_ptr(self) -> int:
        """Good for its alignment only."""
        return self.misalignment

    def __str__(self) -> str:
        text = f"{short_name(self.dtype)}{list(self.shape)}"
        return (
            text if strides_of(self) == contiguous_strides(self.shape) else f"{text} strides {list(strides_of(self))}"
        )


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def strides_of(buffer: Buffer) -> tuple[int, ...]:
    return contiguous_strides(buffer.shape) if buffer.strides is None else buffer.strides


def broadcast_strides(buffer: Buffer) -> tuple[int, ...]:
    return tuple([stride if size > 1 else 0 for size, stride in zip(buffer.shape, strides_of(buffer), strict=True)])


def dense_like(model: Buffer, dtype: torch.dtype, *, dense_rows: bool = False) -> Buffer:
    """With no gaps, and its dimensions in the model's order in memory.

    With `dense_rows` the last stays last. Without, a model that has no gaps gives its very strides.
    """
    own = broadcast_strides(model)
    # A dimension with no stride of its own keeps its place.
    movable = [dim for dim in range(model.ndim - dense_rows) if own[dim]]
    moved = dict(zip(movable, sorted(movable, key=lambda dim: -own[dim]), strict=True))
    order = [moved.get(dim, dim) for dim in range(model.ndim)]
    strides = dict(zip(order, contiguous_strides(tuple(model.shape[dim] for dim in order)), strict=True))
    dense = Buffer(model.shape, dtype, strides=tuple(strides[dim] for dim in range(model.ndim)))
    return replace(dense, strides=model.strides) if broadcast_strides(dense) == own and not dense_rows else dense


def buffer_of(tensor: torch.Tensor) -> Buffer:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"kgen needs a tensor with its own memory, not a {type(tensor).__name__}")
    misalignment = tensor.data_ptr() % ALIGNMENT
    return Buffer(tuple(tensor.shape), tensor.dtype, strides=tensor.stride(), misalignment=misalignment)


def with_narrow_gaps(buffer: Buffer) -> Buffer:
    """Wide gaps in memory are narrowed. The order of the dimensions, their alignment and which of them merge stay."""
    strides, old_end, new_end = list(strides_of(buffer)), 0, 0
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(strides) if stride and buffer.shape[dim] > 1):
        if stride < old_end:
            return buffer  # its elements overlap
        if stride == old_end:
            strides[dim] = new_end
        else:
            strides[dim] = min(stride, new_end + NARROW_GAP + (stride - new_end) % NARROW_GAP)
        old_end, new_end = stride * buffer.shape[dim], strides[dim] * buffer.shape[dim]
    return replace(buffer, strides=tuple(strides))


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """It can be changed in place even where the tensor is expanded."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def random_tensor(buffer: Buffer, generator: torch.Generator) -> torch.Tensor:
    """With the buffer's strides and alignment. Floats are normal, booleans mostly True, integers zero."""
    strides, offset = strides_of(buffer), buffer.misalignment // buffer.element_size()
    last = sum((size - 1) * stride for size, stride in zip(buffer.shape, strides, strict=True))
    memory = torch.empty(offset + last + 1 if buffer.numel() else 0, dtype=buffer.dtype, device=generator.device)
    if buffer.dtype.is_floating_point:
        memory.normal_(generator=generator)
    elif buffer.dtype == torch.bool:
        memory.bernoulli_(0.9, generator=generator)
    else:
        memory.zero_()
    return memory.as_strided(buffer.shape, strides, offset)
