"""Describes tensors to the kernels: their strides, tagged with the alignment that they have."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triton.language import constexpr

from kgen.autotune import Buffer
from kgen.dtypes import short_name
from kgen.primitives.attention.heads import LIFT, HeadOperand
from kgen.primitives.tiles import UNIT_STRIDE, VECTOR, tag
from kgen.strides import broadcast_strides, contiguous_strides

LIFTED_UNIT_STRIDE = constexpr(UNIT_STRIDE.value + LIFT.value)


class Strided(NamedTuple):
    """A tensor as [*batch, heads, rows, columns], once its batch dimensions are merged."""

    buffer: Buffer
    strides: tuple[int, ...]

    @property
    def has_dense_rows(self) -> bool:
        return self.strides[-1] == 1

    @property
    def is_aligned(self) -> bool:
        """Every row starts and ends on a whole vector. The TMA unit needs that too."""
        lengths = (*self.strides[:-1], self.buffer.shape[-1])
        return self.has_dense_rows and not self.buffer.misalignment and not any(n % VECTOR for n in lengths)

    @property
    def kind(self) -> str:
        return "a" if self.is_aligned else "u" if self.has_dense_rows else "s"

    def operand(self) -> HeadOperand:
        is_aligned, lift = self.is_aligned, LIFT.value
        *outer, row, column = (tag(stride, is_aligned) + lift for stride in self.strides)
        return HeadOperand(self.buffer, tuple(outer), row, LIFTED_UNIT_STRIDE if self.has_dense_rows else column)


def column_of(buffer: Any, *, broadcasts: bool = False) -> tuple[Buffer, int]:
    """A tensor of one dimension as a kernel takes it. If it `broadcasts`, a single value serves every index."""
    stride = 0 if broadcasts and buffer.numel() == 1 else buffer.stride(0)
    # A stride of 0 is tagged as aligned. Otherwise it would be a 1, which Triton 3.6 loses in a nested tuple.
    return buffer, tag(stride, aligned=not stride)


def column_kind(column: tuple[Buffer, int]) -> str:
    """All that Triton compiles for."""
    buffer, stride = column
    return short_name(buffer.dtype) + ",shifted" * bool(buffer.misalignment) + ",same" * (not stride)


def merge_batch(shape: Sequence[int], buffers: Mapping[str, Buffer]) -> tuple[list[int], dict[str, Strided]]:
    """The fewest batch dimensions, but one at least, that describe all the buffers. `shape` is the scores'."""
    strides = [broadcast_strides(buffer) for buffer in buffers.values()]
    sizes, dims = [1], [0]  # of each merged dimension: its size, and the innermost that it took in
    for dim, size in enumerate(shape[:-3]):
        if size == 1:
            continue
        if sizes[-1] == 1 or all(own[dims[-1]] == own[dim] * size for own in strides):
            sizes[-1], dims[-1] = sizes[-1] * size, dim
        else:
            sizes, dims = [*sizes, size], [*dims, dim]
    return sizes, {
        name: Strided(buffer, (*(own[dim] for dim in dims), *own[-3:]))
        for (name, buffer), own in zip(buffers.items(), strides, strict=True)
    }


def laid_out_as(model: Any, shape: tuple[int, ...]) -> Buffer:
    """Dense, with the heads after the rows in memory if the model has them so. Transposing it back is then free."""
    *_, head_stride, row_stride, _ = broadcast_strides(model)
    if not 0 < head_stride < row_stride:
        return Buffer(shape, model.dtype)
    *batch, heads, rows, columns = shape
    *outer, row_stride, head_stride, _ = contiguous_strides((*batch, rows, heads, columns))
    return Buffer(shape, model.dtype, strides=(*outer, head_stride, row_stride, 1))


class Sharing(NamedTuple):
    """How heads share a mask. Each of [*batch, heads] counts in `own` or, if the mask lacks it, in `shared`."""

    own: tuple[Any, ...]
    shared: tuple[Any, ...]
    sharers: Any
    """The product of `shared`."""
    head_strides: tuple[Any, ...]
    """From a position to the number of its head."""
    ONE_ROW: Any


def sharing_of(mask: Buffer, query: Buffer) -> Sharing:
    own, full = mask.shape[:-2], query.shape[:-2]
    shared = [size if own_size == 1 else 1 for own_size, size in zip(own, full, strict=True)]
    own_sizes, shared_sizes, strides = (tuple(map(tag, sizes)) for sizes in (own, shared, contiguous_strides(full)))
    return Sharing(own_sizes, shared_sizes, tag(math.prod(shared)), strides, constexpr(mask.shape[-2] == 1))
