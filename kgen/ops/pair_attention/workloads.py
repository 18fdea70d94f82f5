"""The inputs that `kgen tune` prepares for and `kgen bench` measures.

A shape is (batch, rows, heads, queries, keys, head size), or (rows, heads, length, head size) for short.
"""

from dataclasses import replace
from functools import wraps
from typing import Any

import torch

from kgen.autotune import Buffer, Workload
from kgen.ops.arguments import choice, flag
from kgen.ops.attention.options import Options
from kgen.ops.pair_attention import problems

# Small enough for the interpreter.
SMALL = [(2, 1, 20, 8)]
EVOFORMER = [
    (1024, 8, 256, 8),  # the extra MSA stack
    (128, 8, 256, 32),  # MSA rows
    (384, 4, 384, 32),  # triangles
    (768, 4, 768, 32),
]
RAGGED = [(389, 4, 389, 32)]
LONG = [(2048, 4, 2048, 32)]

FORWARD = [Workload(shape, torch.bfloat16) for shape in SMALL + EVOFORMER + RAGGED]
BACKWARD = [*FORWARD, *(Workload(shape, torch.bfloat16) for shape in LONG)]


def forward_arguments(
    workload: Workload, *, bias: str = "native", mask: str = "boolean", gate: bool = False
) -> tuple[Any, ...]:
    """`bias` is "native" (the query's dtype), "fp32" or "absent". `mask` is "boolean", "additive" or "absent"."""
    shape, dtype = workload.shape, workload.dtype
    if len(shape) not in (4, 6) or workload.dim != -1:
        raise ValueError(
            "pair_attention takes no dim, and a shape of rows x heads x length x head size, or of "
            f"batch x rows x heads x queries x keys x head size, not {workload}"
        )
    batch, rows, heads, queries, keys, size = shape if len(shape) == 6 else (1, *shape[:3], *shape[2:])
    bias_dtype = choice("bias", bias, {"native": dtype, "fp32": torch.float32, "absent": None})
    mask_dtype = choice("mask", mask, {"boolean": torch.bool, "additive": dtype, "absent": None})
    query, key = Buffer((batch, rows, heads, queries, size), dtype), Buffer((batch, rows, heads, keys, size), dtype)
    return (
        query,
        key,
        replace(key),
        bias_dtype and Buffer((batch, 1, heads, queries, keys), bias_dtype),
        mask_dtype and Buffer((batch, rows, 1, 1, keys), mask_dtype),
        replace(query) if flag("gate", gate) else None,
        Options(),
    )


@wraps(forward_arguments, assigned=())
def backward_arguments(workload: Workload, **options: Any) -> tuple[Any, ...]:
    inputs = forward_arguments(workload, **options)
    out, lse, rest = problems.forward(*inputs).outputs
    return (*inputs, replace(out), out, lse, rest, inputs[3] is not None)
