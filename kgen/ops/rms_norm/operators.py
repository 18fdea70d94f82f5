"""Declares the two operators, and the inputs that `kgen tune` prepares for and `kgen bench` measures."""

from functools import wraps
from typing import Any

import torch

from kgen.autotune import Buffer, Operator, Workload
from kgen.ops.arguments import FLOATS, choice, flag
from kgen.ops.rms_norm import backward, problems, references
from kgen.ops.rows.variants import variants

DEFAULT_EPS = torch.finfo(torch.float32).eps

# Small enough for the interpreter.
SMALL = [Workload((6, 40), torch.bfloat16)]
TOKENS = [Workload(shape, dtype) for dtype in FLOATS for shape in [(16384, 4096), (2048, 4096)]]
OTHERS = [
    Workload((16384, 4096), torch.bfloat16, options={"residual": True}),
    Workload((8192, 5120), torch.bfloat16),
    Workload((4096, 16384), torch.bfloat16),
    Workload((524288, 128), torch.bfloat16),  # queries and keys, head by head
    Workload((32, 4096), torch.bfloat16),  # decoding
]


def _forward_arguments(
    workload: Workload, *, weight: str = "native", residual: bool = False, round_before_weight: bool = False
) -> tuple[Any, ...]:
    """`dim` is the first that is normalised. `weight` is "native" (the input's dtype), "fp32" or "absent"."""
    x, shape = Buffer(workload.shape, workload.dtype), workload.shape[workload.dim :]
    if not -x.ndim <= workload.dim < x.ndim:
        raise ValueError(f"dim {workload.dim} is out of range for {x.ndim} dimensions")
    dtype = choice("weight", weight, {"native": x.dtype, "fp32": torch.float32, "absent": None})
    added = Buffer(x.shape, x.dtype) if flag("residual", residual) else None
    return (
        x,
        shape,
        dtype and Buffer(shape, dtype),
        DEFAULT_EPS,
        added,
        flag("round_before_weight", round_before_weight),
    )


@wraps(_forward_arguments, assigned=())
def _backward_arguments(workload: Workload, **options: Any) -> tuple[Any, ...]:
    inputs = _forward_arguments(workload, **options)
    return (*inputs, Buffer(workload.shape, workload.dtype), inputs[2] is not None)


RMS_NORM = Operator(
    "rms_norm",
    describe=problems.forward,
    variants=variants("one_tile", "split", "online"),
    reference=references.forward,
    workloads=SMALL + TOKENS + OTHERS,
    arguments=_forward_arguments,
    sample=references.corners,
)
RMS_NORM_BACKWARD = Operator(
    "rms_norm.backward",
    describe=problems.backward,
    variants=backward.VARIANTS,
    reference=references.backward,
    workloads=SMALL + TOKENS + OTHERS,
    arguments=_backward_arguments,
    sample=references.corners,
    verify=references.dweight_fault,
)
