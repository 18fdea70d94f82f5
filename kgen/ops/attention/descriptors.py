"""The TMA descriptors of the Gluon kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from kgen.autotune import Buffer
from kgen.primitives.tiles import VECTOR

CONSUMER_ROWS = 64


class View(NamedTuple):
    """A tensor as [..., rows, columns], which a heuristic makes a descriptor of once the tile is chosen."""

    buffer: Buffer
    shape: Sequence[int]
    strides: Sequence[int]

    @classmethod
    def of(cls, buffer: Buffer) -> "View":
        return cls(buffer, buffer.shape, buffer.stride())

    def descriptor(self, rows: int, columns: int) -> Any:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        block = [1] * (len(self.shape) - 2) + [rows, columns]
        strides = [stride if size > 1 else VECTOR for size, stride in zip(self.shape, self.strides[:-1], strict=False)]
        return TensorDescriptor(self.buffer, [*self.shape], [*strides, 1], block, _layout(self.buffer.dtype, *block))


@cache
def _layout(dtype: torch.dtype, *block: int) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout.get_default_for([*block], getattr(tl, str(dtype).removeprefix("torch.")))
