"""A mask as the arguments that kgen's kernels take, which grow linearly with the length."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.integrations.huggingface.packing import by_offsets, same_document


class Structure(NamedTuple):
    """A query sees a key if every field allows it."""

    left: int | None = None
    right: int | None = None
    """How many keys a query sees before and after its diagonal."""
    bottom_right: bool = False
    lengths: Tensor | None = None
    """[batch]: how much of a static cache is filled. The diagonal ends there."""
    padding: Tensor | None = None
    """[batch, 1, 1, keys], boolean or additive."""
    offsets: Tensor | None = None
    """Where each document starts, counted through the rows, and then where the last ends."""
    has_read_positions: bool = False
    """So that a checkpointed layer does not wait to read them again."""
    separates_documents: bool = False
    """The offsets follow the caller's marks, so a layer need not."""

    def is_plain(self) -> bool:
        """Whether it is no mask at all, or the triangle that starts at the first key. Either fits any shape."""
        has_tensors = self.lengths is not None or self.padding is not None or self.offsets is not None
        return not has_tensors and not self.bottom_right and self.left is None and self.right in (None, 0)

    def window(self) -> tuple[int | None, int | None] | None:
        """What `is_causal` leaves to be said."""
        return None if self.left is None and self.right in (None, 0) else (self.left, self.right)

    def seen(self, shape: Any, device: torch.device) -> Tensor:
        """The dense boolean mask of this [batch, 1, queries, keys] shape."""
        batch, _, queries, keys = shape
        diagonal, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
        if self.bottom_right:
            diagonal = diagonal - queries + (keys if self.lengths is None else self.lengths[:, None, None, None])
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        if self.left is not None:
            seen = seen & (key >= diagonal - self.left)
        if self.right is not None:
            seen = seen & (key <= diagonal + self.right)
        if self.padding is not None:
            seen = seen & (self.padding == 0 if self.padding.is_floating_point() else self.padding)
        if self.offsets is not None:
            documents = by_offsets(self.offsets, batch, queries)
            seen = seen & same_document(documents, documents)
        return seen if seen.shape == shape else seen.expand(shape)  # a compiled model cannot write to an expansion

    def to(self, device: torch.device) -> "Structure":
        lengths, padding, offsets = [
            None if one is None else one.to(device) for one in (self.lengths, self.padding, self.offsets)
        ]
        flags = self.has_read_positions, self.separates_documents
        return Structure(self.left, self.right, self.bottom_right, lengths, padding, offsets, *flags)
