"""Connects pair attention to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.attention.options import Options
from kgen.ops.calling import refuse_second_derivative, with_dense_rows
from kgen.ops.pair_attention.operators import PAIR_ATTENTION, PAIR_ATTENTION_BACKWARD


class PairAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        gate: Tensor | None,
        options: Options,
    ) -> Tensor:
        outputs = PAIR_ATTENTION(query, key, value, bias, mask, gate, options)
        ctx.save_for_backward(query, key, value, bias, mask, gate, *outputs)
        ctx.options = options
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("pair_attention")
        *inputs, out, lse, rest = ctx.saved_tensors
        wants_dbias = ctx.needs_input_grad[3]
        dq, dk, dv, *more = PAIR_ATTENTION_BACKWARD(
            *inputs, ctx.options, with_dense_rows(dout), out, lse, rest, wants_dbias
        )
        return dq, dk, dv, more[-1] if wants_dbias else None, None, None if inputs[5] is None else more[0], None
