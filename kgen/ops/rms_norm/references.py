"""RMSNorm in torch, for CPU tensors and for checking candidates."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.operator import Part
from kgen.ops.rows.corners import corners_of

ELEMENTS_AT_ONCE = 1 << 22


def _normalised(x: Tensor, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    inverse = (wide.square().mean(tuple(range(-rank, 0)), keepdim=True) + eps).rsqrt()
    return wide * inverse, inverse


def forward(
    x: Tensor, shape: tuple[int, ...], weight: Tensor | None, eps: float, residual: Tensor | None, round_first: bool
) -> Any:
    total = x if residual is None else x + residual
    y, _ = _normalised(total, len(shape), eps)
    y = y.to(x.dtype).to(y.dtype) if round_first else y
    y = (y if weight is None else y * weight).to(x.dtype)
    return y if residual is None else (y, total)


def backward(
    x: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    eps: float,
    dtotal: Tensor | None,
    round_first: bool,
    dy: Tensor,
    wants_dweight: bool,
) -> Any:
    y, inverse = _normalised(x, len(shape), eps)
    g = dy.to(y.dtype) if weight is None else dy.to(y.dtype) * weight
    dx = inverse * (g - y * (y * g).mean(tuple(range(-len(shape), 0)), keepdim=True))
    dx = (dx if dtotal is None else dx + dtotal).to(x.dtype)
    if not wants_dweight or weight is None:
        return dx
    return dx, (dy.to(y.dtype) * (y.to(dy.dtype) if round_first else y)).sum_to_size(shape).to(weight.dtype)


def corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    """The weight's gradient needs every row, so the tuner has it checked by `dweight_fault`."""
    x, shape, weight = args[:3]
    for corner in corners_of(x.shape, range(x.ndim - len(shape), x.ndim)):
        cut = [corner.cut(value) if isinstance(value, Tensor) and value is not weight else value for value in args]
        if len(args) > 6 and not corner.is_whole:
            yield [*cut[:-1], False], [corner.cut(outputs[0])]
        else:
            yield cut, [output if corner.is_whole else corner.cut(output) for output in outputs]


def dweight_fault(args: Sequence[Any], outputs: Sequence[Tensor]) -> str | None:
    """Against float64, some rows at a time."""
    x, shape, _, eps, _, round_first, dy, _ = args
    if len(outputs) == 1 or x.ndim == len(shape):
        return None
    longest = max(range(x.ndim - len(shape)), key=x.size)
    step, exact = max(1, ELEMENTS_AT_ONCE * x.size(longest) // x.numel()), x.new_zeros(shape, dtype=torch.float64)
    for rows, incoming in zip(x.split(step, longest), dy.split(step, longest), strict=True):
        exact += (incoming * _normalised(rows.double(), len(shape), eps)[0]).sum_to_size(shape)
    roundings = [outputs[1].dtype, dy.dtype][: 1 + round_first]
    allowed = sum(torch.finfo(dtype).eps for dtype in roundings) + 64 * torch.finfo(torch.float32).eps
    # A sum of random terms is about as large as the root of their count, unless by chance it cancels.
    size = max(float(exact.abs().max()), (x.numel() / exact.numel()) ** 0.5)
    return None if (outputs[1] - exact).abs().max() <= allowed * size else "the weight's gradient is wrong"
