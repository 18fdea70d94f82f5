"""The mask that a model makes once in each forward pass, and gives to its layers."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from kgen.integrations.huggingface import hooks, models, packing, patterns
from kgen.integrations.huggingface.lazy_mask import LazyMask, additive
from kgen.integrations.huggingface.structure import Structure


def make_mask(
    batch_size: int, q_length: int, kv_length: int, *, config: Any = None, dtype: Any = torch.float32, **options: Any
) -> Tensor | None:
    """It is None only if every query sees every key."""
    if config is not None and models.has_own_attention(config.model_type):
        raise models.refusal(config.model_type, "has its own attention")
    is_boolean = config is None or models.takes_boolean_masks(type(config))
    is_causal = "allow_is_bidirectional_skip" not in options or options.get("allow_is_causal_skip", True)
    shape, dtype = (batch_size, 1, q_length, kv_length), torch.bool if is_boolean else dtype
    documents = None
    if (running := hooks.running()) is not None:
        running.has_made_a_mask = True
        is_self_attention = is_causal or (q_length == kv_length and not running.has_encoder)
        if q_length > 1 and is_self_attention:
            documents = _documents(running.packing, batch_size, q_length, options)

    structure = _structure(shape, dtype, documents, running is not None, options)
    if structure is None:
        if (mask := _dense(shape, dtype, documents, options)) is not None:
            return mask
        structure = Structure(right=0 if is_causal and q_length > 1 else None, has_read_positions=running is not None)
    if structure.is_plain() and structure.right is None and _may_be_none(is_causal, kv_length, options):
        if is_causal:  # a lone query sees every key, but a model written for "eager" expects a mask
            if is_boolean and q_length == 1:
                return None
        # "eager" gives None too. A layer that wrongly calls itself causal would take that at its word.
        elif q_length == 1 or running is None or not models.has_causal_layers(running.model):
            return None
    return LazyMask.of(structure, shape, dtype, options.get("device", "cpu"))


def _may_be_none(is_causal: bool, keys: int, options: dict[str, Any]) -> bool:
    """A model that goes on to read its mask says so."""
    may_skip = options.get("allow_is_causal_skip", True) if is_causal else options["allow_is_bidirectional_skip"]
    return may_skip and (options.get("local_size") is None or keys < options["local_size"])


def _documents(marks: packing.Packing, batch: int, queries: int, options: dict[str, Any]) -> Tensor | None:
    if all(one is None for one in marks):
        return None
    device, padding = options.get("device", "cpu"), options.get("attention_mask")
    is_token = None
    if padding is not None and padding.ndim == 2:
        places = (torch.arange(queries, device=device) + options.get("q_offset", 0)).clamp(max=padding.shape[1] - 1)
        is_token = padding[:, places].bool()
    documents = marks.documents(batch, queries, is_token)
    return None if documents is None else documents.to(device)


def _structure(
    shape: Any, dtype: torch.dtype, documents: Tensor | None, has_read_positions: bool, options: dict[str, Any]
) -> Structure | None:
    """None for a mask that has to be dense."""
    batch, _, queries, keys = shape
    pattern = patterns.pattern_of(options.get("mask_function", masking_utils.causal_mask_function))
    if pattern is None or not _can_be_lazy() or not queries or not keys:
        return None
    if options.get("attention_mask") is not None and options["attention_mask"].ndim != 2:
        return None
    # Only transformers' own groups are known to be unbroken runs. A model's come with `use_vmap`.
    if pattern.needs_groups if pattern.groups is None else options.get("use_vmap", False):
        return None
    left, right = pattern.left, pattern.right
    shift = options.get("q_offset", 0) - options.get("kv_offset", 0)  # the first query's diagonal
    is_fixed, is_packed = not isinstance(shift, Tensor), documents is not None or pattern.groups is not None
    if is_packed and not (is_fixed and shift == 0 and queries == keys):
        return None

    bottom_right, lengths = False, None
    if left is not None or right is not None:
        if is_fixed and shift + queries == keys:
            bottom_right, right = queries != keys, None if queries == 1 else right
        elif not is_fixed or shift != 0:
            if right != 0 or (is_fixed and not 0 < shift < keys - queries):
                return None
            # A new tensor, since the cache counts on in place while the layers run.
            lengths = torch.full((batch,), queries, dtype=torch.int32, device=options.get("device", "cpu")) + shift
            bottom_right = True
        if left is not None and left >= max(queries, keys) - 1:
            left = None
        bottom_right = bottom_right and (left is not None or right is not None)

    is_token = _unpadded_keys(batch, queries, keys, shift + queries if right == 0 else keys, options)
    if is_packed:
        numberings = [one for one in (documents, pattern.groups) if one is not None]
        if (offsets := packing.offsets_of(numberings, is_token)) is None:
            return None
        return Structure(left, right, False, None, None, offsets, has_read_positions, documents is not None)
    padding = None if is_token is None else is_token[:, None, None]
    if padding is not None and dtype != torch.bool and left is None and right is None:
        padding = additive(padding, dtype)  # as in "eager", a row of nothing but padding then averages its values
    return Structure(left, right, bottom_right, lengths, padding, None, has_read_positions)


def _can_be_lazy() -> bool:
    """Only Dynamo follows a subclass of Tensor. Other tracers need the real thing."""
    if _is_exporting():
        return False
    return torch.compiler.is_compiling() or (not torch.jit.is_tracing() and type(torch.empty(0)) is Tensor)


@torch.compiler.assume_constant_result  # traced, torch 2.11 answers True for `torch.compile` too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _unpadded_keys(batch: int, queries: int, keys: int, in_reach: Any, options: dict[str, Any]) -> Tensor | None:
    """[batch, keys], or None if there is no padding among the first `in_reach`."""
    if (given := options.get("attention_mask")) is None:
        return None
    first = options.get("kv_offset", 0)
    is_token = given[:batch, first : first + keys].bool()
    # It makes a copy, so the caller may write into its own mask before the backward pass.
    is_token = torch.cat([is_token, is_token.new_zeros(is_token.shape[0], keys - is_token.shape[1])], 1)
    is_static_step = queries == 1 and not options.get("allow_is_causal_skip", True)
    if not packing.can_read(is_token) or (is_static_step and "allow_is_bidirectional_skip" not in options):
        return is_token  # steps on a static cache never wait, and all fit one graph
    return None if (is_token | (torch.arange(keys, device=is_token.device) >= in_reach)).all() else is_token


def _dense(shape: Any, dtype: torch.dtype, documents: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    """None where "sdpa" needs no mask."""
    batch, _, queries, keys = shape
    if documents is not None:
        options = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: Any = masking_utils.sdpa_mask(batch_size=batch, q_length=queries, kv_length=keys, **options)
    if mask is None:
        return None
    if documents is not None:
        # What is in the cache already goes with the first document.
        places = torch.arange(keys, device=documents.device) + options.get("kv_offset", 0) - options.get("q_offset", 0)
        mask = mask & packing.same_document(documents, documents[:, places.clamp(0, queries - 1)])
    mask = mask if dtype == torch.bool else additive(mask, dtype)
    if documents is not None and not torch.compiler.is_compiling():
        mask.separates_documents = True  # so that each layer need not make, and keep, a mask of its own
    return mask
