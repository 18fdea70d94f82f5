"""Checks the shapes of a call, and brings them to the one form that the operators take.

In that form query, key and value are [*batch, heads, length, size] with the same batch, and the key's heads divide the
query's. The mask has their rank, and kv_lengths the rank of the batch. Only these two still broadcast.
"""

import math
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Reshaping(NamedTuple):
    """A view with more dimensions of 1, then an expansion."""

    view: Shape
    full: Shape

    def apply(self, tensor: Tensor) -> Tensor:
        tensor = tensor.view(self.view)
        if self.full == self.view:
            return tensor
        if self.view[-3] not in (1, self.full[-3]):  # K and V have different counts of heads, and no view helps
            tensor = tensor.repeat_interleave(self.full[-3] // self.view[-3], -3)
        return tensor.expand(self.full)


class Arrangement(NamedTuple):
    reshapings: tuple[Reshaping | None, ...] | None
    """For query, key, value, mask and kv_lengths. None where nothing changes."""
    leading: Shape | None
    """The result's dimensions before the queries, if they are not the operator's."""


def arrange(
    query: Shape, key: Shape, value: Shape, mask: Shape | None = None, lengths: Shape | None = None, *, enable_gqa: bool
) -> Arrangement:
    if len(query) == 4 and len(key) == 4 and key == value and mask is None and lengths is None:  # the usual call
        is_grouped = query[1] == key[1] or (enable_gqa and 0 < key[1] < query[1] and query[1] % key[1] == 0)
        if is_grouped and query[0] == key[0] and query[3] == key[3]:
            return Arrangement(None, None)
    given = f"query is {list(query)}, key {list(key)} and value {list(value)}"
    if min(map(len, (query, key, value))) < 2 + enable_gqa:
        raise ValueError(f"attention needs [..., {'heads, ' * enable_gqa}length, size] tensors, but {given}")
    if query[-1] != key[-1]:
        raise ValueError(f"query and key must have the same head size, but {given}")
    if key[-2] != value[-2]:
        raise ValueError(f"key and value must have the same length, but {given}")

    rank = max(map(len, (query, key, value)))
    has_heads = rank > 3 or enable_gqa  # otherwise [B, length, size] is a batch, which kv_lengths can index

    def with_heads(shape: Shape) -> Shape:
        shape = (1,) * (rank - len(shape)) + tuple(shape)
        shape = shape if has_heads else (*shape[:-2], 1, *shape[-2:])
        return (1,) * (4 - len(shape)) + shape

    q, k, v = map(with_heads, (query, key, value))
    # Not by torch.broadcast_shapes, whose first call spends a second importing sympy.
    batch = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(q[:-3], k[:-3], v[:-3], strict=True))
    if not all(_broadcasts(shape, batch) for shape in (q, k, v)):
        raise ValueError(f"the leading dimensions do not broadcast: {given}")
    heads, kv_heads = _head_counts(int(q[-3]), int(k[-3]), int(v[-3]), enable_gqa, given)
    leading = (*batch, heads) if rank > 3 else ((heads,) if has_heads else batch)[: rank - 2]

    targets = [
        Reshaping(view, (*batch, count, *view[-2:])) for view, count in [(q, heads), (k, kv_heads), (v, kv_heads)]
    ]
    reshapings: list[Reshaping | None] = [*targets, None, None]
    if mask is not None:
        scores = (*leading, q[-2], k[-2])
        if len(mask) > rank or not _broadcasts(mask[::-1], scores[::-1]):
            raise ValueError(f"attn_mask of shape {list(mask)} does not broadcast to the scores' {list(scores)}")
        reshapings[3] = Reshaping(with_heads(mask), with_heads(mask))
    if lengths is not None:
        if len(lengths) > len(batch) or not _broadcasts(lengths, batch):
            raise ValueError(f"kv_lengths of shape {list(lengths)} does not fit the batch's {list(batch)}")
        padded = (*lengths, *(1,) * (len(batch) - len(lengths)))
        reshapings[4] = Reshaping(padded, padded)
    pairs = zip(reshapings, (query, key, value, mask, lengths), strict=True)
    needed = tuple(None if reshaping == (shape, shape) else reshaping for reshaping, shape in pairs)
    return Arrangement(needed if any(needed) else None, None if rank > 3 else leading)


def _head_counts(query: int, key: int, value: int, enable_gqa: bool, given: str) -> tuple[int, int]:
    kv_heads = math.lcm(key, value)
    if enable_gqa:
        if query != kv_heads and (not query or not kv_heads or query % kv_heads):
            raise ValueError(f"the key's and the value's heads must divide the query's, but {given}")
        return query, kv_heads
    if len(counts := {query, key, value} - {1}) > 1:
        raise ValueError(f"the heads do not broadcast, and enable_gqa is False: {given}")
    heads = counts.pop() if counts else 1
    return heads, kv_heads if heads else 0


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return all(size in (1, full) for size, full in zip(shape, target, strict=False))
