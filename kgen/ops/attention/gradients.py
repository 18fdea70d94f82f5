"""Connects attention to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.attention.operators import ATTENTION, ATTENTION_BACKWARD
from kgen.ops.attention.options import Options
from kgen.ops.calling import refuse_second_derivative, with_dense_rows


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        lengths: Tensor | None,
        seed: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, Tensor]:
        out, lse, *rest = ATTENTION(query, key, value, mask, lengths, seed, options)
        ctx.save_for_backward(query, key, value, mask, lengths, seed, out, lse, rest[0] if rest else None)
        ctx.options = options
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("attention")
        *inputs, out, lse, rest = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else with_dense_rows(dout)
        dlse = None if dlse is None else dlse.resolve_neg().contiguous()
        dq, dk, dv, *dmask = ATTENTION_BACKWARD(
            *inputs, ctx.options, dout, dlse, out, lse, rest, ctx.needs_input_grad[3]
        )
        return dq, dk, dv, dmask[0] if dmask else None, None, None, None
