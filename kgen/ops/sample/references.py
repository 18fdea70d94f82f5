"""Sampling by sorting, in torch, for CPU tensors and for checking candidates."""

import math
from typing import Any

import torch
from torch import Tensor


def kept_weights(logits: Tensor, temperature: Any, top_k: Any, top_p: Any) -> Tensor:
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
