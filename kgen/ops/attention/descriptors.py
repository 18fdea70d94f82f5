"""The TMA descriptors of the Gluon kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from kgen.autotune import Buffer
from kgen.primitives.attention.heads import FAR, slab_rows
from kgen.primitives.tiles import VECTOR

CONSUMER_ROWS, STRIP_COLUMNS = 64, 64
UNBOUNDED = 2**31 - 1


class View(NamedTuple):
    """A tensor as [..., rows, columns], which a heuristic makes a descriptor of once the tile is chosen."""

    buffer: Buffer
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, buffer: Buffer) -> "View":
        return cls(buffer, buffer.shape, buffer.stride())

    def descriptor(self, rows: int, columns: int) -> Any:
        strides = [stride if size > 1 else VECTOR for size, stride in zip(self.shape, self.strides[:-1], strict=False)]
        return _descriptor(self.buffer, self.shape, strides, rows, columns)


class RaggedView(View):
    """The tokens of a packed batch, as [1, heads, tokens, columns]. kgen.primitives.attention.blocks has the method."""

    def descriptor(self, rows: int, columns: int) -> Any:
        _, head_stride, row_stride, _ = (
            stride or VECTOR * (size == 1) for size, stride in zip(self.shape, self.strides, strict=True)
        )
        # FAR steps of the first stride take FAR rows back, since the rest of them, 2^65 bytes, overflows.
        strides = (1 << 64) // FAR.value - row_stride, row_stride, head_stride, row_stride
        return _descriptor(
            self.buffer, (UNBOUNDED, UNBOUNDED, self.shape[1], FAR.value, self.shape[3]), strides, rows, columns
        )


class PagedView(View):
    """A cache, as [pages, heads, page size, columns]. Its descriptor is of one slab of a tile."""

    def descriptor(self, rows: int, columns: int) -> Any:
        return super().descriptor(slab_rows(self.shape[2], rows), min(columns, STRIP_COLUMNS))


def _descriptor(buffer: Buffer, shape: Sequence[int], strides: Sequence[int], rows: int, columns: int) -> Any:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    block = [1] * (len(shape) - 2) + [rows, columns]
    return TensorDescriptor(buffer, [*shape], [*strides, 1], block, _layout(buffer.dtype, *block))


@cache
def _layout(dtype: torch.dtype, *block: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout.get_default_for([*block], getattr(tl, str(dtype).removeprefix("torch.")))
