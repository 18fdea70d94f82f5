"""The inputs on which candidates are checked and timed."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from kgen.ops.attention.checking import SCORES_IN_A_CORNER

# The dimensions of each argument, if not those of the query. A dot has a size of 1, or is taken whole.
_DIMENSIONS = {"key": "bnhk", "value": "bnhk", "bias": "b.hqk", "mask": "bn..k"}


class _Corner(NamedTuple):
    lengths: dict[str, int]
    """By dimension. Those that are not named stay whole."""
    last: bool

    def cut(self, value: Any, dims: str) -> Any:
        for dim, letter in enumerate(dims if isinstance(value, Tensor) else ""):
            length = min(self.lengths.get(letter, value.shape[dim]), value.shape[dim])
            value = value.narrow(dim, value.shape[dim] - length if self.last else 0, length)
        return value

    def arguments(self, call: Any) -> dict[str, Any]:
        return {name: self.cut(value, _DIMENSIONS.get(name, "bnhq")) for name, value in vars(call).items()}


def corners(call: Any, whole: str) -> list[_Corner]:
    """The first scores and the last, where the ragged tiles are."""
    sizes = dict(zip("bnhq", call.query.shape, strict=False)) | {"k": call.key.shape[-2]}
    room, lengths = SCORES_IN_A_CORNER // 4 // max(1, math.prod(map(sizes.pop, whole))), {}
    for letter, size in reversed(sizes.items()):
        lengths[letter] = max(1, min(size, room))
        room //= lengths[letter]
    is_all = all(lengths[letter] >= size for letter, size in sizes.items())
    return [_Corner(lengths, last) for last in ([False] if is_all else [False, True])]
