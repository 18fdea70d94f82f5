"""Connects attention to torch.library and to autograd."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.attention import operators, problems, references
from kgen.ops.attention.options import Options
from kgen.ops.calling import with_dense_rows
from kgen.ops.library import TorchOp

OPTIONS = "float? scale, float? softcap, int? left, int? right, bool bottom_right, float dropout_p, bool tf32"
_INPUTS = f"Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? lengths, Tensor? seed, {OPTIONS}"
SPREAD_OPTIONS: dict[str, Any] = {
    "flatten": lambda *args: (*args[:6], *args[6], *args[7:]),
    "unflatten": lambda *flat: (*flat[:6], Options(*flat[6:13]), *flat[13:]),
}
"""For an operator whose seventh argument is Options."""

ATTENTION = TorchOp(
    operators.ATTENTION, _INPUTS, problems.forward_outputs, in_torch=references.forward, **SPREAD_OPTIONS
)
ATTENTION_BACKWARD = TorchOp(
    operators.ATTENTION_BACKWARD,
    f"{_INPUTS}, Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor? lse_rest, bool wants_dmask",
    problems.backward_outputs,
    **SPREAD_OPTIONS,
)


@ATTENTION.differentiates
class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        out, lse, *rest = ATTENTION.below_autograd(*args)
        *inputs, ctx.options = args
        ctx.save_for_backward(*inputs, out, lse, rest[0] if rest else None)
        ctx.mark_non_differentiable(*rest)
        ctx.set_materialize_grads(False)
        return out, lse, *rest

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse, rest = ctx.saved_tensors
        dout = torch.zeros_like(out) if dout is None else with_dense_rows(dout)
        dlse = None if dlse is None else dlse.resolve_neg().contiguous()
        dq, dk, dv, *dmask = ATTENTION_BACKWARD.as_gradient(
            *inputs, ctx.options, dout, dlse, out, lse, rest, ctx.needs_input_grad[3]
        )
        return dq, dk, dv, dmask[0] if dmask else None, None, None, None
