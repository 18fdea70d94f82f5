"""The launch key: all that Triton specialises on, and all that a heuristic may read."""

import enum
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import triton.language as tl
from torch import Tensor

from kgen import modes
from kgen.autotune.compat import KERNEL_TYPES, deterministic, is_descriptor

ALIGNMENT = 16
"""Triton compiles for whether an address is a multiple of this many bytes."""
MAX_SIGNATURES = 4096

_VALUE_TYPES = (int, str, enum.Enum, torch.dtype, tl.dtype, *KERNEL_TYPES)

V = TypeVar("V")


class NoSignature(TypeError):
    """An argument may change from call to call in ways that a key cannot see."""


def signature(values: Iterable[Any]) -> tuple[Hashable, ...]:
    key: list[Any] = [deterministic(), modes.epoch]
    for value in values:
        kind = type(value)
        if value is None or kind is int:
            key.append(value)
        elif kind is Tensor or isinstance(value, Tensor):
            key += kind, value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % ALIGNMENT
        else:
            key += kind, _exactly(value)
    return tuple(key)


def _exactly(value: Any) -> Hashable:
    if isinstance(value, float):
        return value.hex()  # tells 0.0 from -0.0, and finds NaN again
    if isinstance(value, tuple):
        return signature(value)
    if isinstance(value, tl.constexpr):
        return signature([value.value])
    if isinstance(value, _VALUE_TYPES):
        return value
    if is_descriptor(value):
        return signature([_descriptor_field(field) for field in vars(value).values()])
    raise NoSignature(f"an argument of type {type(value).__name__} is not a tensor, number, string, dtype or tuple")


def _descriptor_field(field: Any) -> Any:
    if isinstance(field, list):
        return tuple(field)
    return field if isinstance(field, Tensor | tuple | str | int) else repr(field)  # such as Gluon's layout


def remember(table: dict[Any, V], key: Hashable, value: V, most: int = MAX_SIGNATURES) -> None:
    """Adds to a table of bounded size. Hits pay for no bookkeeping, so it is the oldest entry that goes.

    Only one goes. A table that emptied and grew again would keep setting off Python's full garbage collection.
    """
    with suppress(RuntimeError):  # another thread has changed the table, and the next call will do this
        while len(table) >= most:
            table.pop(next(iter(table)), None)
    table[key] = value
