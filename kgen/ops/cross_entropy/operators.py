"""Declares the two operators, and the inputs that `kgen tune` prepares for and `kgen bench` measures."""

from functools import wraps
from typing import Any

import torch

from kgen.autotune import Buffer, Operator, Workload
from kgen.ops.arguments import choice, flag, wrap_dim
from kgen.ops.cross_entropy import forward, problems, references
from kgen.ops.rows.variants import variants

# Small enough for the interpreter.
SMALL = [Workload((6, 40), torch.bfloat16)]
# Hugging Face's models make their logits float32 first.
TOKENS = [
    Workload(shape, dtype) for dtype in (torch.bfloat16, torch.float32) for shape in [(4096, 50257), (2048, 128256)]
]
PIXELS = [Workload(shape, torch.bfloat16) for shape in [(16, 21, 512, 512), (32, 150, 128, 128)]]


def _forward_arguments(
    workload: Workload, *, weight: str = "absent", reduction: str | None = "mean", fp32_loss: bool = False
) -> tuple[Any, ...]:
    """`weight` is "absent", "native" (the input's dtype) or "fp32". The command line reads `none` as None."""
    x = Buffer(workload.shape, workload.dtype)
    dim = problems.class_dim(x)
    if workload.dim != -1 and wrap_dim(workload.dim, x.ndim) != dim:  # -1 is the default
        raise ValueError(f"the classes of cross_entropy are in dimension {dim}, not {workload.dim}")
    dtype = choice("weight", weight, {"absent": None, "native": x.dtype, "fp32": torch.float32})
    return (
        x,
        Buffer(problems.target_shape(x), torch.int64),
        dtype and Buffer(x.shape[dim : dim + 1], dtype),
        -100,
        choice("reduction", "none" if reduction is None else reduction, problems.REDUCTIONS),
        torch.float32 if flag("fp32_loss", fp32_loss) else x.dtype,
    )


@wraps(_forward_arguments, assigned=())
def _backward_arguments(workload: Workload, **options: Any) -> tuple[Any, ...]:
    _, target, *_ = args = _forward_arguments(workload, **options)
    loss, totals = problems.forward_outputs(*args)
    return (*args[:4], Buffer(target.shape, loss.dtype, strides=None if loss.ndim else (0,) * target.ndim), totals)


CROSS_ENTROPY = Operator(
    "cross_entropy",
    describe=problems.forward,
    variants=forward.VARIANTS,
    reference=references.forward,
    workloads=SMALL + TOKENS + PIXELS,
    arguments=_forward_arguments,
    sample=lambda args, outputs: [],
    condition=references.make_labels,
    verify=references.forward_fault,
)
CROSS_ENTROPY_BACKWARD = Operator(
    "cross_entropy.backward",
    describe=problems.backward,
    variants=variants("one_tile", "split", "online", "shared"),
    reference=references.backward,
    workloads=SMALL + TOKENS + PIXELS,
    arguments=_backward_arguments,
    sample=references.corners,
    condition=references.make_labels,
    verify=references.backward_fault,
)
