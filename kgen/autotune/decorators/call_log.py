"""Notes each specialisation of a decorated kernel in the database, from which another process can compile it.

Reading one builds tensors without memory, and plain values. It imports nothing, and launches nothing.
"""

import enum
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kgen import modes
from kgen.autotune.decorators.layers import Arrival, Layer, live_layers
from kgen.autotune.tuner import database
from kgen.cache.records import Specialisation
from kgen.dtypes import short_name
from kgen.runtime import specialisation
from kgen.runtime.buffer import Buffer, buffer_of
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Arguments, Call, swap_all
from kgen.runtime.compat import KERNEL_TYPES
from kgen.runtime.device import device_of, identify, tensors_in
from kgen.runtime.serial import from_json, to_json
from kgen.runtime.source import digest, source_digest, stable_name


class CallLog:
    """Of the layer that decides how a kernel is launched: its first Autotuner, or else its last layer."""

    def __init__(self) -> None:
        self._noted: BoundedCache[None] = BoundedCache()

    def note(self, layer: Layer, call: Call, arrival: Arrival, chosen: Call, sizes: str) -> None:
        """A warm-up will choose for `call` again. `chosen` is as the kernel gets it, and `sizes` its bucket's."""
        if self._is_new(chosen, sizes):
            _store(layer, call, arrival.positional, chosen.arguments, sizes)

    def note_launch(self, layer: Layer, call: Call) -> None:
        """A warm-up will compile this very call. In strict mode, only one that needs it writes to the database."""
        if self._is_new(call, "") and (modes.current() != "strict" or _needs_compiling(call)):
            _store(layer, call._replace(given=call.arguments, supplied={}), None, call.arguments, "")

    def _is_new(self, chosen: Call, sizes: str) -> bool:
        key: Hashable = sizes, specialisation.kinds(specialisation.run_time_names(chosen.kernel), chosen.arguments)
        is_new = key not in self._noted
        self._noted.remember(key, None)
        return is_new


def _needs_compiling(call: Call) -> bool:
    try:
        call.compile()
    except modes.NotTunedError:
        return True
    return False


def _store(layer: Layer, call: Call, positional: int | None, final: Arguments, sizes: str) -> None:
    loose = specialisation.run_time_names(call.kernel)
    with suppress(TypeError):  # a tensor with no memory of its own
        parts = [tuple(swap_all(part, _described).items()) for part in (call.given, call.supplied)]
        if text := to_json([positional, *parts], _written):
            # As Buffers, which are on no device: ranks make the same calls.
            described = swap_all(dict(sorted(final.items())), _described)
            kinds = [f"{name} {specialisation.kind_of(value, name not in loose)}" for name, value in described.items()]
            dtypes = ",".join(short_name(tensor.dtype) for tensor in tensors_in(final.values()))
            what = source_of(layer), digest([sizes, *map(stable_name, kinds)]), text
            row = Specialisation(layer.__name__, dtypes, *identify(device_of(final.values())), *what)
            database.log_specialisation(row, in_a_hurry=modes.current() != "tune")


def decides(layer: Layer) -> bool:
    """Whether it notes its kernel's calls, when no Autotuner is above it."""
    return layer._is_transparent() and (layer in layer._autotuners or layer.fn is layer._kernel)


def source_of(layer: Layer) -> str:
    """Tells apart kernels of one name, and one kernel's several Autotuners. It is the same in a script and a module."""
    tuned = [name for tuner in layer._autotuners for name in (*tuner.keys, *sorted(tuner._tuned_names()))]
    return digest([source_digest([layer._kernel]), *tuned])


def stored_call(layer: Layer, arguments: str, device: torch.device) -> tuple[Call, Arrival | None]:
    """With no Arrival, it is the call as the kernel gets it."""

    def restored(value: Any) -> Any:
        return _Placeholder.like(value, device) if isinstance(value, Buffer) else value

    positional, *parts = from_json(arguments, lambda fields: _read(restored, *fields))
    given, supplied = (swap_all(dict(part), restored) for part in parts)
    call = Call.bind(layer._kernel, None, (), given)._replace(supplied=supplied)
    return call, None if positional is None else Arrival(positional, _heuristics_above(layer, set(supplied)))


def _heuristics_above(tuner: Layer, names: set[str]) -> tuple[Any, ...]:
    """The layers that supply these names. The other lengths of a bucket need them evaluated again."""
    for outer in list(live_layers):
        if tuner in outer._layers:
            above: list[Any] = outer._layers[: outer._layers.index(tuner)]
            if all(hasattr(one, "values") for one in above) and {name for one in above for name in one.values} == names:
                return tuple(above)
    return ()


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
    if isinstance(value, enum.Enum):
        return "enum", type(value).__module__, type(value).__name__, value.name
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
            if isinstance(function := _imported(module, name), KERNEL_TYPES):
                return function
            raise ValueError(f"{module}.{name} is no @triton.jit function that has been imported")
        case "enum", [module, name, member]:
            if isinstance(members := _imported(module, name), enum.EnumType):
                return members.__members__[member]
            raise ValueError(f"{module}.{name} is no enum that has been imported")
    raise ValueError(f"{kind!r} is no kind of argument")


def _imported(module: str, name: str) -> Any:
    # Not getattr, with which a module may import another.
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)
