"""The public function."""

from collections.abc import Sequence
from operator import index
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.ops.arguments import dense, flag, number
from kgen.ops.calling import in_graph
from kgen.ops.rms_norm.gradients import RMS_NORM
from kgen.ops.rms_norm.operators import DEFAULT_EPS


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    round_before_weight: bool = False,
) -> Any:
    """`torch.nn.functional.rms_norm`. Statistics are float32, and the result has the input's dtype.

    Args:
        residual: Normalise `input + residual`, and return the result and that sum.
        round_before_weight: Round to the input's dtype before multiplying by the weight, as Llama does.
    """
    if is_dynamo_compiling():
        options = {"residual": residual, "round_before_weight": round_before_weight}
        return in_graph("rms_norm", input, normalized_shape, weight, eps, **options)
    return RMS_NORM(*operator_arguments(input, normalized_shape, weight, eps, residual, round_before_weight))


def operator_arguments(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    eps: Any = None,
    residual: Any = None,
    round_before_weight: Any = False,
) -> tuple[Any, ...]:
    try:
        shape = tuple(map(index, [normalized_shape] if hasattr(normalized_shape, "__index__") else normalized_shape))
    except TypeError:
        raise TypeError(f"normalized_shape must be an integer or several, not {normalized_shape!r}") from None
    if (eps := DEFAULT_EPS if eps is None else number("eps", eps)) < 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")
    input = dense("input", input)
    weight = None if weight is None else dense("weight", weight, input)
    residual = None if residual is None else dense("residual", residual, input)
    return input, shape, weight, eps, residual, flag("round_before_weight", round_before_weight)
