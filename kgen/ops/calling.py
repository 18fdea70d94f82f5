"""What the public functions and their backward passes have in common."""

from typing import Any

import torch
from torch import Tensor


def in_graph(function: str, *args: Any, **kwargs: Any) -> Any:
    """For Dynamo, which puts a public function's call in its graph as it is. What traces that finds kgen's ops."""
    from kgen.ops._dynamo import call  # importing Dynamo takes a second

    return call(function, *args, **kwargs)


def new_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """On the device, so that each replay of a CUDA graph draws anew."""
    if generator is None:
        return torch.randint(2**63 - 1, (), device=device)
    return torch.randint(2**63 - 1, (), device=device, generator=generator)


def undrawn_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


def wants_gradients(*values: Any) -> bool:
    for value in values:
        if value is not None and isinstance(value, Tensor) and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_second_derivative(function: str) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"kgen.{function} has no second derivative, so it cannot serve create_graph=True. "
            "Torch's attention has one under sdpa_kernel(SDPBackend.MATH)."
        )


def with_dense_rows(gradient: Tensor) -> Tensor:
    """That of `out.sum()` has none, and a copy costs far less than narrow loads would."""
    return gradient.resolve_neg() if gradient.stride(-1) == 1 else gradient.resolve_neg().contiguous()
