"""What the operators that read and write a paged cache have in common."""

from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Buffer
from kgen.ops.arguments import FLOATS, dense, number
from kgen.ops.attention.layout import Strided, column_kind, column_of
from kgen.primitives.tiles import VECTOR
from kgen.strides import broadcast_strides, dense_strides

FLOAT8 = torch.float8_e4m3fn


def cache_scale(name: str, scale: Any, first: Tensor) -> float | Tensor:
    """As an operator takes it. The values in a tensor cannot be checked without waiting for the GPU."""
    if isinstance(scale, Tensor):
        return dense(name, scale, first)
    if (scale := 1.0 if scale is None else number(name, scale)) <= 0:
        raise ValueError(f"{name} must be positive, not {scale}")
    return scale


def check_cache_dtype(cache: Any, tokens: Any) -> None:
    if cache.dtype not in (tokens.dtype, FLOAT8):
        raise TypeError(f"a cache must be in the tokens' {tokens.dtype} or in {FLOAT8}, not {cache.dtype}")


def scale_argument(name: str, scale: Any, cache: Any) -> Any:
    """For the kernel: a number, a (pointer, stride), or None for the 1 of a cache that is not float8."""
    if not isinstance(scale, Buffer):
        return None if scale == 1 and cache.dtype != FLOAT8 else scale
    if scale.shape not in ((), (1,), cache.shape[-2:-1]):
        raise ValueError(f"{name} must have one value, or one for each of {cache.shape[-2]} key heads, not {scale}")
    if scale.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {scale.dtype}")
    return column_of(scale, broadcasts=True)


def scale_words(k_scale: Any, v_scale: Any) -> list[str]:
    """For a bucket's layout, of what `scale_argument` gives."""
    return [
        f"{name}={column_kind(scale)}" if isinstance(scale, tuple) else name
        for name, scale in (("k_scale", k_scale), ("v_scale", v_scale))
        if scale is not None
    ]


def strided(buffer: Buffer) -> Strided:
    """As [batch, heads, rows, columns]. The batch is a cache's pages, or else one."""
    *page, row, head, column = broadcast_strides(buffer)
    return Strided(buffer, (*(page or [0]), head, row, column))


def resized(buffer: Any, count: int, *rest: int) -> Any:
    """With so many tokens, pages or sequences, and of the same kind: aligned, unaligned or strided."""
    shape = (count, *(rest or buffer.shape[1:]))
    strides, misalignment = dense_strides(shape, buffer.stride()), buffer.misalignment
    if buffer.dtype.is_floating_point and buffer.stride(-1) != 1:
        strides = tuple(2 * stride for stride in strides)
    elif buffer.dtype.is_floating_point and any(stride % VECTOR for stride in buffer.stride()[:-1]):
        misalignment = buffer.element_size()
    return Buffer(shape, buffer.dtype, strides=strides, misalignment=misalignment)
