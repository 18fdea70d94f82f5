"""LayerNorm. Its kernels, and those of its backward pass, are `kgen.fuse`'s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Buffer, Workload, wrapper
from kgen.fusion.fused import Fused
from kgen.ops.arguments import FLOATS, check_float, dense, number, sizes, wrap_dim

WORKLOADS = [
    Workload((6, 40), torch.bfloat16),  # small enough for the interpreter
    *(Workload((16384, 4096), dtype) for dtype in FLOATS),
    Workload((589824, 128), torch.bfloat16),  # AlphaFold's pair representation
]


@wrapper()
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`. Statistics are float32."""
    shape = sizes("normalized_shape", normalized_shape)
    if not shape or dense("input", input).shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape {list(shape)} is not the end of the input's shape {list(input.shape)}")
    check_float("layer_norm", input.dtype)
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None:
            check_float("layer_norm", dense(name, tensor, input).dtype)
            if tensor.shape != shape:
                raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    return _fused(input, len(shape), weight, bias, number("eps", eps))


def _layer_norm(x: Tensor, dims: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-dims:], weight, bias, eps)


def _arguments(workload: Workload, weight: bool = True, bias: bool = True) -> Sequence[Any]:
    check_float("layer_norm", workload.dtype)
    dims = len(workload.shape) - wrap_dim(workload.dim, len(workload.shape))
    parameters = (Buffer(workload.shape[-dims:], workload.dtype) if given else None for given in (weight, bias))
    return Buffer(workload.shape, workload.dtype), dims, *parameters, 1e-5


_fused = Fused(_layer_norm, "layer_norm", WORKLOADS, _arguments, is_builtin=True).call
