"""The rows of a large input on which candidates are checked."""

import math
from collections.abc import Collection, Sequence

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
