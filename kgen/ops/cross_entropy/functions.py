"""The public function."""

from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.ops.arguments import autocast_dtype, choice, dense
from kgen.ops.calling import in_graph, wants_gradients
from kgen.ops.cross_entropy.gradients import CROSS_ENTROPY
from kgen.ops.cross_entropy.problems import REDUCTIONS


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for class indices. It keeps no tensor but its inputs for the backward pass.

    Args:
        dtype: The loss's: the input's or float32. By default the input's, and under autocast float32.
    """
    if is_dynamo_compiling():
        options = {"ignore_index": ignore_index, "reduction": reduction, "dtype": dtype}
        return in_graph("cross_entropy", input, target, weight, **options)
    return loss_of(*operator_arguments(input, target, weight, ignore_index, reduction, dtype))


def loss_of(*args: Any) -> Tensor:
    """Takes the operator's arguments."""
    return CROSS_ENTROPY(*args)[0]


def operator_arguments(
    input: Any, target: Any, weight: Any = None, ignore_index: Any = -100, reduction: Any = "mean", dtype: Any = None
) -> tuple[Any, ...]:
    input = dense("input", input)
    if wants_gradients(weight):
        raise ValueError("cross_entropy has no gradient for its weight: detach it")
    if not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    return (
        input,
        dense("target", target, input),
        None if weight is None else dense("weight", weight, input).contiguous(),
        index(ignore_index),
        choice("reduction", reduction, REDUCTIONS),
        (torch.float32 if autocast_dtype(input) else input.dtype) if dtype is None else dtype,
    )
