"""The rows of a large input on which candidates are checked."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

ELEMENTS_IN_A_CORNER = 1 << 18


class Corner:
    """The first rows or the last, where the ragged tile is. Rows are taken whole, and at least one."""

    def __init__(self, shape: Sequence[int], dims: Collection[int], last: bool) -> None:
        self._shape, self._last = shape, last
        rows = max(1, ELEMENTS_IN_A_CORNER // max(1, math.prod(size for dim, size in enumerate(shape) if dim in dims)))
        self._lengths = dict.fromkeys((dim for dim in range(len(shape)) if dim not in dims), 1)
        for dim in reversed(self._lengths):
            self._lengths[dim] = min(shape[dim], rows)
            rows //= self._lengths[dim]
        self.is_whole = all(length == shape[dim] for dim, length in self._lengths.items())

    def cut(self, tensor: Tensor) -> Tensor:
        """The tensor has the full shape, or one value for each row."""
        for position, (dim, length) in enumerate(self._lengths.items()):
            axis = dim if tensor.ndim == len(self._shape) else position
            tensor = tensor.narrow(axis, self._shape[dim] - length if self._last else 0, length)
        return tensor


def corners_of(shape: Sequence[int], dims: Collection[int]) -> list[Corner]:
    first = Corner(shape, dims, last=False)
    return [first] if first.is_whole else [first, Corner(shape, dims, last=True)]


def sample_rows(
    call: Any, outputs: Sequence[Any], dims: Collection[int], *names: str
) -> Iterator[tuple[Any, list[Any]]]:
    """For `Definition.sample`: the first rows and the last, of the outputs and of the arguments with these names.

    The first name has the full shape. The others and the outputs have it too, or one value for each row.
    """
    shape = getattr(call, names[0]).shape
    for corner in corners_of(shape, [dim % (len(shape) or 1) for dim in dims]):
        cut = {name: corner.cut(tensor) for name in names if (tensor := getattr(call, name)) is not None}
        yield replace(call, **cut), [None if output is None else corner.cut(output) for output in outputs]
