"""The benchmarks of attention. Its backward pass is timed with the forward one, through autograd, as in training."""

import importlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kgen
from kgen.autotune import Workload
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, Verdict, compiled, copy_of, judge_by_errors, runs_cute
from kgen.ops.attention import references, workloads
from kgen.ops.attention.op import Attention
from kgen.ops.attention.options import Options

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# Below so many operations to a byte, an H100 waits for memory.
RIDGE = 250
MATMUL_SIZE = 4096
SCORES_AT_ONCE = 1 << 25


def _is_forward(args: Sequence[Any]) -> bool:
    """Both passes start with the same seven arguments. In a backward one, dout is next."""
    return not isinstance(args[7], Tensor)


def _timed(make: Callable[..., Attend | None], *args: Any) -> Run | None:
    if (attend := make(*args[:5], args[6])) is None:
        return None
    if _is_forward(args):
        return partial(attend, *args[:3])
    leaves = [tensor.detach().requires_grad_() for tensor in args[:3]]
    return lambda: (out := attend(*leaves), *torch.autograd.grad(out, leaves, args[7]))


def _kgen(
    deterministic: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lengths: Tensor | None, options: Options
) -> Attend:
    return partial(
        kgen.attention,
        attn_mask=mask,
        dropout_p=options.dropout_p,
        enable_gqa=True,
        causal_align="bottom_right" if options.bottom_right else "top_left",
        window=None if options.left is None and options.right is None else (options.left, options.right),
        softcap=options.softcap,
        kv_lengths=lengths,
        deterministic=deterministic,
    )


def _seen(queries: int, keys: int, options: Options, device: torch.device) -> Tensor:
    i, j = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    return references.is_seen(i, j, queries, keys, options)


def _sdpa(
    backend: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: Any, options: Options
) -> Attend | None:
    """A band that is not plainly causal becomes a mask. kv_lengths are full, and need none."""
    is_causal = (options.left, options.right, options.bottom_right) == (None, 0, False) and mask is None
    if not is_causal and (options.left, options.right) != (None, None):
        seen = _seen(q.shape[-2], k.shape[-2], options, q.device)
        hidden = -math.inf if mask is None or mask.is_floating_point() else False
        mask = (q.new_zeros(()) if mask is None else mask).where(seen, hidden)
    # This backend has no grouped heads. It is the only fused one for heads of 512, so it gets copies of K and V.
    copies = q.shape[1] // k.shape[1] if backend == SDPBackend.EFFICIENT_ATTENTION else 1
    given = mask, options.dropout_p, is_causal, q.shape[1] != k.shape[1] * copies

    def copied(tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(copies, 1) if copies > 1 else tensor

    if options.softcap or (
        backend and not (q.is_cuda and _CAN_USE[backend](cuda.SDPAParams(q, copied(k), copied(v), *given)))
    ):
        return None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return scaled_dot_product_attention(q, copied(k), copied(v), *given[:3], enable_gqa=given[3])

    return attend


_CAN_USE: dict[SDPBackend, Callable[[Any], bool]] = {
    SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
    SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
    SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention,
}


def _call_flex(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any) -> Any:
    return flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True)


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: Any, options: Options) -> Attend | None:
    if not q.is_cuda or options.dropout_p:
        return None
    queries, keys, softcap = q.shape[-2], k.shape[-2], options.softcap

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if mask is None:
            return score
        return (
            score + mask[batch, 0, i, j] if mask.is_floating_point() else score.where(mask[batch, 0, i, j], -math.inf)
        )

    def mask_mod(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return references.is_seen(i, j, queries, keys, options)

    has_band = (options.left, options.right) != (None, None)
    block_mask = create_block_mask(mask_mod, None, None, queries, keys, q.device) if has_band else None
    return partial(compiled(_call_flex, q, k), score_mod=score_mod, block_mask=block_mask)


def flash_4() -> Any:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # its disk cache, which it reads on import
    return importlib.import_module("flash_attn.cute")


def _flash_4(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: Any, options: Options) -> Attend | None:
    """Its diagonal is always the bottom right one, and its tensors are [batch, tokens, heads, size]."""
    band = options.left, options.right
    has_other_diagonal = band != (None, None) and not options.bottom_right and q.shape[-2] != k.shape[-2]
    takes_tensors = runs_cute(q) and q.element_size() == 2 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    if not takes_tensors or has_other_diagonal or mask is not None or options.dropout_p:
        return None
    function = flash_4().flash_attn_func
    is_causal = band == (None, 0)
    given = {"causal": is_causal, "window_size": (None, None) if is_causal else band, "softcap": options.softcap or 0.0}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, _ = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **given)
        return out.transpose(1, 2)

    return attend


