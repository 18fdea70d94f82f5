"""What a model's attention layer calls. Each argument is applied, known to be harmless, or refused."""

from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.integrations.huggingface import arguments, batching, documents, fallback, models
from kgen.integrations.huggingface.lazy_mask import LazyMask, is_unchanged, narrowed, values_of
from kgen.integrations.huggingface.packing import Packing
from kgen.integrations.huggingface.structure import Structure
from kgen.ops.attention.options import LONGEST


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
    paged = batching.take_arguments(others)
    for name, given in others.items():
        if given is not None and not arguments.is_harmless(name, given):
            raise models.refusal(models.name_of(module), f"passes `{name}` to its attention, which kgen does not know")
    if output_attentions:
        raise ValueError('kgen never holds the attention weights: output_attentions needs attn_implementation="eager"')
    if s_aux is not None or sinks is not None:
        sinks = _sinks(module, [one for one in (s_aux, sinks) if one is not None], query)
    if dropout and not getattr(module, "training", True):
        dropout = 0.0
    obstacle, has_query_sinks = fallback.obstacle(query, value), sinks is not None and sinks.ndim > 1
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "sinks": sinks}
    if paged is not None:
        unusable = {"a mask": attention_mask, "`position_bias`": position_bias, "`indices`": indices}
        causes = [name for name, given in unusable.items() if given is not None]
        if cause := obstacle or ("a sink for each query" if has_query_sinks else " and ".join(causes)):
            raise batching.refusal(module, f"has {cause}")
        requests = batching.requests(module, key, value, cu_seq_lens_k, others.get("sliding_window"), paged)
        return _over_requests(query, cu_seq_lens_q, requests, options), None

    mask, structure = _mask_and_structure(module, query, key, attention_mask, is_causal)
    unnarrowed, is_causal = mask, structure.is_plain() and structure.right == 0
    if query.shape[-2] > 1 and not documents.are_apart(attention_mask):
        # An indexer makes a mask of its own, which may know nothing of the positions.
        is_read = indices is None and documents.has_read_positions(module, query, attention_mask, is_causal)
        marks = Packing(None if is_read else position_ids, cu_seq_lens_q, seq_idx)
        mask = documents.kept_apart(module, query, key, mask, is_causal, marks, cu_seq_lens_k, indices is not None)
    if indices is not None:
        mask = narrowed(mask, _selected(module, indices, query, key))
    if structure.offsets is not None:
        fits = key.shape[:2] == value.shape[:2] and query.shape[0] == key.shape[0]
        if fits and mask is None and position_bias is None and not has_query_sinks and not obstacle:
            return _over_documents(query, key, value, structure, options), None
    needs_values = structure.offsets is not None or (obstacle is not None and not structure.is_plain())
    if needs_values and isinstance(attention_mask, LazyMask):
        dense = values_of(attention_mask)
        mask, structure = dense if mask is unnarrowed else _combined(dense, mask), Structure()
    if position_bias is not None:
        mask = _combined(mask, position_bias)
    if mask is not None and mask.dtype not in (torch.bool, query.dtype, torch.float32):
        mask = mask.float()

    if obstacle:
        fallback.warn_once(models.type_of(module) or type(module).__name__, obstacle)
        out = fallback.attention(query, key, value, mask, dropout, structure.right == 0, scaling, softcap, sinks)
    else:
        out = _over_rows(query, key, value, mask, structure, **options)
    return out.transpose(1, 2).contiguous(), None


def attend_paged(module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """transformers makes no mask for this name, so any other use would lose the padding."""
    if kwargs.get("write_index") is None:
        raise ValueError(f'"{batching.PAGED}" is only for continuous batching: use attn_implementation="kgen"')
    return attend(module, *args, **kwargs)


def _over_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    structure: Structure,
    dropout_p: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    by_query = sinks if sinks is not None and sinks.ndim > 1 else None
    out, lse = kgen.attention(
        *(query, key, value, mask, dropout_p, structure.right == 0, scale, True),
        causal_align="bottom_right" if structure.bottom_right else "top_left",
        window=structure.window(),
        softcap=softcap,
        kv_lengths=structure.lengths,
        return_lse=True,
        sinks=sinks if by_query is None else None,
    )
    return out if by_query is None else (out * (lse[..., None] - by_query).sigmoid()).to(out.dtype)


def _over_documents(query: Tensor, key: Tensor, value: Tensor, structure: Any, options: dict[str, Any]) -> Tensor:
    batch, _, length, _ = query.shape
    query, key, value = [one.transpose(1, 2).flatten(0, 1) for one in (query, key, value)]
    options = options | {"is_causal": structure.right == 0, "window": structure.window()}
    most = LONGEST if torch.compiler.is_compiling() else length  # or each length would need a graph
    out = kgen.varlen_attention(query, key, value, structure.offsets, structure.offsets, most, most, **options)
    return out.unflatten(0, (batch, length))


def _over_requests(query: Tensor, offsets: Any, requests: batching.Requests, options: dict[str, Any]) -> Tensor:
    query, (key, value, key_offsets, window, most_queries) = query[0].transpose(0, 1), requests
    most = most_queries, key.shape[0]  # the total bounds every request's keys, in each replay of a CUDA graph too
    options = options | {"is_causal": True, "window": window}
    return kgen.varlen_attention(query, key, value, offsets, key_offsets, *most, **options)[None]


def _mask_and_structure(
    module: Any, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool | None
) -> tuple[Tensor | None, Structure]:
    queries, keys = query.shape[-2], key.shape[-2]
    if isinstance(mask, LazyMask):
        if is_unchanged(mask) and (mask.structure.is_plain() or mask.shape == (query.shape[0], 1, queries, keys)):
            return mask.structure.padding, mask.structure
        mask = values_of(mask)
    if mask is not None:  # it has causality in it, whatever the layer says
        if not isinstance(mask, Tensor):
            raise models.refusal(models.name_of(module), f"has a {type(mask).__name__} for a mask")
        return mask[..., :keys], Structure()
    if queries == 1:  # it sees the whole cache
        return None, Structure()
    if is_causal is None:
        is_causal = models.is_causal_with_no_mask(module)
    if is_causal and queries != keys:
        cause = f"has {queries} causal queries for {keys} keys, and no mask to say how they line up"
        raise models.refusal(models.name_of(module), cause)
    return None, Structure(right=0 if is_causal else None)


def _selected(module: Any, indices: Tensor, query: Tensor, key: Tensor) -> Tensor:
    keys = key.shape[-2]
    if indices.is_floating_point() or indices.shape[:-1] != (query.shape[0], query.shape[-2]):
        raise models.refusal(models.name_of(module), "passes `indices` that are not [batch, queries, count]")
    places = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = places.new_zeros(*places.shape[:-1], keys + 1, dtype=torch.bool).scatter(-1, places, True)
    return chosen[:, None, :, :keys]


def _combined(mask: Tensor | None, other: Any) -> Tensor:
    """Either may be boolean or additive."""
    if mask is None or other.dtype == torch.bool:
        return narrowed(mask, other)
    return narrowed(other, mask) if mask.dtype == torch.bool else other + mask


def _sinks(module: Any, given: list[Tensor], query: Tensor) -> Tensor:
    """[heads], or what broadcasts to [batch, heads, queries, 1]."""
    sinks = given[0]
    if len(given) == 1 and sinks.shape == query.shape[1:2]:
        return sinks
    if len(given) == 1 and sinks.ndim == 4 and sinks.shape[-1] == 1:
        return sinks
    raise models.refusal(models.name_of(module), "passes sinks that are not one for each head, or for each query")
