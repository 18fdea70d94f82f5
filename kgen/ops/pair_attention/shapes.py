"""Checks the shapes of a call, and broadcasts its tensors to the five dimensions that the operators take."""

import math
from typing import Any

from torch import Tensor

# The last four dimensions of each tensor. Any number may come before them.
DIMENSIONS = {"query": "NHQD", "key": "NHKD", "value": "NHKD", "bias": "1HQK", "mask": "N11K", "gate": "NHQD"}


def broadcast(tensors: dict[str, Any]) -> tuple[dict[str, Any], tuple[int, ...] | None]:
    """The tensors, and the result's dimensions before Q if they are not the operator's."""
    given: dict[str, Tensor] = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name in "query", "key", "value":
        if given[name].ndim < 2:
            raise ValueError(f"{name} must be [..., {', '.join(DIMENSIONS[name])}], not {list(given[name].shape)}")
    rank = max(tensor.ndim for tensor in given.values())
    shapes = {name: (1,) * (max(rank, 4) - tensor.ndim) + tuple(tensor.shape) for name, tensor in given.items()}
    *batch, rows, heads = (_common(sizes) for sizes in zip(*(_before_q(*pair) for pair in shapes.items()), strict=True))
    (queries, size), keys = shapes["query"][-2:], shapes["key"][-2]
    sizes = {"N": rows, "H": heads, "Q": queries, "K": keys, "D": size, "1": 1}
    for name, tensor in given.items():
        full = (*batch, *(sizes[letter] for letter in DIMENSIONS[name]))
        fits = all(own == wanted or own == 1 for own, wanted in zip(shapes[name], full, strict=True))
        if not fits or (name in ("key", "value") and shapes[name][-2:] != full[-2:]):
            pattern = f"[..., {', '.join(DIMENSIONS[name])}]"
            raise ValueError(f"{name} must broadcast to {pattern} = {list(full)}, and is {list(tensor.shape)}")
        if len(batch) != 1 or tensor.shape != full:
            tensors[name] = tensor.expand(full).reshape(math.prod(batch), *full[-4:])
    return tensors, None if rank == 5 else (*batch, rows, heads)[-(rank - 2) :] if rank > 2 else ()


def _before_q(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A dimension that the tensor may not have counts as 1, so that the error names this tensor and no other."""
    own = (1 if letter == "1" else size for letter, size in zip(DIMENSIONS[name], shape[-4:-2], strict=False))
    return (*shape[:-4], *own)


def _common(sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size != 1), 1)
