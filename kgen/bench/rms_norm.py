"""The benchmarks of RMSNorm. Its backward pass is timed with the forward one, through autograd, as in training."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

import kgen
from kgen.autotune import Workload
from kgen.autotune.tuner.accuracy import as_tuple
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, compiled, copy_of, judge_by_errors
from kgen.ops.rms_norm.op import TOKENS

Normalise = Callable[[Tensor, Any, Any], Any]
"""Takes the input, the weight and the residual."""

CHECKED_ROWS = 64


def _timed(make: Callable[..., Normalise | None], *args: Any) -> Run | None:
    """A forward case has six arguments. In a backward case dy comes next, and the residual is dtotal too."""
    x, shape, weight, eps, residual, round_first = args[:6]
    if (normalise := make(x, shape, weight, eps, residual, round_first)) is None:
        return None
    if len(args) == 6:
        return partial(normalise, x, weight, residual)
    inputs: Any = [None if tensor is None else tensor.detach().requires_grad_() for tensor in (x, weight, residual)]
    leaves = [tensor for tensor in inputs if tensor is not None]
    incoming = [tensor.clone() for tensor in (args[6], residual) if tensor is not None]  # Liger writes over them
    return lambda: (*(out := as_tuple(normalise(*inputs))), *torch.autograd.grad(out, leaves, incoming))


def _kgen(x: Tensor, shape: Any, weight: Any, eps: float, residual: Any, round_first: bool) -> Normalise:
    return lambda x, weight, residual: kgen.rms_norm(
        x, shape, weight, eps, residual=residual, round_before_weight=round_first
    )


def _torch(x: Tensor, shape: Any, weight: Any, eps: float, residual: Any, round_first: bool) -> Normalise:
    def normalise(x: Tensor, weight: Any, residual: Any) -> Any:
        total = x if residual is None else x + residual
        is_apart = round_first and weight is not None
        y = (
            (rms_norm(total, shape, None, eps) * weight).to(x.dtype)
            if is_apart
            else rms_norm(total, shape, weight, eps)
        )
        return y if residual is None else (y, total)

    return normalise


def _compiled(x: Tensor, *options: Any) -> Normalise | None:
    return compiled(_torch(x, *options), x, *options) if x.is_cuda else None


def _liger(x: Tensor, shape: Any, weight: Any, eps: float, residual: Any, round_first: bool) -> Normalise | None:
    if not x.is_cuda or len(shape) > 1 or weight is None:
        return None
    mode = "llama" if round_first else "gemma"
    if residual is None:
        plain = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction.apply
        return lambda x, weight, residual: plain(x, weight, eps, 0.0, mode)
    fused = importlib.import_module("liger_kernel.ops.fused_add_rms_norm").LigerFusedAddRMSNormFunction.apply
    return lambda x, weight, residual: fused(x, residual, weight, eps, 0.0, mode)


def _limit(*args: Any) -> tuple[str, Run]:
    passes = 2 + 2 * (args[4] is not None) if len(args) == 6 else 5 + 3 * (args[4] is not None)
    return copy_of(passes * args[0].nbytes, args[0].device)


def _judge(*args: Any) -> Judge:
    shape, run = args[1], _timed(_torch, *(arg.double() if isinstance(arg, Tensor) else arg for arg in args))
    assert run is not None

    def last_rows(tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(-1, *shape)[-CHECKED_ROWS:].clone()

    exact = {f"result {place}": last_rows(result) for place, result in enumerate(as_tuple(run()))}
    return judge_by_errors(exact, last_rows, args[0].dtype)


def _benchmark(suffix: str) -> Benchmark:
    def ours(*args: Any) -> Any:
        return _timed(_kgen, *args)

    return Benchmark(
        ours=ours,
        limit=_limit,
        peers={
            "torch": Peer(partial(_timed, _torch)),
            "torch.compile": Peer(partial(_timed, _compiled), compiles_ahead=True),
            "Liger": Peer(partial(_timed, _liger), "liger_kernel", compiles_ahead=True),
        },
        judge=_judge,
        is_case=lambda workload: workload.dtype == torch.bfloat16,
        host_workload=Workload((8, 128), torch.bfloat16),
        topic=lambda workload: ("tokens" if workload in TOKENS else "other shapes") + suffix,
    )


BENCHMARKS = {"rms_norm": _benchmark(""), "rms_norm.backward": _benchmark(", timed with the forward pass")}
