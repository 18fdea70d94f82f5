"""The inputs that `kgen tune` prepares for and `kgen bench` measures.

A shape is (tokens, heads, key heads, the longest sequence, head size). With a `page_size`, it starts with the number of
sequences that decode.
"""

from typing import Any

import torch

from kgen.autotune import Buffer, Workload
from kgen.ops.arguments import count
from kgen.ops.caches import FLOAT8
from kgen.ops.varlen_attention.synthetic import SCALE, cache_lengths, documents_in
from kgen.strides import ceil_div

CAUSAL = {"is_causal": True}
DECODING = CAUSAL | {"page_size": 16}


def _in_bf16(*cases: tuple[tuple[int, ...], dict[str, Any]]) -> list[Workload]:
    return [Workload(shape, torch.bfloat16, options=options) for shape, options in cases]


PACKED = _in_bf16(
    ((20, 2, 1, 9, 16), CAUSAL),  # small enough for the interpreter
    ((32768, 32, 8, 8192, 128), CAUSAL),
    ((16384, 32, 8, 2048, 64), CAUSAL),
    ((65536, 12, 12, 512, 64), {}),
)
PAGED = _in_bf16(
    ((64, 32, 8, 8192, 128), DECODING),
    ((256, 32, 8, 2048, 128), DECODING),
    ((8, 64, 8, 65536, 64), DECODING),
    ((64, 32, 8, 8192, 128), DECODING | {"float8": True}),
    ((64, 32, 8, 8192, 128), DECODING | {"chunk": 2048}),
)

_EVERYTHING = {"window": (40, 2), "softcap": 9.0, "dropout_p": 0.1, "sinks": True}
PACKED_EDGE_CASES = [
    Workload((150, 2, 1, 90, 64), torch.bfloat16, options=CAUSAL),
    Workload((131, 3, 1, 77, 104), torch.float16, options=_EVERYTHING),
    Workload((45, 2, 2, 37, 19), torch.float32),
]
PAGED_EDGE_CASES = [
    Workload((2, 3, 1, 601, 40), torch.float16, options={"page_size": 48, "sinks": True}),
    Workload((2, 2, 1, 230, 64), torch.bfloat16, options=DECODING | {"chunk": 70, "window": (99, 0)}),
]


def _sizes(workload: Workload) -> tuple[int, ...]:
    if len(workload.shape) != 5 or workload.dim != -1 or not workload.shape[3]:
        raise ValueError(
            "varlen_attention takes no dim, and a shape of tokens x heads x key heads x longest sequence x head size, "
            f"not {workload}"
        )
    return workload.shape


def packed(workload: Workload) -> dict[str, Any]:
    """The arguments that describe the batch."""
    tokens, heads, kv_heads, longest, size = _sizes(workload)
    offsets = (documents_in(tokens, longest) + 1,)
    return {
        "query": Buffer((tokens, heads, size), workload.dtype),
        **{name: Buffer((tokens, kv_heads, size), workload.dtype) for name in ("key", "value")},
        **{name: Buffer(offsets, torch.int32) for name in ("query_offsets", "key_offsets")},
        "lengths": None,
        "most_queries": longest,
        "most_keys": longest,
    }


def paged(workload: Workload, page_size: int, chunk: int, float8: bool) -> dict[str, Any]:
    decoding, heads, kv_heads, longest, size = _sizes(workload)
    page_size, sequences = max(count("page_size", page_size), 1), decoding + bool(count("chunk", chunk))
    pages = sum(ceil_div(length, page_size) for length in [*cache_lengths(decoding, longest), min(3 * chunk, longest)])
    cache = (pages, page_size, kv_heads, size), FLOAT8 if float8 else workload.dtype
    return {
        "query": Buffer((decoding + chunk, heads, size), workload.dtype),
        **{name: Buffer(*cache) for name in ("key", "value")},
        "query_offsets": Buffer((sequences + 1,), torch.int32),
        "key_offsets": None,
        "lengths": Buffer((sequences,), torch.int32),
        "most_queries": max(chunk, 1),
        "most_keys": longest,
        "table": Buffer((sequences, ceil_div(longest, page_size)), torch.int32),
        **dict.fromkeys(("k_scale", "v_scale"), SCALE if float8 else 1.0),
    }
