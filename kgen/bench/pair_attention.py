"""The benchmarks of pair attention. Its backward pass, the bias's gradient included, is timed with the forward one."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kgen
from kgen.autotune import Workload
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, copy_of, judge_by_errors
from kgen.ops.pair_attention import workloads
from kgen.ops.pair_attention.op import PairAttention

Attend = Callable[..., Tensor]
"""Takes query, key, value, bias, mask and gate."""

_NAMES = "dq", "dk", "dv", "dbias", None, "dgate"
SCORES_AT_ONCE = 1 << 25


def _timed(attend: Attend, *args: Any, wide_bias: bool = False) -> Run:
    """A forward case has seven arguments, and in a backward case dout comes next."""
    tensors = list(args[:6])
    if wide_bias:
        tensors[3] = tensors[3].float()
    if len(args) == 7:
        return partial(attend, *tensors)
    tensors, leaves = _with_leaves(tensors)
    return lambda: (out := attend(*tensors), *torch.autograd.grad(out, leaves, args[7]))


def _with_leaves(tensors: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    pairs = zip(_NAMES, tensors, strict=True)
    tensors = [tensor.detach().requires_grad_() if name and tensor is not None else tensor for name, tensor in pairs]
    return tensors, [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def _gated(out: Tensor, gate: Tensor | None) -> Tensor:
    return out if gate is None else out * gate.sigmoid()


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or mask.is_floating_point():
        return scores if mask is None else scores + mask
    return scores.masked_fill(~mask, max(-1e9, torch.finfo(scores.dtype).min))


def _plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, gate: Tensor | None) -> Tensor:
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    weights = _masked(scores if bias is None else scores + bias, mask).softmax(-1)
    return _gated(weights.to(v.dtype) @ v, gate)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, gate: Tensor | None) -> Tensor:
    """It takes one mask, so the bias is written out for every row."""
    added = _masked(q.new_zeros(1, 1, 1, 1, k.shape[-2]) if bias is None else bias.to(q.dtype), mask)
    added = added.expand(*q.shape[:2], -1, -1, -1)
    out = scaled_dot_product_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), added.flatten(0, 1))
    return _gated(out.unflatten(0, q.shape[:2]), gate)


def _cuequivariance(*args: Any) -> Run | None:
    """It gets its bias in float32, or it would pay for a cast."""
    query, _, _, bias, mask = args[:5]
    if not query.is_cuda or bias is None or (mask is not None and mask.is_floating_point()):
        return None
    triangle_attention = importlib.import_module("cuequivariance_ops_torch").triangle_attention
    return _timed(lambda *tensors: _gated(triangle_attention(*tensors[:5]), tensors[5]), *args, wide_bias=True)


def _limit(*args: Any) -> tuple[str, Run]:
    """A copy of what the call must read and write. Small heads are far from it: they wait for exp."""
    query, key = args[:2]
    return copy_of((2 * query.nbytes + 2 * key.nbytes) * (1 if len(args) == 7 else 3), query.device)


def _last_head(tensor: Tensor) -> Tensor:
    return tensor[-1:, :, -1:]


def _exact(args: Sequence[Any]) -> dict[str, Tensor]:
    """The output and gradients of the last head in float64, by autograd, some rows at a time."""
    cut = [None if tensor is None else _last_head(tensor) for tensor in args[:6]]
    tensors, leaves = _with_leaves([t.double() if t is not None and t.is_floating_point() else t for t in cut])
    rows, outs = max(1, SCORES_AT_ONCE // (args[0].shape[-2] * args[1].shape[-2])), []
    for start in range(0, args[0].shape[1], rows):
        part = [t if t is None or t.shape[1] == 1 else t[:, start : start + rows] for t in tensors]
        out = PairAttention.operator.reference(*part, args[6])[0]
        if len(args) > 7:
            out.backward(_last_head(args[7])[:, start : start + rows].double())
        outs.append(out.detach())
    names = [name for name, tensor in zip(_NAMES, tensors, strict=True) if name and tensor is not None]
    gradients = {name: leaf.grad for name, leaf in zip(names, leaves, strict=True) if leaf.grad is not None}
    return {"out": torch.cat(outs, 1), **gradients}


def _judge(*args: Any) -> Judge:
    """A peer that was given a wider bias has its gradient rounded to the case's dtype."""
    widest = args[0].dtype if args[3] is None else args[3].dtype
    return judge_by_errors(_exact(args), lambda result: _last_head(result).to(widest), args[0].dtype)


def _topic(suffix: str, workload: Workload) -> str:
    special = {"ragged": workloads.RAGGED, "long": workloads.LONG}
    return next((name for name, shapes in special.items() if workload.shape in shapes), "Evoformer") + suffix


def _benchmark(suffix: str) -> Benchmark:
    return Benchmark(
        ours=partial(_timed, kgen.pair_attention),
        limit=_limit,
        peers={
            "torch": Peer(partial(_timed, _plain)),
            "SDPA": Peer(partial(_timed, _sdpa)),
            "cuEquivariance": Peer(_cuequivariance, "cuequivariance_ops_torch"),
        },
        judge=_judge,
        is_case=lambda workload: True,
        host_workload=Workload((1, 2, 256, 32), torch.bfloat16),
        topic=partial(_topic, suffix),
        inputs=lambda *args: args[:8],
    )


BENCHMARKS = {"pair_attention": _benchmark(""), "pair_attention.backward": _benchmark(", timed with the forward pass")}
