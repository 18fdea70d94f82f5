"""Keeps packed documents apart in a layer whose mask has not seen to that."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from kgen.integrations.huggingface import hooks, models
from kgen.integrations.huggingface.lazy_mask import LazyMask, narrowed
from kgen.integrations.huggingface.packing import Packing, by_offsets, same_document


def are_apart(mask: Tensor | None) -> bool:
    if isinstance(mask, LazyMask):
        return mask.structure.separates_documents
    return not torch.compiler.is_compiling() and getattr(mask, "separates_documents", False)


def has_read_positions(module: Any, query: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Whether the mask was made in knowledge of `position_ids`. A checkpointed layer must get the same mask twice."""
    if not hooks.is_watched(type(getattr(module, "config", None))):
        return False
    if not is_causal or hooks.running() is not None or is_tracing(query):
        return True
    # If not, the layer is in a module of the user's own.
    return isinstance(mask, LazyMask) and mask.structure.has_read_positions


def kept_apart(
    module: Any,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    marks: Packing,
    key_offsets: Tensor | None,
    is_sparse: bool,
) -> Tensor | None:
    """The mask, narrowed by the marks that the model passed to this layer."""
    batch, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    if is_sparse or (marks.cu_seq_lens_q is None and marks.seq_idx is None):
        _refuse_unseen_packing(module, query)
    if (offsets := marks.cu_seq_lens_q) is not None:
        key_offsets = offsets if key_offsets is None else key_offsets
        together = same_document(by_offsets(offsets, batch, queries), by_offsets(key_offsets, batch, keys))
        if not (is_causal or getattr(module, "is_causal", False)):
            # A vision tower or cross-attention is handed the text's offsets too, and they do not fit it.
            together = together | (offsets[-1] != batch * queries) | (key_offsets[-1] != batch * keys)
        return narrowed(mask, together.to(query.device))
    if all(one is None for one in marks) or (queries != keys and not is_causal):
        return mask
    documents = marks.documents(batch, queries)
    if documents is not None and marks.seq_idx is None and mask is not None and mask.ndim == 4:
        documents = marks.documents(batch, queries, _is_token(mask, marks.position_ids, batch, queries))
    if documents is None:
        return mask
    together = same_document(documents, torch.nn.functional.pad(documents, (0, keys - queries)))
    return narrowed(mask, together.to(query.device))


def _refuse_unseen_packing(module: Any, query: Tensor) -> None:
    running, batch, length = hooks.running(), query.shape[0], query.shape[-2]
    if running is None or running.has_made_a_mask or all(one is None for one in running.packing) or is_tracing(query):
        return
    padding, offsets = running.callers_mask, running.packing.cu_seq_lens_q
    if padding is not None and getattr(padding, "shape", None) != (batch, length):  # the caller's own mask decides
        return
    if offsets is not None and offsets[-1] != batch * length:
        return
    documents = running.packing.documents(batch, length, None if padding is None else padding.bool())
    if documents is not None and (documents != documents[:, :1]).any():
        cause = "makes its own mask, which does not keep packed documents apart"
        raise models.refusal(models.name_of(module), cause, advice="Give each document a row.")


def _is_token(mask: Tensor, positions: Tensor, batch: int, length: int) -> Tensor:
    """No query sees padding. A sparse mask may hide a token too, but then the positions count on from it."""
    highest = mask.amax((1, 2))[:, :length].expand(batch, length)
    is_seen = highest > torch.finfo(mask.dtype).min if mask.is_floating_point() else highest.bool()
    positions = positions if positions.ndim == 2 else positions[0]
    return is_seen | torch.nn.functional.pad(positions.diff() == 1, (0, 1)).to(mask.device)
