"""Other implementations of kgen's operators. Each takes the operator's own arguments, and gives a call to time."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.autotune import Operator
from kgen.dtypes import short_name

Run = Callable[[], Any]
Prepare = Callable[..., Run | None]
"""Gives None for arguments that the peer does not support."""


@dataclass(frozen=True)
class Peer:
    prepare: Prepare
    package: str = "torch"
    compiles_ahead: bool = False
    """It compiles into a disk cache, and keeps no timings, so other processes can warm it up."""

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def ours(operator: Operator, args: list[Any]) -> Run:
    """Through the public function where there is one, so that its host time counts."""
    function = getattr(kgen, operator.name, None)
    return partial(function, *args[:2]) if function else partial(operator, *args)


def limit(operator: Operator, args: list[Any]) -> tuple[str, Run]:
    """The plainest torch kernel that moves as many bytes."""
    first, second = args[:2]
    if operator.name == "logsumexp":
        return "sum", first.sum
    if isinstance(second, Tensor) and second.shape == first.shape:
        return "add", partial(torch.add, first, second, out=torch.empty_like(first))
    return "copy", partial(torch.empty_like(first).copy_, first)


def peers_of(operator: Operator) -> Mapping[str, Peer]:
    function = _TORCH.get(operator.name, operator.reference)
    return {
        "torch": Peer(partial(_eager, operator.name, function)),
        "torch.compile": Peer(partial(_compiled, function), compiles_ahead=True),
        **_OTHERS.get(operator.name, {}),
    }


def _softmax(x: Tensor, dim: int, *defaults: None) -> Tensor:
    return torch.softmax(x, dim)


def _log_softmax(x: Tensor, dim: int, *defaults: None) -> Tensor:
    return torch.log_softmax(x, dim)


def _logsumexp(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return torch.logsumexp(x, dim, keepdim)


def _softmax_backward(y: Tensor, dy: Tensor, dim: int, dtype: torch.dtype, scale: None) -> Tensor:
    return torch.ops.aten._softmax_backward_data(dy, y, dim, dtype)


def _log_softmax_backward(y: Tensor, dy: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch.ops.aten._log_softmax_backward_data(dy, y, dim, dtype)


def _eager(name: str, function: Callable[..., Tensor], *args: Any) -> Run:
    """Called as `ours` is: with no wrapper where torch has the public function."""
    return partial(getattr(torch, name), *args[:2]) if hasattr(torch, name) else partial(function, *args)


def _compiled(function: Callable[..., Tensor], *args: Any) -> Run | None:
    if not args[0].is_cuda:
        return None
    # Inductor may time its own configs. What it found while other processes kept the GPU busy must not be kept.
    options: Any = {"autotune_local_cache": False}
    # Its own code object for each case, or Dynamo would stop compiling after eight of them.
    name = f"{function.__name__}_{short_name(args[0].dtype)}_{'x'.join(map(str, args[0].shape))}"
    copy = FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
    return partial(torch.compile(copy, dynamic=False, fullgraph=True, options=options), *args)


def _flag_gems(x: Tensor, dim: int, *defaults: None) -> Run | None:
    return partial(importlib.import_module("flag_gems.ops.softmax").softmax, x, dim) if x.is_cuda else None


def _liger(x: Tensor, dim: int, *defaults: None) -> Run | None:
    if not x.is_cuda or dim % x.ndim != x.ndim - 1:
        return None
    forward = importlib.import_module("liger_kernel.ops.softmax")._softmax_forward
    return lambda: forward(x)[0]


_TORCH: dict[str, Callable[..., Tensor]] = {
    "softmax": _softmax,
    "softmax.backward": _softmax_backward,
    "log_softmax": _log_softmax,
    "log_softmax.backward": _log_softmax_backward,
    "logsumexp": _logsumexp,
}
_OTHERS = {
    "softmax": {
        "FlagGems": Peer(_flag_gems, "flag_gems", compiles_ahead=True),
        "Liger": Peer(_liger, "liger_kernel", compiles_ahead=True),
    },
}
