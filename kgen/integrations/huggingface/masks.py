"""The mask that a model makes once in each forward pass, and gives to its layers."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from kgen.integrations.huggingface import hooks, models
from kgen.integrations.huggingface.lazy_mask import LazyCausalMask, LazyMask, additive
from kgen.integrations.huggingface.packing import Packing, same_document


def make_mask(
    batch_size: int, q_length: int, kv_length: int, *, config: Any = None, dtype: Any = torch.float32, **options: Any
) -> Tensor | None:
    """It is None only if every query sees every key."""
    if config is not None and models.has_own_attention(config.model_type):
        raise models.refusal(config.model_type, "has its own attention")
    is_boolean = config is None or models.takes_boolean_masks(type(config))
    is_causal = "allow_is_bidirectional_skip" not in options or options.get("allow_is_causal_skip", True)
    together = None
    if (running := hooks.running()) is not None:
        running.has_made_a_mask = True
        is_self_attention = is_causal or (q_length == kv_length and not running.has_encoder)
        if q_length > 1 and is_self_attention:
            together = _within_documents(running.packing, batch_size, q_length, kv_length, options)
    if together is not None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    mask: Any = sdpa_mask(batch_size=batch_size, q_length=q_length, kv_length=kv_length, **options)
    if mask is None:
        form = (batch_size, 1, q_length, kv_length), torch.bool if is_boolean else dtype, options.get("device", "cpu")
        if is_causal and q_length > 1:
            mask = LazyCausalMask.of(*form)
            if running is not None and not torch.compiler.is_compiling():
                mask.has_read_positions = True  # so that a checkpointed layer does not wait to read them again
            return mask
        if is_causal:  # a lone query sees every key, but a model written for "eager" expects a mask
            return None if is_boolean else LazyMask.of(*form)
        # "eager" gives None too. A layer that wrongly calls itself causal would take that at its word.
        is_ambiguous = q_length > 1 and running is not None and models.has_causal_layers(running.model)
        return LazyMask.of(*form) if is_ambiguous else None
    mask = mask if together is None else mask & together
    mask = mask if is_boolean else additive(mask, dtype)
    if together is not None and not torch.compiler.is_compiling():
        mask.separates_documents = True  # so that each layer need not make, and keep, a mask of its own
    return mask


def _within_documents(packing: Packing, batch: int, queries: int, keys: int, options: dict[str, Any]) -> Tensor | None:
    if all(one is None for one in packing):
        return None
    device, padding = options.get("device", "cpu"), options.get("attention_mask")
    first_query, first_key = options.get("q_offset", 0), options.get("kv_offset", 0)
    is_token = None
    if padding is not None and padding.ndim == 2:
        places = (torch.arange(queries, device=device) + first_query).clamp(max=padding.shape[1] - 1)
        is_token = padding[:, places].bool()
    if (documents := packing.documents(batch, queries, is_token)) is None:
        return None
    # What is in the cache already goes with the first document.
    places = (torch.arange(keys, device=device) + first_key - first_query).clamp(0, queries - 1)
    documents = documents.to(device)
    return same_document(documents, documents[:, places])
