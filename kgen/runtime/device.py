"""Facts about the device that a call runs on."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch

from kgen.runtime.compat import INTERPRETING, active_driver, current_device


class Gpu(NamedTuple):
    name: str
    capability: str


@cache
def identify(device: torch.device) -> Gpu:
    if INTERPRETING or device.type != "cuda":
        return Gpu("interpreter" if INTERPRETING else device.type, "")
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, f"{properties.major}.{properties.minor}")


class Chip(NamedTuple):
    capability: tuple[int, int]
    """Such as (9, 0) for an H100. It is (0, 0) where there is no NVIDIA GPU."""
    sm_count: int


INTERPRETER = Chip((0, 0), 3)


def current_gpu() -> Chip:
    """The GPU that a variant is being planned for."""
    return INTERPRETER if INTERPRETING else _chip(active := active_driver(), active.get_current_device())


@cache
def _chip(active: Any, index: int) -> Chip:
    target, sm_count = active.get_current_target(), active.utils.get_device_properties(index)["multiprocessor_count"]
    return Chip(divmod(target.arch, 10) if target.backend == "cuda" else (0, 0), sm_count)


def same_generation(capability: str, other: str) -> bool:
    return capability.partition(".")[0] == other.partition(".")[0]


def require_capability(operator: str, least: tuple[int, int], device: torch.device) -> None:
    gpu = identify(device)
    if any(least) and gpu.capability and tuple(map(int, gpu.capability.split("."))) < least:
        wanted = ".".join(map(str, least))
        raise ValueError(f"{operator} needs compute capability {wanted} or later, and {gpu.name} has {gpu.capability}")


def goes_to_torch(device: torch.device) -> bool:
    """Whether an operator leaves this device's tensors to torch. It never does for a GPU."""
    if device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"kgen runs on CUDA GPUs, and this tensor is on {device}")
    return device.type == "meta" or (device.type == "cpu" and not INTERPRETING)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


_NOTHING = nullcontext()


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    is_other = device.type == "cuda" and (not torch.cuda.is_initialized() or device.index != current_device())
    return torch.cuda.device(device) if is_other else _NOTHING


@cache
def gpu_to_watch(device: torch.device) -> int | None:
    """The index that a launch must compare with the current GPU's, or None where the two cannot differ."""
    return device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from tensors_in(value)
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):  # a descriptor, or `triton.reinterpret`
            yield base


def device_of(values: Iterable[Any]) -> torch.device:
    """The GPU of the first tensor that is on one: a kernel may also read pinned memory, or its peers'."""
    devices = [tensor.device for tensor in tensors_in(values)] or [default_device()]
    return next((device for device in devices if device.type == "cuda"), devices[0])
