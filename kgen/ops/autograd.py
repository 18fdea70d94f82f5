"""What the operators' autograd functions have in common."""

import torch
from torch import Tensor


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
