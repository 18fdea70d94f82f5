"""What the public functions and their backward passes have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Operator, compat
from kgen.autotune.device import goes_to_torch
from kgen.autotune.operator import refuse_tracing, task_for


def run(operator: Operator, args: Sequence[Any], with_autograd: Any = None, *differentiable: Tensor | None) -> Any:
    """On kgen's kernels, through the autograd function if need be. The first argument is a tensor."""
    refuse_tracing(operator)
    if not args[0].is_cuda and goes_to_torch(args[0].device):
        task_for(operator, args)  # for the same errors as on a GPU
        return operator.reference(*args)
    if with_autograd is not None and (wants_gradients(*differentiable) or compat.in_forward_mode_ad()):
        return with_autograd.apply(*args)
    return operator(*args)


def wants_gradients(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_second_derivative(function: str) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"kgen.{function} has no second derivative, so it cannot serve create_graph=True")


def with_dense_rows(gradient: Tensor) -> Tensor:
    """That of `out.sum()` has none, and a copy costs far less than narrow loads would."""
    return gradient.resolve_neg() if gradient.stride(-1) == 1 else gradient.resolve_neg().contiguous()
