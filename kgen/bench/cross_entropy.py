"""The benchmarks of cross-entropy. Its backward pass is timed with the forward one, as in training."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import kgen
from kgen.autotune import Workload
from kgen.autotune.tuner.accuracy import as_tuple
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, compiled, copy_of, judge_by_errors
from kgen.runtime.buffer import buffer_of
from kgen.strides import broadcast_strides

Loss = Callable[..., Tensor]
"""Takes the logits, the labels and the classes' weights."""

CHECKED_ELEMENTS = 1 << 20


def _timed(make: Callable[..., Loss | None], *args: Any) -> Run | None:
    """A backward case ends with dy and the totals. It is a mean unless dy differs by row."""
    x, target, weight, ignore_index, reduction, dtype, smoothing = args
    if not (is_forward := isinstance(reduction, str)):
        reduction, dtype = "none" if any(broadcast_strides(buffer_of(args[4]))) else "mean", args[4].dtype
    if (loss := make(x, weight, ignore_index, reduction, dtype, smoothing)) is None:
        return None
    # Liger writes the gradient over the logits.
    leaf = (x.clone() if make is _liger else x.detach()).requires_grad_(not is_forward)
    if is_forward:
        return partial(loss, leaf, target, weight)
    dy = args[4] if reduction == "none" else None
    return lambda: (out := loss(leaf, target, weight), *torch.autograd.grad(out, leaf, dy))


def _kgen(x: Tensor, weight: Any, ignore_index: int, reduction: str, dtype: torch.dtype, smoothing: float) -> Loss:
    return partial(
        kgen.cross_entropy, ignore_index=ignore_index, reduction=reduction, dtype=dtype, label_smoothing=smoothing
    )


def _torch(x: Tensor, weight: Any, ignore_index: int, reduction: str, dtype: torch.dtype, smoothing: float) -> Loss:
    wide = torch.promote_types(x.dtype, dtype)

    def loss(x: Tensor, target: Tensor, weight: Any) -> Tensor:
        weight = None if weight is None else weight.to(wide)
        return cross_entropy(
            x.to(wide), target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
        )

    return loss


def _compiled(x: Tensor, *options: Any) -> Loss | None:
    return compiled(_torch(x, *options), x, *options) if x.is_cuda else None


def _liger(
    x: Tensor, weight: Any, ignore_index: int, reduction: str, dtype: torch.dtype, smoothing: float
) -> Loss | None:
    if not x.is_cuda or x.ndim != 2 or dtype != x.dtype:
        return None
    apply = importlib.import_module("liger_kernel.ops.cross_entropy").LigerCrossEntropyFunction.apply
    return lambda x, target, weight: apply(x, target, weight, ignore_index, 0.0, smoothing, reduction)[0]


def _limit(x: Tensor, target: Tensor, *options: Any) -> tuple[str, Run]:
    read = x.nbytes + target.nbytes
    return copy_of(read if isinstance(options[2], str) else 2 * read + x.nbytes, x.device)


def _judge(x: Tensor, target: Tensor, weight: Any, *options: Any) -> Judge:
    run = _timed(_torch, x.double(), target, None if weight is None else weight.double(), *options)
    assert run is not None

    def last_part(tensor: Tensor) -> Tensor:
        return tensor.detach().flatten()[-CHECKED_ELEMENTS:].clone()

    exact = dict(zip(("loss", "gradient"), map(last_part, as_tuple(run())), strict=False))
    return judge_by_errors(exact, last_part, x.dtype)


def _benchmark(topic: str) -> Benchmark:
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
        is_case=lambda workload: True,
        host_workload=Workload((8, 128), torch.bfloat16),
        topic=lambda workload: topic,
    )


BENCHMARKS = {"cross_entropy": _benchmark(""), "cross_entropy.backward": _benchmark("timed with the forward pass")}
