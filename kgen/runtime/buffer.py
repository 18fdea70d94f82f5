"""Buffer: a tensor's description without its memory."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import overload

import torch

from kgen.dtypes import short_name
from kgen.runtime.signature import ALIGNMENT
from kgen.strides import contiguous_strides

NARROW_GAP = 128
_SOME_ADDRESS = 1 << 32


@dataclass(frozen=True, eq=False, init=False)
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

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *,
        strides: tuple[int, ...] | None = None,
        misalignment: int = 0,
        zeroed: bool = False,
    ) -> None:
        # Each new shape makes several Buffers, and a frozen dataclass's own constructor takes three times as long.
        self.__dict__.update(shape=shape, dtype=dtype, strides=strides, misalignment=misalignment, zeroed=zeroed)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    @overload
    def stride(self) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        if (strides := self.strides) is None and (strides := self.__dict__.get("_contiguous")) is None:
            strides = self.__dict__["_contiguous"] = contiguous_strides(self.shape)
        return strides if dim is None else strides[dim]

    def data_ptr(self) -> int:
        """Good for its alignment only."""
        return _SOME_ADDRESS + self.misalignment

    def __str__(self) -> str:
        text = f"{short_name(self.dtype)}{list(self.shape)}"
        return text if self.stride() == contiguous_strides(self.shape) else f"{text} strides {list(self.stride())}"


def buffer_of(tensor: torch.Tensor) -> Buffer:
    if type(tensor) is not torch.Tensor and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"kgen needs a tensor with its own memory, not a {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"kgen needs a dense tensor, not a {'nested' if tensor.is_nested else tensor.layout} one")
    misalignment = tensor.data_ptr() % ALIGNMENT
    return Buffer(tuple(tensor.shape), tensor.dtype, strides=tensor.stride(), misalignment=misalignment)


def with_narrow_gaps(buffer: Buffer) -> Buffer:
    """Wide gaps in memory are narrowed. The order of the dimensions, their alignment and which of them merge stay."""
    strides, old_end, new_end = list(buffer.stride()), 0, 0
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(strides) if stride and buffer.shape[dim] > 1):
        if stride < old_end:
            return buffer  # its elements overlap
        if stride == old_end:
            strides[dim] = new_end
        else:
            strides[dim] = min(stride, new_end + NARROW_GAP + (stride - new_end) % NARROW_GAP)
        old_end, new_end = stride * buffer.shape[dim], strides[dim] * buffer.shape[dim]
    return replace(buffer, strides=tuple(strides))


def random_tensor(buffer: Buffer, generator: torch.Generator) -> torch.Tensor:
    """With the buffer's strides and alignment. Floats are normal, booleans mostly True, integers zero."""
    strides, offset = buffer.stride(), buffer.misalignment // buffer.element_size()
    last = sum((size - 1) * stride for size, stride in zip(buffer.shape, strides, strict=True))
    memory = torch.empty(offset + last + 1 if buffer.numel() else 0, dtype=buffer.dtype, device=generator.device)
    if buffer.dtype.is_floating_point and buffer.element_size() == 1:  # torch cannot draw float8
        memory.copy_(torch.randn(memory.shape, device=memory.device, generator=generator))
    elif buffer.dtype.is_floating_point:
        memory.normal_(generator=generator)
    elif buffer.dtype == torch.bool:
        memory.bernoulli_(0.9, generator=generator)
    else:
        memory.zero_()
    return memory.as_strided(buffer.shape, strides, offset)
