"""The benchmarks of softmax, log_softmax and logsumexp."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.autotune import Operator, Workload
from kgen.autotune.operators.registry import operators_named
from kgen.bench.benchmark import Benchmark, Peer, Run, compiled, judge_by_reference


def _ours(operator: Operator, *args: Any) -> Run:
    function = getattr(kgen, operator.name, None)
    return partial(function, args[0], _dim(args[1])) if function else partial(operator, *args)


def _dim(dim: Any) -> Any:
    return dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim


def _limit(operator: Operator, first: Tensor, second: Any, *rest: Any) -> tuple[str, Run]:
    if operator.name == "logsumexp":
        return "sum", first.sum
    if isinstance(second, Tensor) and second.shape == first.shape:
        return "add", partial(torch.add, first, second, out=torch.empty_like(first))
    return "copy", partial(torch.empty_like(first).copy_, first)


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
    """Called as kgen's is: with no wrapper where torch has the public function."""
    return partial(getattr(torch, name), args[0], _dim(args[1])) if hasattr(torch, name) else partial(function, *args)


def _compiled(function: Callable[..., Tensor], *args: Any) -> Run | None:
    return partial(compiled(function, *args), *args) if args[0].is_cuda else None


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


def _benchmark(operator: Operator) -> Benchmark:
    function = _TORCH.get(operator.name, operator.reference)
    # fp16 runs as bf16 does, and would only make the run longer. So would more dtypes for what is not softmax.
    dtypes = (torch.bfloat16, torch.float32) if operator.name == "softmax" else (torch.bfloat16,)
    return Benchmark(
        ours=partial(_ours, operator),
        limit=partial(_limit, operator),
        peers={
            "torch": Peer(partial(_eager, operator.name, function)),
            "torch.compile": Peer(partial(_compiled, function), compiles_ahead=True),
            **_OTHERS.get(operator.name, {}),
        },
        judge=partial(judge_by_reference, operator),
        is_case=lambda workload: workload.dtype in dtypes,
        host_workload=Workload((8, 128), torch.float32),
    )


OPERATORS = operators_named(["softmax", "log_softmax", "logsumexp"])
BENCHMARKS = {operator.name: _benchmark(operator) for operator in OPERATORS}
