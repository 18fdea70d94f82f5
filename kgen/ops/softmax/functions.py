"""The public functions. Each sends the usual call straight to its operator, and prepares any other first."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune.operator import shortcut
from kgen.ops.arguments import HALVES, flag, wrap_dim
from kgen.ops.calling import in_graph
from kgen.ops.softmax import gradients
from kgen.ops.softmax.operators import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX
from kgen.ops.softmax.problems import check_mask, logsumexp_dtype, needs_cast, plain_scale, wrap_dims

_plain_softmax = shortcut(SOFTMAX, None, None, None)
_plain_log_softmax = shortcut(LOG_SOFTMAX, None)
_plain_logsumexp = shortcut(LOGSUMEXP, False)


def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.softmax(input * scale + mask, dim, dtype)` in one kernel, with no rounding between the steps.

    `mask` broadcasts to the input's shape. A floating mask is added, and a boolean one keeps where it is True.
    """
    if is_dynamo_compiling():
        return in_graph("softmax", input, dim, dtype, scale=scale, mask=mask)
    if dtype is None and scale is None and mask is None and (output := _plain_softmax(input, dim)) is not None:
        return output
    input, dtype = _prepared("softmax", input, dtype)
    if mask is not None:
        check_mask(mask, input.shape)
        mask = mask.resolve_neg()
    return gradients.SOFTMAX(input, wrap_dim(dim, input.ndim), dtype, plain_scale(scale), mask)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`."""
    if is_dynamo_compiling():
        return in_graph("log_softmax", input, dim, dtype)
    if dtype is None and (output := _plain_log_softmax(input, dim)) is not None:
        return output
    input, dtype = _prepared("log_softmax", input, dtype)
    return gradients.LOG_SOFTMAX(input, wrap_dim(dim, input.ndim), dtype)


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`torch.logsumexp`, over one dimension or several."""
    if is_dynamo_compiling():
        return in_graph("logsumexp", input, dim, keepdim)
    is_float = type(input) is Tensor and input.is_floating_point()
    if is_float and keepdim is False and (output := _plain_logsumexp(input, dim)) is not None:
        return output
    input, dtype = _prepared("logsumexp", input, None)
    if (dtype := dtype or logsumexp_dtype(input.dtype)) != input.dtype:
        input = input.to(dtype)
    return gradients.LOGSUMEXP(input, tuple(wrap_dims(dim, input.ndim)), flag("keepdim", keepdim))


def _prepared(name: str, input: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype | None]:
    if not isinstance(input, Tensor):
        raise TypeError(f"{name} takes a tensor, not {type(input).__name__}")
    if input.layout != torch.strided or input.is_nested:
        raise TypeError(f"{name} takes a dense tensor, not a {'nested' if input.is_nested else input.layout} one")
    if dtype is None and input.is_cuda and input.dtype in HALVES and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    if dtype is not None and needs_cast(input.dtype, dtype):
        return input.to(dtype, memory_format=torch.contiguous_format), None
    return input.resolve_neg(), dtype
