"""Attention in torch, for a layer that kgen's kernels cannot run."""

import math
import warnings

import torch
from torch import Tensor
from torch.nn import functional

from kgen.integrations.huggingface.lazy_mask import lower_triangle, narrowed
from kgen.ops.attention.problems import LARGEST_HEADS
from kgen.runtime import compat

_warned: set[tuple[str, str]] = set()


def obstacle(query: Tensor, value: Tensor) -> str | None:
    if query.dtype not in LARGEST_HEADS:
        return str(query.dtype)
    if query.shape[-1] > (largest := LARGEST_HEADS[query.dtype]) or value.shape[-1] > largest:
        return f"heads larger than {largest} in {query.dtype}"
    if not torch.compiler.is_compiling() and compat.in_func_transform():
        return "the tensors of a torch.func transform"
    if query.is_cuda:
        return "tensors on an AMD GPU" if torch.version.hip else None
    return None if query.is_cpu or query.is_meta else f"tensors on {query.device.type}"


@torch.compiler.assume_constant_result  # Dynamo cannot trace a warning, so it gives this one as it traces
def warn_once(model: str, cause: str) -> bool:
    if (model, cause) not in _warned:
        _warned.add((model, cause))
        warnings.warn(f"kgen's attention does not take {cause}, so torch runs those layers of {model}", stacklevel=2)
    return True


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    # SDPA's memory-efficient kernel takes large heads, but not grouped ones.
    heads = query.shape[1]
    key, value = (
        one if one.shape[1] == heads else one.repeat_interleave(heads // one.shape[1], 1) for one in (key, value)
    )
    is_plain = softcap is None and sinks is None and (mask is None or mask.dtype in (torch.bool, query.dtype))
    if is_plain and mask is None:
        return functional.scaled_dot_product_attention(query, key, value, None, dropout, is_causal, scale=scale)
    if is_causal:
        mask = narrowed(mask, lower_triangle(query.shape[-2], key.shape[-2], query.device))
    if is_plain:
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)

    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    if sinks is not None and sinks.ndim == 1:
        sinks = sinks[:, None, None]
    # With no sink, one that takes all the weight of a query with no keys, and none of any other's.
    sinks = scores.new_zeros(()).where(scores.isneginf().all(-1, keepdim=True), -math.inf) if sinks is None else sinks
    weights = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return functional.dropout(weights, dropout).to(value.dtype) @ value
