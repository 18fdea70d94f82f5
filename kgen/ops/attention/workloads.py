"""The inputs that `kgen tune` prepares for and `kgen bench` measures.

A shape is (batch, heads, key heads, queries, keys, head size), or (batch, heads, length, head size) for short.
"""

from typing import Any

import torch

from kgen.autotune import Buffer, Workload
from kgen.ops.arguments import choice
from kgen.ops.attention.shapes import arrange
from kgen.strides import contiguous_strides

CAUSAL, UNORDERED = {"is_causal": True}, {"deterministic": False}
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
    ((2, 16, 8, 4096, 4096, 256), CAUSAL),  # Gemma 2 9B
    ((4, 8, 8, 4096, 4096, 256), {}),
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
BACKWARD = _in_halves(SMALL + PREFILL + BEYOND_SDPA + [(shape, options | UNORDERED) for shape, options in PREFILL])
# Only measured. Among the workloads they would make fp32 one of a workload file's default dtypes.
FLOAT32 = [
    Workload((8, 12, 12, 1024, 1024, 64), torch.float32),
    Workload((2, 16, 16, 2048, 2048, 128), torch.float32, options=CAUSAL),
    Workload((2, 8, 8, 2048, 2048, 256), torch.float32),
]
WIDE = [Workload((2, 8, 4, 4096, 4096, 512), torch.bfloat16, options=CAUSAL)]  # Gemma 4

_EVERYTHING = {"window": (90, 2), "causal_align": "bottom_right", "softcap": 9.0, "dropout_p": 0.1, "kv_lengths": True}
_EVERYTHING["sinks"] = True
EDGE_CASES = [
    Workload((1, 2, 1, 70, 77, 64), torch.bfloat16, options=CAUSAL),
    Workload((2, 1, 1, 67, 45, 104), torch.float16, options={"mask": "additive", **_EVERYTHING}),
    Workload((2, 3, 1, 3, 601, 40), torch.float16, options={"mask": "boolean", "kv_lengths": True}),
    Workload((1, 2, 1, 37, 45, 19), torch.float32, options={"mask": "additive"}),
]


def shapes_of(workload: Workload) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The query's, and that of the key and the value."""
    shape = workload.shape
    if len(shape) not in (4, 6) or workload.dim != -1:
        raise ValueError(
            "attention takes no dim, and a shape of batch x heads x length x head size, or of "
            f"batch x heads x key heads x queries x keys x head size, not {workload}"
        )
    batch, heads, kv_heads, queries, keys, size = (
        shape if len(shape) == 6 else (shape[dim] for dim in (0, 1, 1, 2, 2, 3))
    )
    query, key = (batch, heads, queries, size), (batch, kv_heads, keys, size)
    arrange(query, key, key, enable_gqa=True)  # for its errors
    return query, key


def heads_of(shape: tuple[int, ...], dtype: torch.dtype, layout: str) -> Buffer:
    """`transposed` is [batch, tokens, heads, size] in memory, as a projection gives it."""
    if not choice("layout", layout, {"contiguous": False, "transposed": True}):
        return Buffer(shape, dtype)
    batch, heads, tokens, size = shape
    batch_stride, token_stride, head_stride, _ = contiguous_strides((batch, tokens, heads, size))
    return Buffer(shape, dtype, strides=(batch_stride, head_stride, token_stride, 1))
