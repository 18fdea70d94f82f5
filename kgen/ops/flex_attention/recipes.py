"""Common score and mask functions, as users write them. `kgen tune` and `kgen bench` know them by name.

Each takes the scores' [batch, heads, queries, keys] and a device, and gives a score_mod and a mask_mod.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from kgen.ops.varlen_attention.synthetic import document_lengths, documents_in

Mods = tuple[Any, Any]


def _causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return q_idx >= kv_idx


def causal(shape: Sequence[int], device: torch.device) -> Mods:
    return None, _causal


def alibi(shape: Sequence[int], device: torch.device) -> Mods:
    slopes = torch.exp2(torch.arange(1, shape[1] + 1, device=device) * (-8 / shape[1]))

    def alibi(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + slopes[h] * (kv_idx - q_idx)

    return alibi, _causal


def documents(shape: Sequence[int], device: torch.device, longest: int = 4096) -> Mods:
    tokens = max(shape[2:])
    lengths = torch.tensor([*islice(document_lengths(longest), documents_in(tokens, longest))], device="cpu")
    ids = torch.repeat_interleave(lengths)[:tokens].to(device)

    def documents(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (ids[q_idx] == ids[kv_idx]) & (q_idx >= kv_idx)

    return None, documents


def prefix(shape: Sequence[int], device: torch.device, length: int = 2000) -> Mods:
    def prefix(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_idx >= kv_idx) | (kv_idx < length)

    return None, prefix


def neighbourhood(shape: Sequence[int], device: torch.device, width: int = 128, radius: int = 6) -> Mods:
    def neighbourhood(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        rows_apart, columns_apart = q_idx // width - kv_idx // width, q_idx % width - kv_idx % width
        return (rows_apart.abs() <= radius) & (columns_apart.abs() <= radius)

    return None, neighbourhood


def table(shape: Sequence[int], device: torch.device, radius: int = 128) -> Mods:
    biases = torch.randn(shape[1], 2 * radius + 1, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def table(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + biases[h, (kv_idx - q_idx).clamp(-radius, radius) + radius]

    return table, None


RECIPES: dict[str, Callable[..., Mods]] = {
    one.__name__: one for one in (causal, alibi, documents, prefix, neighbourhood, table)
}
