"""Connects the operators to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Operator
from kgen.ops.softmax import operators


def _run_backward(operator: Operator, *args: Any) -> Tensor:
    # Under create_graph the gradient must itself be differentiable, which torch's formula is.
    return operator.reference(*args) if torch.is_grad_enabled() else operator(*args)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, dim: int, dtype: torch.dtype | None, scale: float | None, mask: Tensor | None
    ) -> Tensor:
        y = operators.SOFTMAX(input, dim, dtype, scale, mask)
        ctx.save_for_backward(y)
        ctx.dim, ctx.dtype, ctx.scale, ctx.mask_shape = dim, input.dtype, scale, None if mask is None else mask.shape
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        dx = dmask = None
        if ctx.needs_input_grad[0]:
            dx = _run_backward(operators.SOFTMAX_BACKWARD, y, dy.resolve_neg(), ctx.dim, ctx.dtype, ctx.scale)
        if ctx.needs_input_grad[4]:
            dscores = _run_backward(operators.SOFTMAX_BACKWARD, y, dy.resolve_neg(), ctx.dim, y.dtype, None)
            dmask = dscores.sum_to_size(ctx.mask_shape)
        return dx, None, None, None, dmask


class LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        y = operators.LOG_SOFTMAX(input, dim, dtype)
        ctx.save_for_backward(y)
        ctx.dim, ctx.dtype = dim, input.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        return _run_backward(operators.LOG_SOFTMAX_BACKWARD, y, dy.resolve_neg(), ctx.dim, ctx.dtype), None, None


class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int | tuple[int, ...], keepdim: bool) -> Tensor:
        ctx.save_for_backward(input)
        ctx.dim = dim
        return operators.LOGSUMEXP(input, dim, keepdim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return _run_backward(operators.LOGSUMEXP_BACKWARD, x, dy.resolve_neg(), ctx.dim), None, None
