"""The inputs on which candidates are checked and timed."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from kgen.ops.attention.options import Options
from kgen.ops.attention.references import Region
from kgen.strides import memory_of

SCORES_IN_A_CORNER = 1 << 22


def tame_scores(query: Tensor, options: Options) -> None:
    """Scales a random query so that scores vary by no more than 1, whatever the scale."""
    memory_of(query).div_(max(1, abs(options.scale_for(query.shape[-1])) * query.shape[-1] ** 0.5))


def held_to_its_precision(lse: Tensor, query: Tensor) -> Tensor:
    """For half types that is float16's: the lse comes from the tensor cores and the hardware's tanh."""
    return lse.half() if query.element_size() == 2 else lse


def corners(
    call: Any, outputs: Sequence[Any], *, whole_batch: bool
) -> Iterator[tuple[list[Any], Sequence[Any], Region]]:
    """The first rows of the first group of heads, and the last rows of the last."""
    args, query, key = [*call], call.query, call.key
    heads, (kv_heads, keys), queries = query.shape[:-2].numel(), key.shape[-3:-1], query.shape[-2]
    if max(heads * queries * keys, *(tensor.numel() for tensor in args[:3])) <= SCORES_IN_A_CORNER:
        yield args, outputs, Region()
        return
    taken = heads if whole_batch else query.shape[-3] // kv_heads
    some_queries, some_keys = (max(1, SCORES_IN_A_CORNER // (taken * max(other, 1))) for other in (keys, queries))

    def cut(value: Any, last: bool) -> Any:
        if whole_batch or not isinstance(value, Tensor):
            return value
        if value is call.sinks:
            return value[-taken:] if last else value[:taken]
        for dim, size in enumerate(value.shape[: query.ndim - 2]):
            count = max(1, size // kv_heads) if dim == query.ndim - 3 else 1
            value = value.narrow(dim, size - count if last else 0, count)
        return value

    first = Region(0, slice(some_queries), slice(some_keys))
    for region in first, Region(heads - taken, slice(-some_queries, None), slice(-some_keys, None)):
        last = region is not first
        yield [cut(value, last) for value in args], [cut(output, last) for output in outputs], region
