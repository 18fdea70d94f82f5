"""Notes each specialisation of a decorated kernel in the database, from which another process can compile it.

Reading one builds tensors without memory, and plain values. It imports nothing, and launches nothing.
"""

import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kgen.autotune.decorators.layers import Arrival, Layer
from kgen.autotune.tuner import database
from kgen.cache.records import Specialisation
from kgen.dtypes import short_name
from kgen.runtime import specialisation
from kgen.runtime.buffer import Buffer, buffer_of
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Call, swap_all
from kgen.runtime.compat import KERNEL_TYPES
from kgen.runtime.device import device_of, identify, tensors_in
from kgen.runtime.serial import from_json, to_json
from kgen.runtime.source import digest, source_digest, stable_name


class CallLog:
    """Of the layer that decides how a kernel is launched: its first Autotuner, or else its last layer."""

    def __init__(self) -> None:
        self._noted: BoundedCache[None] = BoundedCache()

    def note(self, layer: Layer, call: Call, arrival: Arrival, chosen: Call, sizes: str = "") -> None:
        """`call` is as the layer decides on it, and `chosen` as the kernel gets it."""
        if not self.is_new(chosen, sizes):
            return
        loose, arguments = specialisation.run_time_names(call.kernel), chosen.arguments
        with suppress(TypeError):  # a tensor with no memory of its own
            described = swap_all(call.given | call.supplied, _described)
            if text := to_json([arrival.positional, *described.items()], _written):
                # As Buffers, which are on no device: ranks make the same calls.
                final = swap_all(dict(sorted(arguments.items())), _described)
                kinds = [f"{name} {specialisation.kind_of(value, name not in loose)}" for name, value in final.items()]
                dtypes = ",".join(short_name(tensor.dtype) for tensor in tensors_in(arguments.values()))
                what = source_of(layer), digest([sizes, *map(stable_name, kinds)]), text
                database.log_specialisation(
                    Specialisation(layer.__name__, dtypes, *identify(device_of(arguments.values())), *what)
                )

    def is_new(self, chosen: Call, sizes: str) -> bool:
        key: Hashable = sizes, specialisation.kinds(specialisation.run_time_names(chosen.kernel), chosen.arguments)
        is_new = key not in self._noted
        self._noted.remember(key, None)
        return is_new


def decides(layer: Layer) -> bool:
    """Whether it notes its kernel's calls, when no Autotuner is above it."""
    return layer._is_transparent() and (layer in layer._autotuners or layer.fn is layer._kernel)


def source_of(layer: Layer) -> str:
    """Tells apart kernels of one name, and one kernel's several Autotuners. It is the same in a script and a module."""
    tuned = [name for tuner in layer._autotuners for name in (*tuner.keys, *sorted(tuner._tuned_names()))]
    return digest([source_digest([layer._kernel]), *tuned])


def stored_call(layer: Layer, arguments: str, device: torch.device) -> tuple[Call, Arrival]:
    def restored(value: Any) -> Any:
        return _Placeholder.like(value, device) if isinstance(value, Buffer) else value

    positional, *given = from_json(arguments, lambda fields: _read(restored, *fields))
    return Call.bind(layer._kernel, None, (), swap_all(dict(given), restored)), Arrival(positional)


class _Placeholder(torch.Tensor):
    """A meta tensor that names the GPU as its device, which a pruner may ask about."""

    @classmethod
    def like(cls, buffer: Buffer, device: torch.device) -> "_Placeholder":
        memory = torch.empty(1 << 48, dtype=buffer.dtype, device="meta")
        offset = buffer.misalignment // buffer.element_size()
        placeholder = memory.as_strided(buffer.shape, buffer.stride(), offset).as_subclass(cls)
        placeholder._device = device
        return placeholder

    _device: torch.device
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    device = property(lambda self: self._device)  # type: ignore[assignment]
    is_cuda = property(lambda self: self._device.type == "cuda")  # type: ignore[assignment]


def _described(value: Any) -> Any:
    return buffer_of(value) if isinstance(value, torch.Tensor) else value


def _written(value: Any) -> tuple[Any, ...]:
    if type(value) is float:
        return "float", str(value)
    if type(value) is list:
        return "list", *value
    if isinstance(value, tl.constexpr):
        return "constexpr", value.value
    if type(value) is tl.dtype:
        return "dtype", value.name
    if isinstance(value, triton.TensorWrapper):
        return "reinterpreted", buffer_of(value.base), value.dtype
    if type(value) is TensorDescriptor:
        return "descriptor", *vars(value).values()
    if isinstance(value, KERNEL_TYPES):
        return "function", value.fn.__module__, value.fn.__name__
    raise TypeError(type(value))


def _read(restored: Any, kind: str, *fields: Any) -> Any:
    match kind, fields:
        case "float", [text]:
            return float(text)
        case "list", _:
            return list(fields)
        case "constexpr", [value]:
            return tl.constexpr(value)
        case "dtype", [name] if tl.dtype.is_dtype(name):
            return tl.dtype(name)
        case "reinterpreted", [base, dtype]:
            return triton.reinterpret(restored(base), dtype)
        case "descriptor", [base, *rest]:
            return TensorDescriptor(restored(base), *rest)
        case "function", [module, name]:
            if isinstance(function := getattr(sys.modules.get(module), "__dict__", {}).get(name), KERNEL_TYPES):
                return function
            raise ValueError(f"{module}.{name} is no @triton.jit function that has been imported")
    raise ValueError(f"{kind!r} is no kind of argument")
