"""Puts an operator's call into autograd's graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgen.runtime import compat

Named = Mapping[str, Any]


def is_differentiated(args: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in args:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return compat.in_forward_mode_ad()


class Derivative:
    """How one signature is differentiated. This one has no rule, so a backward pass that reaches it is an error."""

    saved: Sequence[int] = ()
    """The places of the tensors to keep, among the arguments and then the outputs."""
    nondifferentiable: Sequence[int] = ()
    """Among the outputs."""

    def __init__(self, operator: str) -> None:
        self.operator = operator

    def around(self, plan: Callable[[Sequence[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
        function = _function_named(self.operator)
        direct = compat.direct_apply(function)
        return lambda args: (function.apply if compat.in_func_transform() else direct)(self, plan, *args)

    def gradients(self, saved: Sequence[Tensor], grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        """One for each argument."""
        if self.operator.endswith(".backward"):
            raise NotImplementedError(f"{self.operator.removesuffix('.backward')} has no second derivative")
        raise NotImplementedError(f"the operator {self.operator} has no backward pass: detach its inputs or its result")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, plan: Callable[[Sequence[Any]], Any], *args: Any) -> Any:
        result = plan(args)
        outputs = result if type(result) is tuple else (result,)
        slots, ctx.derivative = args + outputs, derivative
        ctx.save_for_backward(*[slots[place] for place in derivative.saved])
        if derivative.nondifferentiable:
            ctx.mark_non_differentiable(*[outputs[place] for place in derivative.nondifferentiable])
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return None, None, *ctx.derivative.gradients(ctx.saved_tensors, grads, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"the operator {ctx.derivative.operator} has no forward-mode derivative")


@cache
def _function_named(operator: str) -> Any:
    """So that a profile or an anomaly names the operator."""
    return type(operator.replace(".", "_").title().replace("_", ""), (_Function,), {})
