"""Connects the operators to torch.library and to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Buffer
from kgen.ops.library import TorchOp
from kgen.ops.softmax import operators
from kgen.ops.softmax.problems import reduced_shape


def _like_the_input(input: Buffer, dim: int, dtype: torch.dtype | None, *options: Any) -> list[Buffer]:
    return [Buffer(input.shape, dtype or input.dtype)]


def _like_y(y: Buffer, dy: Buffer, dim: Any, dtype: torch.dtype | None = None, *options: Any) -> list[Buffer]:
    return _like_the_input(y, dim, dtype)


SOFTMAX = TorchOp(
    operators.SOFTMAX, "Tensor input, int dim, ScalarType? dtype, float? scale, Tensor? mask", _like_the_input
)
SOFTMAX_BACKWARD = TorchOp(
    operators.SOFTMAX_BACKWARD, "Tensor y, Tensor dy, int dim, ScalarType dtype, float? scale", _like_y
)
LOG_SOFTMAX = TorchOp(operators.LOG_SOFTMAX, "Tensor input, int dim, ScalarType? dtype", _like_the_input)
LOG_SOFTMAX_BACKWARD = TorchOp(
    operators.LOG_SOFTMAX_BACKWARD, "Tensor y, Tensor dy, int dim, ScalarType dtype", _like_y
)
LOGSUMEXP = TorchOp(
    operators.LOGSUMEXP,
    "Tensor input, int[] dim, bool keepdim",
    lambda input, dims, keepdim: [Buffer(reduced_shape(input.shape, dims, keepdim), input.dtype)],
)
LOGSUMEXP_BACKWARD = TorchOp(operators.LOGSUMEXP_BACKWARD, "Tensor x, Tensor dy, int[] dim", _like_y)


@SOFTMAX.differentiates
class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, dim: int, dtype: torch.dtype | None, scale: float | None, mask: Tensor | None
    ) -> Tensor:
        y = SOFTMAX.below_autograd(input, dim, dtype, scale, mask)
        ctx.save_for_backward(y)
        ctx.dim, ctx.dtype, ctx.scale, ctx.mask_shape = dim, input.dtype, scale, None if mask is None else mask.shape
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        dx = dmask = None
        if ctx.needs_input_grad[0]:
            dx = SOFTMAX_BACKWARD.as_gradient(y, dy.resolve_neg(), ctx.dim, ctx.dtype, ctx.scale)
        if ctx.needs_input_grad[4]:
            dscores = SOFTMAX_BACKWARD.as_gradient(y, dy.resolve_neg(), ctx.dim, y.dtype, None)
            dmask = dscores.sum_to_size(ctx.mask_shape)
        return dx, None, None, None, dmask


@LOG_SOFTMAX.differentiates
class LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        y = LOG_SOFTMAX.below_autograd(input, dim, dtype)
        ctx.save_for_backward(y)
        ctx.dim, ctx.dtype = dim, input.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        return LOG_SOFTMAX_BACKWARD.as_gradient(y, dy.resolve_neg(), ctx.dim, ctx.dtype), None, None


@LOGSUMEXP.differentiates
class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
        ctx.save_for_backward(input)
        ctx.dim = dim
        return LOGSUMEXP.below_autograd(input, dim, keepdim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return LOGSUMEXP_BACKWARD.as_gradient(x, dy.resolve_neg(), ctx.dim), None, None
