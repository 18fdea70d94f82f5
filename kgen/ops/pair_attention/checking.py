"""The inputs on which candidates are checked and timed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kgen.autotune.buffer import memory_of
from kgen.autotune.operator import Part
from kgen.ops.attention.checking import SCORES_IN_A_CORNER, held_to_its_precision
from kgen.ops.attention.options import Options
from kgen.ops.pair_attention import references

# The dimensions of each argument. A dot has a size of 1, or is taken whole.
_ARGUMENTS = "bnhq bnhk bnhk b.hqk bn..k bnhq . bnhq bnhq bnhq bnhq .".split()  # noqa: SIM905


class _Corner(NamedTuple):
    lengths: dict[str, int]
    """By dimension. Those that are not named stay whole."""
    last: bool

    def cut(self, value: Any, dims: str) -> Any:
        for dim, letter in enumerate(dims if isinstance(value, Tensor) else ""):
            length = min(self.lengths.get(letter, value.shape[dim]), value.shape[dim])
            value = value.narrow(dim, value.shape[dim] - length if self.last else 0, length)
        return value

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        return [self.cut(value, dims) for value, dims in zip(args, _ARGUMENTS, strict=False)]


def make_typical(
    query: Tensor, key: Tensor, value: Any, bias: Any, mask: Any, gate: Any, options: Options, *rest: Any
) -> None:
    """Products vary by no more than 1, whatever the scale, and no row is all padding."""
    memory_of(query).div_(max(1, abs(options.scale_for(query.shape[-1])) * query.shape[-1] ** 0.5))
    if mask is not None and not mask.is_floating_point():
        mask.as_strided(mask.shape[:2], mask.stride()[:2]).fill_(True)
    if rest:
        _, _, lse, lse_rest, _ = rest
        lse.div_(8).add_(math.log(key.shape[-2] + 1) + 1)
        lse_rest.div_(8)


def forward_reference(query: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    out, lse, _ = references.forward(query, *args)
    return out, held_to_its_precision(lse, query)


def forward_corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    """The third output is a rounding error, which float64 does not make. It is left to `rest_fault`."""
    for corner in _corners(args, whole="k"):
        yield corner.arguments(args), [corner.cut(output, "bnhq") for output in outputs[:2]]


def rest_fault(args: Sequence[Any], outputs: Sequence[Tensor]) -> str | None:
    _, lse, rest = outputs
    return None if (rest.abs() <= (lse.abs() + 32) * 2**-22).all() else "the rest of its log-sum-exp is too large"


def backward_corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    """Whole heads, but for the bias's gradient some queries of all its sharers."""
    per_head = outputs[: 3 + (args[5] is not None)]
    for corner in _corners(args, whole="qk"):
        yield [*corner.arguments(args[:-1]), False], [corner.cut(output, "bnh") for output in per_head]
    for corner in _corners(args, whole="nk") if len(outputs) > len(per_head) else ():
        yield [*corner.arguments(args), True], [corner.cut(outputs[-1], "b.hq")]


def _corners(args: Sequence[Any], whole: str) -> list[_Corner]:
    """The first scores and the last, where the ragged tiles are."""
    sizes = dict(zip("bnhq", args[0].shape, strict=False)) | {"k": args[1].shape[-2]}
    room, lengths = SCORES_IN_A_CORNER // 4 // max(1, math.prod(map(sizes.pop, whole))), {}
    for letter, size in reversed(sizes.items()):
        lengths[letter] = max(1, min(size, room))
        room //= lengths[letter]
    is_all = all(lengths[letter] >= size for letter, size in sizes.items())
    return [_Corner(lengths, last) for last in ([False] if is_all else [False, True])]
