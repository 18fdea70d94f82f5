"""What a model's attention layer calls. Each argument is applied, known to be harmless, or refused."""

import math
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.integrations.huggingface import arguments, documents, fallback, models
from kgen.integrations.huggingface.lazy_mask import LazyCausalMask, LazyMask, narrowed
from kgen.integrations.huggingface.packing import Packing


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    seq_idx: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, length, size] to [batch, length, heads, size].

    Args:
        s_aux: Each head's sink: a score that joins the softmax and has no value.
        sinks: The same, for each head or as [batch, heads, queries, 1].
        indices: The keys that each query may see, as [batch, queries, count]. A negative one is none.
    """
    for name, given in others.items():
        if given is not None and not arguments.is_harmless(name, given):
            raise models.refusal(models.name_of(module), f"passes `{name}` to its attention, which kgen does not know")
    if output_attentions:
        raise ValueError('kgen never holds the attention weights: output_attentions needs attn_implementation="eager"')

    mask, is_causal = _mask_and_causality(module, query, key, attention_mask, is_causal)
    if query.shape[-2] > 1 and not documents.are_apart(attention_mask):
        # An indexer makes a mask of its own, which may know nothing of the positions.
        is_read = indices is None and documents.has_read_positions(module, query, attention_mask, is_causal)
        marks = Packing(None if is_read else position_ids, cu_seq_lens_q, seq_idx)
        mask = documents.kept_apart(module, query, key, mask, is_causal, marks, cu_seq_lens_k, indices is not None)
    if indices is not None:
        mask = narrowed(mask, _selected(module, indices, query, key))
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype, torch.float32):
        mask = mask.float()
    if s_aux is not None or sinks is not None:
        sinks = _sinks(module, [one for one in (s_aux, sinks) if one is not None], query)
    if dropout and not getattr(module, "training", True):
        dropout = 0.0

    if obstacle := fallback.obstacle(query, value):
        fallback.warn_once(models.type_of(module) or type(module).__name__, obstacle)
        out = fallback.attention(query, key, value, mask, dropout, is_causal, scaling, softcap, sinks)
    else:
        out, lse = kgen.attention(
            query, key, value, mask, dropout, is_causal, scaling, True, softcap=softcap, return_lse=True
        )
        if sinks is not None:
            out = (out * (lse[..., None] - sinks).sigmoid()).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _mask_and_causality(
    module: Any, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool | None
) -> tuple[Tensor | None, bool]:
    queries, keys = query.shape[-2], key.shape[-2]
    if isinstance(mask, LazyMask):
        return None, isinstance(mask, LazyCausalMask)
    if mask is not None:  # it has causality in it, whatever the layer says
        if not isinstance(mask, Tensor):
            raise models.refusal(models.name_of(module), f"has a {type(mask).__name__} for a mask")
        return mask[..., :keys], False
    if queries == 1:  # it sees the whole cache
        return None, False
    if is_causal is None:
        is_causal = models.is_causal_with_no_mask(module)
    if is_causal and queries != keys:
        cause = f"has {queries} causal queries for {keys} keys, and no mask to say how they line up"
        raise models.refusal(models.name_of(module), cause)
    return None, bool(is_causal)


def _selected(module: Any, indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    keys = key.shape[-2]
    if indices.is_floating_point() or indices.shape[:-1] != (query.shape[0], query.shape[-2]):
        raise models.refusal(models.name_of(module), "passes `indices` that are not [batch, queries, count]")
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = places.new_zeros(*places.shape[:-1], keys + 1, dtype=torch.bool).scatter(-1, places, True)
    return chosen[:, None, :, :keys]


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def _sinks(module: Any, given: list[Tensor], query: Tensor) -> Tensor:
    """They broadcast to [batch, heads, queries, 1]."""
    sinks = given[0]
    if len(given) == 1 and sinks.shape == query.shape[1:2]:
        return sinks[:, None, None]
    if len(given) == 1 and sinks.ndim == 4 and sinks.shape[-1] == 1:
        return sinks
    raise models.refusal(models.name_of(module), "passes sinks that are not one for each head, or for each query")
