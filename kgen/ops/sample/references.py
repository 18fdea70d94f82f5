"""Sampling by sorting, in torch, for CPU tensors and for checking candidates."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.buffer import memory_of
from kgen.ops.rows.corners import corners_of

# A kernel's float32 sums may put the edge of top-p this much further out.
P_ROUNDING = 1e-5
SPREAD = 3.0
"""The standard deviation of typical logits."""


def weights(logits: Tensor, temperature: Any, top_k: Any, top_p: Any) -> Tensor:
    """In float64, of the kept tokens; the others get 0."""
    heat, k, p = (
        torch.as_tensor(option, dtype=torch.float64, device=logits.device).reshape((-1, 1)[: logits.ndim])
        for option in (temperature, top_k, top_p)
    )
    z = logits.detach().double().nan_to_num(-math.inf, math.inf, -math.inf)
    row_max, falling = z.amax(-1, keepdim=True), z.sort(descending=True).values
    rank = torch.arange(z.shape[-1], device=z.device)

    def weigh(values: Tensor) -> Tensor:
        return torch.where(values == row_max, 0, (values - row_max) / heat).exp().where(values > -math.inf, 0)

    kth = falling.where((rank < k) | (k <= 0), math.inf).amin(-1, keepdim=True)
    masses = weigh(falling).where(falling >= kth, 0)
    within = (masses.cumsum(-1) - masses <= p.clamp(min=0) * masses.sum(-1, keepdim=True)) | ~(p < 1)
    least = falling.where(within & (falling >= kth), math.inf).amin(-1, keepdim=True)
    is_greedy = ~(heat > 0) | (row_max == -math.inf)
    return torch.where(is_greedy, rank == z.argmax(-1, keepdim=True), weigh(z).where(z >= least, 0))


def sample(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, seed: Tensor | None) -> Tensor:
    kept = weights(logits, temperature, top_k, top_p)
    if seed is not None and not seed.is_meta:
        kept /= torch.empty_like(kept).exponential_(generator=torch.Generator(seed.device).manual_seed(int(seed)))
    return kept.argmax(-1)


def make_typical(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
    memory_of(logits).mul_(SPREAD)
    for option, value in (temperature, 0.8), (top_k, 50), (top_p, 0.9):
        if isinstance(option, Tensor):
            memory_of(option).fill_(value)


def fault(args: Sequence[Any], outputs: Sequence[Tensor]) -> str | None:
    logits, (tokens,) = args[0], outputs
    if not 0 <= tokens.min() <= tokens.max() < logits.shape[-1]:
        return "it gives tokens outside the vocabulary"
    for corner in corners_of(logits.shape, [logits.ndim - 1]):
        rows, heat, k, p = (corner.cut(one) if isinstance(one, Tensor) and one.numel() > 1 else one for one in args[:4])
        wider = torch.as_tensor(p, dtype=torch.float64) + P_ROUNDING
        if not weights(rows, heat, k, wider).gather(-1, corner.cut(tokens)[..., None]).all():
            return "it draws tokens that are not kept"
        # Every token could be the likeliest by chance, but not by one of less than 1e-9.
        kept = weights(rows, heat, k, p)
        is_likeliest = kept.gather(-1, corner.cut(tokens)[..., None]) == 1
        if is_likeliest.all() and ((kept == 1).sum(-1) / kept.sum(-1)).log10().sum() < -9:
            return "it always draws the likeliest token"
    return None
