"""A call's signature: all that Triton specialises on, all that a heuristic may read, and torch's settings."""

import enum
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from kgen import modes
from kgen.runtime.compat import KERNEL_TYPES, any_autocast, deterministic, is_descriptor, is_profiled, jit_tracing

ALIGNMENT = 16
"""Triton compiles for whether an address is a multiple of this many bytes."""

_VALUE_TYPES = (int, str, enum.Enum, torch.dtype, tl.dtype, *KERNEL_TYPES)


class NoSignature(TypeError):
    """An argument may change from call to call in ways that a key cannot see."""


def signature(values: Iterable[Any], with_settings: bool = True) -> tuple[Hashable, ...]:
    """Raises RuntimeError for a tensor that has no memory of its own. Every warm call runs this, so it is one frame."""
    key: list[Any] = []
    if with_settings:
        autocast = any_autocast() and _autocast_dtypes()
        # A tracer or a profiler would not see a launch that is replayed.
        level = forward_ad._current_level
        key = [modes.epoch, deterministic(), is_grad_enabled(), autocast, level, is_profiled(), jit_tracing()]
    for value in values:
        kind = type(value)
        if value is None or kind is int:
            key.append(value)
        elif kind is Tensor or isinstance(value, Tensor):
            key += kind, _describe(value), value.requires_grad, value.is_neg()
        else:
            key += kind, value if kind is bool or kind is str else exactly(value)
    return tuple(key)


class _Description(tuple[Any, ...]):
    """Of a tensor. Those from C are bytes, which is the type of nothing else in a signature."""


def _describe_in_python(tensor: Tensor) -> Hashable:
    return _Description((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT))


_describe: Callable[[Tensor], Hashable] = _describe_in_python


def describe_tensors_with(module: Any) -> None:
    """From now on the launcher's C module reads each tensor, which saves five calls into torch."""
    global _describe
    if api := getattr(Tensor, "__dlpack_c_exchange_api__", None):
        _describe = partial(module.describe, api, (Tensor, torch.nn.Parameter), _describe_in_python)


def without_sizes(key: tuple[Any, ...], values: Iterable[Any]) -> tuple[Hashable, list[int]]:
    """A signature's *family*, in which each size is rounded to a power of two, and its tensors' sizes and strides."""
    family, sizes = [part for part in key if type(part) not in (bytes, _Description)], list[int]()
    for value in values:
        if isinstance(value, Tensor):
            sizes += (shape := value.shape)
            sizes += value.stride()
            family += value.dtype, value.device, value.data_ptr() % ALIGNMENT
            family += [(size - 1).bit_length() for size in shape]
    return tuple(family), sizes


def exactly(value: Any) -> Hashable:
    """What stands for a plain value in a key, beside its type."""
    if isinstance(value, float):
        return value.hex()  # tells 0.0 from -0.0, and finds NaN again
    if isinstance(value, tuple) or (type(value) is list and all(type(element) is int for element in value)):
        return signature(value, with_settings=False)
    if isinstance(value, _VALUE_TYPES):
        return value
    if isinstance(value, tl.constexpr):
        return signature([value.value], with_settings=False)
    if is_descriptor(value):
        return signature(map(_descriptor_field, vars(value).values()), with_settings=False)
    raise NoSignature(f"an argument of type {type(value).__name__} is not a tensor, number, string, dtype or tuple")


def _descriptor_field(field: Any) -> Any:
    if isinstance(field, list):
        return tuple(field)
    return field if isinstance(field, Tensor | tuple | str | int) else repr(field)  # such as Gluon's layout


def _autocast_dtypes() -> Hashable:
    cuda, cpu = torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")
    return cuda and torch.get_autocast_dtype("cuda"), cpu and torch.get_autocast_dtype("cpu")
