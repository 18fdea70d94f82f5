"""The public function."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.ops.arguments import check_float, dense, flag, wrap_dim
from kgen.ops.calling import in_graph
from kgen.ops.library import TorchOp
from kgen.ops.quantize_float8 import operators

QUANTIZE_FLOAT8 = TorchOp(
    operators.QUANTIZE_FLOAT8, "Tensor input, ScalarType dtype, int? dim, bool power_of_2", operators.outputs
)


def quantize_float8(
    input: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, dim: int | None = None, power_of_2: bool = False
) -> tuple[Tensor, Tensor]:
    """torchao's dynamic scaling, bit for bit. It gives `q` and a float32 `scale`, and the input is about q / scale.

    Args:
        dim: The largest magnitude is taken along this dimension, which `scale` keeps. None is the whole tensor.
        power_of_2: Round the scale down to a power of two.
    """
    if is_dynamo_compiling():
        return in_graph("quantize_float8", input, dtype, dim, power_of_2)
    args = operator_arguments(input, dtype, dim, power_of_2)
    if not input.numel():  # there is nothing for a kernel to read, yet there may be scales
        return operators.QUANTIZE_FLOAT8.reference(*args)
    return QUANTIZE_FLOAT8(*args)


def operator_arguments(
    input: Any, dtype: Any = torch.float8_e4m3fn, dim: Any = None, power_of_2: Any = False
) -> tuple[Any, ...]:
    input = dense("input", input)
    check_float("quantize_float8", input.dtype)
    if dtype not in operators.FORMATS.values():
        raise TypeError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype!r}")
    return input, dtype, None if dim is None else wrap_dim(dim, input.ndim), flag("power_of_2", power_of_2)
