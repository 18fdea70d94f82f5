"""The benchmarks of softmax, log_softmax and logsumexp."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.autotune import Operator, Workload
from kgen.autotune.operators.registry import operators_named
from kgen.bench.benchmark import Benchmark, Peer, Run, compiled, copy_of, judge_by_reference, runs_cute

LINE_BYTES, VECTOR_BYTES = 128, 16
# Quack holds a row of each input in the shared memory of one cluster.
QUACKS_ROW_BYTES = 2 << 20


def _ours(operator: Operator, *args: Any) -> Run:
    function = getattr(kgen, operator.name, None)
    return partial(function, args[0], _dim(args[1])) if function else partial(operator, *args)


def _dim(dim: Any) -> Any:
    return dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim


def _limit(operator: Operator, first: Tensor, second: Any, *rest: Any) -> tuple[str, Run]:
    """On contiguous tensors whatever the case's layout, since torch is slower on others."""
    inputs = [first, second] if isinstance(second, Tensor) and second.shape == first.shape else [first]
    if not operator.name.startswith("logsumexp"):
        dim = rest[0] if isinstance(second, Tensor) else second
        if sum(_row_bytes(tensor, dim) for tensor in inputs) > _l2_bytes(first.device) / 2:
            return "3-pass copy", copy_of((2 * len(inputs) + 1) * first.nbytes, first.device)[1]
    dense = [tensor.contiguous() for tensor in inputs]
    if operator.name == "logsumexp":
        return "sum", dense[0].sum
    out = torch.empty_like(dense[0])
    return ("add", partial(torch.add, *dense, out=out)) if dense[1:] else ("copy", partial(out.copy_, dense[0]))


def _row_bytes(tensor: Tensor, dim: int) -> int:
    """A row that runs across memory is read with those that share its cache lines."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    side_by_side = math.prod(size for size, stride in steps if stride < tensor.stride(dim))
    return tensor.shape[dim] * min(side_by_side * tensor.element_size(), LINE_BYTES)


def _l2_bytes(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else math.inf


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


def _quack(function: str, dim: int, *tensors: Tensor) -> Run | None:
    """It takes matrices whose rows are whole, aligned vectors."""
    first, length = tensors[0], tensors[0].shape[-1]
    if not runs_cute(first) or dim % first.ndim != first.ndim - 1 or first.dtype == torch.float64:
        return None
    try:
        matrices = [tensor.view(-1, length) for tensor in tensors]
    except RuntimeError:  # its rows are not evenly spaced
        return None
    vector = VECTOR_BYTES // first.element_size()
    if length % vector or any(matrix.stride(0) % vector or matrix.stride(1) != 1 for matrix in matrices):
        return None
    if length * first.element_size() * len(tensors) > QUACKS_ROW_BYTES:
        return None
    call = getattr(importlib.import_module("quack.softmax"), function)
    return partial(call, *matrices) if first.ndim == 2 else lambda: call(*matrices).view(first.shape)


def _quack_forward(x: Tensor, dim: int, *defaults: None) -> Run | None:
    return _quack("softmax_fwd", dim, x)


def _quack_backward(y: Tensor, dy: Tensor, dim: int, dtype: torch.dtype, scale: None) -> Run | None:
    return _quack("softmax_bwd", dim, dy, y)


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
        "Quack": Peer(_quack_forward, "quack", compiles_ahead=True, distribution="quack-kernels"),
    },
    "softmax.backward": {"Quack": Peer(_quack_backward, "quack", compiles_ahead=True, distribution="quack-kernels")},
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
