"""Tells which calls of a kernel share a binary. It may tell more of them apart than Triton does, but never fewer."""

from collections.abc import Hashable
from typing import Any

import triton.language as tl
from torch import Tensor

from kgen.runtime.buffer import Buffer
from kgen.runtime.compat import Arguments, is_descriptor
from kgen.runtime.signature import ALIGNMENT, exactly


def specialisation(kernel: Any, arguments: Arguments) -> Hashable:
    """Raises NoSignature for an argument of a type that it does not know."""
    if (run_time := kernel.__dict__.get("_kgen_run_time")) is None:
        run_time = kernel._kgen_run_time = {one.name for one in kernel.params if not one.is_constexpr}
    key: list[Any] = [*arguments]
    for name, value in arguments.items():
        if name in run_time:
            _extend(key, (value,))
        else:
            key += (kind := type(value)), value if kind is int or kind is bool or value is None else exactly(value)
    return tuple(key)


def kind_of_integer(value: Any) -> Hashable:
    """Triton compiles for whether an integer is 1, whether 16 divides it, and its width."""
    if 1 < value < 2**31:
        return not value & 15
    return value == 1, not value & 15, -(2**31) <= value < 2**31, value < 2**63


def _extend(key: list[Any], values: Any) -> None:
    for value in values:
        kind = type(value)
        if kind is int:
            key.append(kind_of_integer(value))
        elif value is None or kind is float or kind is bool:
            key.append(kind)
        elif kind is tl.constexpr:
            value = value.value
            key += kind, (kind := type(value)), value if kind is int or kind is bool else exactly(value)
        elif isinstance(value, tuple):
            key += kind, len(value)
            _extend(key, value)
        elif kind is Buffer or isinstance(value, Tensor):
            key += value.dtype, value.data_ptr() % ALIGNMENT == 0
        elif is_descriptor(value):
            key += kind, value.base.dtype, tuple(value.block_shape), getattr(value, "layout", None)
        else:
            key += kind, exactly(value)
