"""Keeps an operator that has no backward pass from dropping a gradient unseen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgen.autotune import compat


def is_differentiated(args: Sequence[Any]) -> bool:
    wants_gradients = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in args)
    return wants_gradients or compat.in_forward_mode_ad()


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, plan: Callable[[Sequence[Any]], Any], *args: Any) -> Any:
        ctx.operator = name
        return plan(args)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(f"the operator {ctx.operator} has no backward pass: detach its inputs or its result")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"the operator {ctx.operator} has no forward-mode derivative")
