"""Connects RMSNorm to torch.library and to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.calling import with_dense_rows
from kgen.ops.library import TorchOp
from kgen.ops.rms_norm import operators, problems

_INPUTS = "Tensor input, int[] shape, Tensor? weight, float eps, Tensor? {}, bool round_first"

RMS_NORM = TorchOp(operators.RMS_NORM, _INPUTS.format("residual"), problems.forward_outputs)
RMS_NORM_BACKWARD = TorchOp(
    operators.RMS_NORM_BACKWARD, _INPUTS.format("dtotal") + ", Tensor dy, bool wants_dweight", problems.backward_outputs
)


@RMS_NORM.differentiates
class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shape: tuple[int, ...],
        weight: Tensor | None,
        eps: float,
        residual: Tensor | None,
        round_first: bool,
    ) -> Any:
        outputs = RMS_NORM.below_autograd(x, shape, weight, eps, residual, round_first)
        ctx.save_for_backward(x if residual is None else outputs[1], weight)
        ctx.options = shape, eps, round_first
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (x, weight), (shape, eps, round_first), wanted = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        dx, dweight = dtotal, None
        if dy is not None and not x.numel():
            dx, dweight = torch.zeros_like(x), torch.zeros_like(weight) if wanted[2] else None
        elif dy is not None:
            dtotal = None if dtotal is None else with_dense_rows(dtotal)
            found = RMS_NORM_BACKWARD.as_gradient(
                x, shape, weight, eps, dtotal, round_first, with_dense_rows(dy), wanted[2]
            )
            dx, dweight = found if wanted[2] else (found, None)
        return dx if wanted[0] else None, None, dweight, None, dx if wanted[4] else None, None
