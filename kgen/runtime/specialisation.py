"""Tells which calls of a kernel share a binary. It may tell more of them apart than Triton does, but never fewer."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from kgen.runtime.buffer import Buffer
from kgen.runtime.compat import Arguments, is_descriptor
from kgen.runtime.device import tensors_in
from kgen.runtime.signature import ALIGNMENT, NoSignature, exactly, signature
from kgen.runtime.source import functions_in


def specialisation(kernel: Any, arguments: Arguments) -> Hashable:
    """Raises NoSignature for an argument of a type that it does not know."""
    run_time = run_time_names(kernel)
    key: list[Any] = [*arguments]
    for name, value in arguments.items():
        if name in run_time:
            _extend(key, (value,))
        else:
            key += (kind := type(value)), value if kind is int or kind is bool or value is None else exactly(value)
    return tuple(key)


def run_time_names(kernel: Any) -> frozenset[str]:
    """The parameters that are no constexprs. Triton goes by the annotation's text too."""
    if (names := kernel.__dict__.get("_kgen_run_time")) is None:
        constexprs = {name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)}
        names = kernel._kgen_run_time = frozenset(kernel.arg_names) - constexprs
    return names


def kind_of(value: Any, is_exact: bool) -> Hashable:
    """For a type that it does not know, that type: Triton must then be asked for the binary."""
    key: list[Any] = [type(value)]
    try:
        if is_exact:
            return signature((value,), with_settings=False)
        _extend(key, (value,))
    except NoSignature:
        key[1:] = NoSignature, getattr(value, "dtype", None), *functions_in((value,))
    for tensor in tensors_in((value,)):
        key += tensor.dtype, tensor.data_ptr() % ALIGNMENT == 0, tensor.get_device()
    return tuple(key)


def _kinds_in_python(loose: frozenset[str], arguments: Arguments) -> Hashable:
    return tuple([kind_of(value, name not in loose) for name, value in arguments.items()])


kinds: Callable[[frozenset[str], Arguments], Hashable] = _kinds_in_python
"""The values in order, and each tensor's device. Of those named in `loose`, only what Triton specialises on."""


def find_kinds_with(module: Any) -> None:
    """From now on the launcher's C module does so."""
    global kinds
    if api := getattr(Tensor, "__dlpack_c_exchange_api__", None):
        kinds = partial(module.kinds, api, (Tensor, torch.nn.Parameter), kind_of)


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
