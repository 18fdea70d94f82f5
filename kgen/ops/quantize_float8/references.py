"""Dynamic scaling in torch, for CPU tensors and for checking candidates, which must match it bit for bit."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

LEAST_AMAX = 1e-12
ELEMENTS_AT_ONCE = 1 << 24


def scale_of(x: Tensor, dtype: torch.dtype, dim: int | None, power_of_2: bool) -> Tensor:
    keeps = dim is not None
    amax = torch.linalg.vector_norm(x, math.inf, dim, keeps) if x.numel() else x.sum(dim, keeps)
    scale = (torch.finfo(dtype).max / amax.double().clamp(min=LEAST_AMAX)).float()
    return scale.log2().floor().exp2() if power_of_2 else scale


def _scaled(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.float() * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def quantize(x: Tensor, dtype: torch.dtype, dim: int | None, power_of_2: bool) -> tuple[Tensor, Tensor]:
    scale = scale_of(x.detach(), dtype, dim, power_of_2)
    return torch.empty_like(x, dtype=dtype).copy_(_scaled(x.detach(), scale, dtype)), scale


def fault(args: Sequence[Any], outputs: Sequence[Tensor]) -> str | None:
    x, (q, scale) = args[0], outputs
    if not torch.equal(scale, scale_of(*args)):
        return "its scale differs from the reference's"
    tensors = torch.atleast_1d(x, scale.expand_as(x), q)
    longest = max(range(tensors[0].ndim), key=tensors[0].size)
    pieces = (tensor.chunk(1 + x.numel() // ELEMENTS_AT_ONCE, longest) for tensor in tensors)
    for values, scales, found in zip(*pieces, strict=True):
        if not torch.equal(found.view(torch.uint8), _scaled(values, scales, q.dtype).view(torch.uint8)):
            return "its values differ from the reference's"
    return None
