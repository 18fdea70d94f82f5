"""The inputs that `kgen tune` prepares for and `kgen bench` measures.

A shape is (batch, heads, key heads, queries, keys, head size), or (batch, heads, length, head size) for short.
"""

from dataclasses import replace
from functools import wraps
from typing import Any

import torch

from kgen.autotune import Buffer, Workload
from kgen.ops.arguments import flag
from kgen.ops.attention import problems
from kgen.ops.attention.options import gather_options
from kgen.ops.attention.shapes import arrange

CAUSAL = {"is_causal": True}
Case = tuple[tuple[int, ...], dict[str, Any]]

# Small enough for the interpreter.
SMALL: list[Case] = [((1, 2, 1, 20, 20, 16), CAUSAL)]
PREFILL: list[Case] = [
    ((1, 32, 8, 16384, 16384, 128), CAUSAL),  # Llama 3 8B
    ((4, 32, 8, 4096, 4096, 128), CAUSAL),
    ((4, 16, 16, 4096, 4096, 128), {}),
    ((4, 32, 32, 4096, 4096, 64), {}),
    ((16, 12, 12, 1024, 1024, 64), CAUSAL),  # GPT-2
    ((128, 12, 12, 197, 197, 64), {}),  # ViT-B
]
BEYOND_SDPA: list[Case] = [
    ((1, 32, 8, 8192, 8192, 128), CAUSAL | {"window": (1023, 0)}),
    ((4, 32, 8, 4096, 4096, 128), CAUSAL | {"softcap": 50.0}),
]
DECODING: list[Case] = [((1, 32, 8, 1, 32768, 128), {}), ((32, 32, 8, 1, 4096, 128), {})]
STATIC_CACHE: list[Case] = [
    ((1, 32, 8, 1, 2048, 128), {"mask": "additive"}),
    ((1, 32, 8, 128, 2048, 128), {"mask": "additive"}),
]


def _in_halves(cases: list[Case]) -> list[Workload]:
    halves = torch.bfloat16, torch.float16
    return [Workload(shape, dtype, options=options) for dtype in halves for shape, options in cases]


FORWARD = _in_halves(SMALL + PREFILL + BEYOND_SDPA + DECODING + STATIC_CACHE)
BACKWARD = _in_halves(SMALL + PREFILL + BEYOND_SDPA)


def forward_arguments(
    workload: Workload,
    *,
    is_causal: bool = False,
    causal_align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    mask: str | None = None,
    mask_per_key: bool = False,
    kv_lengths: bool = False,
) -> tuple[Any, ...]:
    """`mask` is "additive" or "boolean", and is shared by the heads. `mask_per_key` has the queries share it too."""
    shape, dtype = workload.shape, workload.dtype
    if len(shape) not in (4, 6) or workload.dim != -1:
        raise ValueError(
            "attention takes no dim, and a shape of batch x heads x length x head size, or of "
            f"batch x heads x key heads x queries x keys x head size, not {workload}"
        )
    if mask not in (None, "additive", "boolean"):
        raise ValueError(f"mask must be additive or boolean, not {mask!r}")
    if flag("mask_per_key", mask_per_key) and mask is None:
        raise ValueError("mask_per_key needs a mask, additive or boolean")
    batch, heads, kv_heads, queries, keys, size = (
        shape if len(shape) == 6 else (shape[dim] for dim in (0, 1, 1, 2, 2, 3))
    )
    query, key = (batch, heads, queries, size), (batch, kv_heads, keys, size)
    arrange(query, key, key, None, None, True)
    options = gather_options(dropout_p, is_causal, None, causal_align, window, softcap, tf32=False)
    mask_strides = (keys, keys, 0, 1) if mask_per_key else None
    return (
        *(Buffer(shape, dtype) for shape in (query, key, key)),
        mask and Buffer((batch, 1, queries, keys), dtype if mask == "additive" else torch.bool, strides=mask_strides),
        Buffer((batch,), torch.int32) if flag("kv_lengths", kv_lengths) else None,
        Buffer((), torch.int64) if options.dropout_p else None,
        options,
    )


@wraps(forward_arguments, assigned=())
def backward_arguments(workload: Workload, **options: Any) -> tuple[Any, ...]:
    inputs = forward_arguments(workload, **options)
    out, lse, *rest = problems.forward(*inputs).outputs
    return (*inputs, replace(out), None, out, lse, rest[0] if rest else None, False)
