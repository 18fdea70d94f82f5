"""The operators in plain torch, with the same arguments. They check the kernels, and serve CPU tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kgen.ops.softmax.problems import needs_cast, wrap_dims


def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    if scale is None and mask is None:
        return torch.softmax(input, dim, dtype)
    scores = _accumulating(input.to(dtype) if needs_cast(input.dtype, dtype) else input) * (
        1 if scale is None else scale
    )
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    return torch.softmax(scores, dim).to(dtype or input.dtype)


def logsumexp(input: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """Torch's own keeps its sum in the input's dtype, which a long float16 row overflows."""
    return torch.logsumexp(_accumulating(input), dim, keepdim).to(input.dtype)


def softmax_backward(y: Tensor, dy: Tensor, dim: int, dtype: torch.dtype, scale: float | None = None) -> Tensor:
    y, dy = _accumulating(y), _accumulating(dy)
    return (y * (dy - (y * dy).sum(dim, keepdim=True)) * (1 if scale is None else scale)).to(dtype)


def log_softmax_backward(y: Tensor, dy: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    y, dy = _accumulating(y), _accumulating(dy)
    return (dy - y.exp() * dy.sum(dim, keepdim=True)).to(dtype)


def logsumexp_backward(x: Tensor, dy: Tensor, dim: int | Sequence[int]) -> Tensor:
    dims = wrap_dims(dim, x.ndim)
    scores = _accumulating(x)
    exps = (scores - scores.detach().amax(dims, keepdim=True).nan_to_num()).exp()
    row_sums = exps.sum(dims, keepdim=True)
    return (exps * (dy.reshape(row_sums.shape) / row_sums)).to(x.dtype)


def _accumulating(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
