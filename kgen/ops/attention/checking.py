"""The inputs on which candidates are checked and timed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from kgen.autotune.buffer import memory_of
from kgen.autotune.operator import Part
from kgen.ops.attention import references
from kgen.ops.attention.options import Options
from kgen.ops.attention.references import Region

SCORES_IN_A_CORNER = 1 << 22


def make_typical(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    lengths: Tensor | None,
    seed: Any,
    options: Options,
    *rest: Any,
) -> None:
    """Scores vary by no more than 1, whatever the scale, and a static cache is full."""
    memory_of(query).div_(max(1, abs(options.scale_for(query.shape[-1])) * query.shape[-1] ** 0.5))
    if lengths is not None:
        memory_of(lengths).fill_(key.shape[-2])
    if rest:
        _, _, _, lse, lse_rest, _ = rest
        lse.div_(8).add_(math.log(key.shape[-2] + 1))
        if lse_rest is not None:
            lse_rest.div_(8)


def forward_reference(query: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    out, lse, *_ = references.forward(query, *args)
    return out, held_to_its_precision(lse, query)


def held_to_its_precision(lse: Tensor, query: Tensor) -> Tensor:
    """For half types that is float16's: the lse comes from the tensor cores and the hardware's tanh."""
    return lse.half() if query.element_size() == 2 else lse


def forward_corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    """The third output is left out: it is a rounding error, which float64 does not make."""
    for cut_args, (out, lse), region in _corners(args, outputs[:2], whole_batch=False):
        yield [*cut_args, region], [out[..., region.queries, :], lse[..., region.queries]]


def backward_corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    # A mask's gradient is a sum over heads, so it needs them all.
    for cut_args, (dq, dk, dv, *dmask), region in _corners(args, outputs, whole_batch=len(outputs) > 3):
        gradients = [dq[..., region.queries, :], dk[..., region.keys, :], dv[..., region.keys, :]]
        yield [*cut_args, region], gradients + [tensor[..., region.keys] for tensor in dmask]


def _corners(
    args: Sequence[Any], outputs: Sequence[Tensor], *, whole_batch: bool
) -> Iterator[tuple[Sequence[Any], Sequence[Tensor], Region]]:
    """The first rows of the first group of heads, and the last rows of the last."""
    query, key = args[:2]
    heads, (kv_heads, keys), queries = query.shape[:-2].numel(), key.shape[-3:-1], query.shape[-2]
    if max(heads * queries * keys, *(tensor.numel() for tensor in args[:3])) <= SCORES_IN_A_CORNER:
        yield args, outputs, Region()
        return
    taken = heads if whole_batch else query.shape[-3] // kv_heads
    some_queries, some_keys = (max(1, SCORES_IN_A_CORNER // (taken * max(other, 1))) for other in (keys, queries))

    def cut(value: Any, last: bool) -> Any:
        if whole_batch or not isinstance(value, Tensor):
            return value
        for dim, size in enumerate(value.shape[: query.ndim - 2]):
            count = max(1, size // kv_heads) if dim == query.ndim - 3 else 1
            value = value.narrow(dim, size - count if last else 0, count)
        return value

    first = Region(0, slice(some_queries), slice(some_keys))
    for region in first, Region(heads - taken, slice(-some_queries, None), slice(-some_keys, None)):
        last = region is not first
        yield [cut(value, last) for value in args], [cut(output, last) for output in outputs], region
