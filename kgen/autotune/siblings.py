"""Other calls of a bucket, for which Triton may compile the same candidate anew.

It specialises on whether an integer is 1 or a multiple of 16, so each size is tried in each of those classes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

from kgen.autotune.buffer import Buffer, contiguous_strides, strides_of

MOST_SIBLINGS = 64


def siblings_of(args: Sequence[Any], is_in_bucket: Callable[[Sequence[Any]], bool]) -> Iterator[Sequence[Any]]:
    """Equal sizes change together. Those of a tensor that is not contiguous stay: its strides could not follow."""
    buffers = [value for value in args if isinstance(value, Buffer)]
    fixed = {size for one in buffers if strides_of(one) != contiguous_strides(one.shape) for size in one.shape}
    sizes = sorted({size for buffer in buffers for size in buffer.shape if size > 1} - fixed)
    choices = []
    for size in sizes:
        classes = {_class_of(size): size}
        for other in 1, size - 1, size + 1, size // 16 * 16, -(-size // 16) * 16:
            if other and _class_of(other) not in classes and is_in_bucket(_resized(args, {size: other})):
                classes[_class_of(other)] = other
        choices.append(classes.values())
    for others in islice(product(*choices), 1, MOST_SIBLINGS):
        if is_in_bucket(sibling := _resized(args, dict(zip(sizes, others, strict=True)))):
            yield sibling


def _class_of(size: int) -> tuple[bool, bool]:
    return size == 1, size % 16 == 0


def _resized(args: Sequence[Any], changes: Mapping[int, int]) -> list[Any]:
    def resized(value: Any) -> Any:
        if isinstance(value, Buffer) and changes.keys() & value.shape:
            return replace(value, shape=tuple(changes.get(size, size) for size in value.shape), strides=None)
        return changes.get(value, value) if type(value) is int else value

    return [resized(value) for value in args]
