"""Connects cross-entropy to torch.library and to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.cross_entropy import operators, problems
from kgen.ops.library import TorchOp

_INPUTS = "Tensor input, Tensor target, Tensor? weight, int ignore_index"

CROSS_ENTROPY = TorchOp(
    operators.CROSS_ENTROPY, _INPUTS + ", str reduction, ScalarType dtype", problems.forward_outputs
)
CROSS_ENTROPY_BACKWARD = TorchOp(
    operators.CROSS_ENTROPY_BACKWARD, _INPUTS + ", Tensor dy, Tensor totals", problems.backward_outputs
)


@CROSS_ENTROPY.differentiates
class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, *options: Any) -> Any:
        loss, totals = CROSS_ENTROPY.below_autograd(x, target, weight, ignore_index, *options)
        ctx.save_for_backward(x, target, weight, totals)
        ctx.ignore_index = ignore_index
        ctx.mark_non_differentiable(totals)
        ctx.set_materialize_grads(False)
        return loss, totals

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotals: None) -> tuple[Tensor | None, ...]:
        (x, target, weight, totals), dx = ctx.saved_tensors, None
        if dy is not None:
            dy = dy.resolve_neg().expand(target.shape)
            dx = CROSS_ENTROPY_BACKWARD.as_gradient(x, target, weight, ctx.ignore_index, dy, totals)
        return dx, None, None, None, None, None
