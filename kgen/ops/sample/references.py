"""Sampling by sorting, in torch, for CPU tensors and for checking candidates."""

import math
import random
from typing import Any

import torch
from torch import Tensor


def kept_weights(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any = 0.0) -> Tensor:
    """In float64, of the kept tokens; the others get 0."""
    heat, k, p, least_weight = (
        torch.as_tensor(option, dtype=torch.float64, device=logits.device).reshape((-1, 1)[: logits.ndim])
        for option in (temperature, top_k, top_p, min_p)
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
    is_kept = (z >= least) & ~(weigh(z) < least_weight.clamp(max=1))
    return torch.where(is_greedy, rank == z.argmax(-1, keepdim=True), weigh(z).where(is_kept, 0))


def variates(weights: Tensor, seed: Tensor, offsets: Tensor | None) -> Tensor:
    """An exponential variate for each weight. With `offsets`, a row's depend only on its own seed and offset."""
    found, generator = torch.empty_like(weights), torch.Generator(weights.device)
    if offsets is None:
        return found.exponential_(generator=generator.manual_seed(int(seed)))
    rows = found.view(-1, found.shape[-1])
    for row, *pair in zip(rows, *(one.expand(len(rows)).tolist() for one in (seed, offsets)), strict=True):
        row.exponential_(generator=generator.manual_seed(random.Random(str(pair)).getrandbits(63)))
    return found