def _limit(*args: Any) -> tuple[str, Run]:
    """A matmul of as many operations as the visible scores need, or a copy of as many bytes if that takes longer."""
    q, k, v = args[:3]
    products, passes = (2, 1) if _is_forward(args) else (7, 3)
    scores = int(_seen(q.shape[-2], k.shape[-2], args[6], q.device).sum()) * q.shape[:2].numel()
    operations, moved = 2 * products * scores * q.shape[-1], passes * (2 * q.nbytes + k.nbytes + v.nbytes)
    return copy_of(moved, q.device) if operations < RIDGE * moved else matmul_of(operations, q)


def matmul_of(operations: int, q: Tensor) -> tuple[str, Run]:
    left, right = (
        q.new_empty(rows, MATMUL_SIZE).normal_() for rows in (operations // (2 * MATMUL_SIZE**2), MATMUL_SIZE)
    )
    return "matmul", partial(torch.matmul, left, right.T)


def _last_group(tensor: Tensor, kv_heads: int) -> Tensor:
    return tensor[-1:, -max(1, tensor.shape[1] // kv_heads) :]


def _exact(args: Sequence[Any]) -> list[Tensor]:
    """The output and gradients of the last group of heads in float64, by autograd, some queries at a time."""
    kv_heads, mask, lengths, options = args[1].shape[1], args[3], args[4], args[6]
    q, k, v = (_last_group(tensor, kv_heads).double().requires_grad_(not _is_forward(args)) for tensor in args[:3])
    fixed = None if mask is None else _last_group(mask, kv_heads), None if lengths is None else lengths[-1:], None
    step, outs = max(1, SCORES_AT_ONCE // (q.shape[1] * k.shape[2])), []
    for start in range(0, q.shape[2], step):
        queries = slice(start, start + step)
        out = references.forward(Attention(q, k, v, *fixed, options), references.Region(queries=queries))[0]
        if not _is_forward(args):
            out.backward(_last_group(args[7], kv_heads)[:, :, queries].double())
        outs.append(out.detach())
    return [torch.cat(outs, 2), *(tensor.grad for tensor in (q, k, v) if tensor.grad is not None)]


def _judge(*args: Any) -> Judge:
    if args[6].dropout_p:
        return lambda result, slack: Verdict(None)  # each draws its own. The tuner has checked kgen's.
    exact = dict(zip(["out", "dq", "dk", "dv"], _exact(args), strict=False))
    return judge_by_errors(exact, partial(_last_group, kv_heads=args[1].shape[1]), args[0].dtype)


def _is_case(workload: Workload) -> bool:
    dtype = torch.float16 if "mask" in workload.options else torch.bfloat16
    return workload.dtype == dtype and "deterministic" not in workload.options


def _topic(workload: Workload) -> str:
    if workload.dtype == torch.float32:
        return "fp32"
    if workload.shape[-1] > 256:
        return "heads of 512"
    if "mask" in workload.options:
        return "with a mask"
    if workload.options.keys() & {"window", "softcap"}:
        return "with a window or a softcap"
    return "decoding" if _is_decoding(workload) else "prefill"


def _is_decoding(workload: Workload) -> bool:
    return len(workload.shape) == 6 and workload.shape[-3] == 1


def _unordered(workload: Workload) -> Mapping[str, Any]:
    """For prefill in a half type, unless the case itself chooses."""
    is_plain = workload.options.keys().isdisjoint({"mask", "window", "softcap", "deterministic"})
    return workloads.UNORDERED if is_plain and _topic(workload) == "prefill" else {}


def _benchmark(topic: Callable[[Workload], str]) -> Benchmark:
    def ours(*args: Any) -> Any:
        *_, deterministic, sinks = args
        if sinks is not None:
            raise ValueError("`kgen bench attention` has no peer for sinks: measure them with varlen_attention")
        return _timed(partial(_kgen, deterministic), *args)

    backends = {
        "SDPA": None,
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
        "Flash-2": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    }
    peers = {name: Peer(partial(_timed, partial(_sdpa, backend))) for name, backend in backends.items()}
    peers["Flash-4"] = Peer(partial(_timed, _flash_4), "flash_attn", compiles_ahead=True, distribution="flash-attn-4")
    return Benchmark(
        ours=ours,
        limit=_limit,
        peers=peers | {"Flex": Peer(partial(_timed, _flex), compiles_ahead=True)},
        judge=_judge,
        is_case=_is_case,
        host_workload=Workload((1, 4, 4, 1, 128, 64), torch.bfloat16),
        more_cases=workloads.FLOAT32 + workloads.WIDE,
        topic=topic,
    )


BENCHMARKS = {
    "attention": _benchmark(_topic),
    "attention.backward": replace(
        _benchmark(lambda workload: f"{_topic(workload)}, timed with the forward pass"), opt_in=_unordered
    ),
}
