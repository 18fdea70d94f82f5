"""Connects pair attention to torch.library and to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.attention.gradients import OPTIONS, SPREAD_OPTIONS
from kgen.ops.calling import refuse_second_derivative, with_dense_rows
from kgen.ops.library import TorchOp
from kgen.ops.pair_attention import operators, problems, references

_INPUTS = f"Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? mask, Tensor? gate, {OPTIONS}"

PAIR_ATTENTION = TorchOp(
    operators.PAIR_ATTENTION, _INPUTS, problems.forward_outputs, in_torch=references.forward, **SPREAD_OPTIONS
)
PAIR_ATTENTION_BACKWARD = TorchOp(
    operators.PAIR_ATTENTION_BACKWARD,
    f"{_INPUTS}, Tensor dout, Tensor out, Tensor lse, Tensor lse_rest, bool wants_dbias",
    problems.backward_outputs,
    **SPREAD_OPTIONS,
)


@PAIR_ATTENTION.differentiates
class PairAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        outputs = PAIR_ATTENTION.below_autograd(*args)
        *inputs, ctx.options = args
        ctx.save_for_backward(*inputs, *outputs)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("pair_attention")
        *inputs, out, lse, rest = ctx.saved_tensors
        dout, wants_dbias = torch.zeros_like(out) if dout is None else with_dense_rows(dout), ctx.needs_input_grad[3]
        dq, dk, dv, *more = PAIR_ATTENTION_BACKWARD.below_autograd(
            *inputs, ctx.options, dout, out, lse, rest, wants_dbias
        )
        return dq, dk, dv, more[-1] if wants_dbias else None, None, None if inputs[5] is None else more[0], None
