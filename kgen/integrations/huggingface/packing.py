"""Finds the documents that are packed into a row, and numbers each token by its document."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


class Packing(NamedTuple):
    """The arguments by which a caller marks documents."""

    position_ids: Any = None
    cu_seq_lens_q: Any = None
    seq_idx: Any = None

    def documents(self, batch: int, length: int, is_token: Tensor | None = None) -> Tensor | None:
        """[batch, length], or None where each row is one document. `is_token` is False for padding."""
        if isinstance(self.cu_seq_lens_q, Tensor):
            return by_offsets(self.cu_seq_lens_q, batch, length)
        if _is_per_token(self.seq_idx, batch, length):
            return _changes(self.seq_idx.expand(batch, length)).cumsum(1)
        positions, has_axes = self.position_ids, False
        if isinstance(positions, Tensor) and positions.ndim == 3 and positions.shape[0] == 4:
            # Qwen-VL's convention for packing: the place in the text, then time, height and width.
            positions, has_axes = positions[0], True
        if not _is_per_token(positions, batch, length) or positions.is_floating_point():
            return None
        starts = _restarts(positions.expand(batch, length), is_token, has_axes)
        # A graph cannot branch on values, so it always takes the row for packed.
        return starts.cumsum(1) if not can_read(starts) or starts.any() else None


def can_read(tensor: Tensor) -> bool:
    return not is_tracing(tensor) and not tensor.is_meta


def offsets_of(numberings: list[Tensor], is_token: Tensor | None) -> Tensor | None:
    """Where any of these [batch, length] numbers changes, counted through the rows, and then the end.

    Each run of padding becomes a document. So it is None where padding splits a document, or might.
    """
    starts = _changes(numberings[0])
    for numbers in numberings[1:]:
        starts = starts | _changes(numbers)
    if is_token is not None:
        documents, edges = starts.flatten().cumsum(0), _changes(is_token)
        starts = starts | edges
        if not can_read(starts) or (documents[(starts & is_token).flatten()].diff() == 0).any():
            return None
    starts = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True)
    if can_read(starts):
        return starts.nonzero()[:, 0].int()
    # A graph has fixed shapes, so it has room for a document for each token. Those left over are empty.
    counts = starts.cumsum(0)
    places = torch.searchsorted(counts, torch.arange(counts.shape[0], device=counts.device) + 1, out_int32=True)
    return places.clamp(max=counts.shape[0] - 1)


def by_offsets(offsets: Tensor, batch: int, length: int) -> Tensor:
    """The offsets run through the rows, one after another."""
    places = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets.flatten()[1:].long().contiguous(), places, right=True)


def same_document(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]


def _changes(numbers: Tensor) -> Tensor:
    """True at the start of each row too."""
    return torch.nn.functional.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True)


def _is_per_token(tensor: Any, batch: int, length: int) -> bool:
    return (
        isinstance(tensor, Tensor) and tensor.ndim == 2 and tensor.shape[1] == length and tensor.shape[0] in (1, batch)
    )


def _restarts(positions: Tensor, is_token: Tensor | None, has_axes: bool) -> Tensor:
    """Where a position goes back to the row's lowest. One that only repeats or jumps, as an image's may, does not."""
    places = torch.arange(positions.shape[1], device=positions.device).expand_as(positions)
    is_token = torch.ones_like(positions, dtype=torch.bool) if is_token is None else is_token.to(positions.device)
    before = torch.nn.functional.pad(places.where(is_token, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    previous = positions.gather(1, before.clamp(min=0))
    lowest = positions.where(is_token, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    goes_back = positions < previous
    if not has_axes:  # a document of one token
        goes_back = goes_back | (positions == 0) | goes_back.any(1, keepdim=True)
    return is_token & (before >= 0) & (positions == lowest) & goes_back
