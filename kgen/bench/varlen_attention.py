"""The benchmarks of packed and paged attention. The backward pass is timed with the forward one, through autograd."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.autotune import Workload
from kgen.bench.attention import RIDGE, flash_4, matmul_of
from kgen.bench.benchmark import Benchmark, Judge, Peer, Run, Verdict, copy_of, judge_by_errors, runs_cute
from kgen.ops.attention.references import is_seen
from kgen.ops.varlen_attention import references
from kgen.ops.varlen_attention.op import VarlenAttention, VarlenAttentionBackward

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
FLASHINFER_WORKSPACE = 256 << 20


def _timed(make: Callable[[Any], Attend | None], definition: Any, *args: Any) -> Run | None:
    if (attend := make(call := definition(*args))) is None:
        return None
    if definition is VarlenAttention:
        return partial(attend, *args[:3])
    leaves = [tensor.detach().requires_grad_() for tensor in args[:3]]
    return lambda: (out := attend(*leaves), *torch.autograd.grad(out, leaves, call.dout))


def _kgen(call: Any) -> Attend:
    options = call.options
    given = {"window": (options.left, options.right), "softcap": options.softcap, "dropout_p": options.dropout_p}
    given |= {"sinks": call.sinks, "kv_lengths": call.lengths}
    if call.table is not None:
        given |= {"block_table": call.table, "k_scale": call.k_scale, "v_scale": call.v_scale}
    batch = call.query_offsets, call.key_offsets, call.most_queries, call.most_keys
    return lambda q, k, v: kgen.varlen_attention(q, k, v, *batch, **given)


def _is_plain(call: Any) -> bool:
    """Causal or not, in a half type, and with nothing else."""
    options = call.options
    has_more = options.left is not None or options.right or options.softcap or options.dropout_p
    return call.query.is_cuda and call.key.element_size() == 2 and not has_more and call.sinks is None


def _flash_2(call: Any) -> Attend | None:
    if not _is_plain(call) or call.table is not None or call.query.shape[-1] > 256:
        return None
    batch = call.query_offsets, call.key_offsets, call.most_queries, call.most_keys
    is_causal = call.options.right == 0
    return lambda q, k, v: torch.ops.aten._flash_attention_forward(q, k, v, *batch, 0.0, is_causal, False)[0]


def _flash_4(call: Any) -> Attend | None:
    if not _is_plain(call) or not runs_cute(call.query):
        return None
    given = {"cu_seqlens_q": call.query_offsets, "max_seqlen_q": call.most_queries, "max_seqlen_k": call.most_keys}
    if call.table is None:
        given |= {"cu_seqlens_k": call.key_offsets}
    else:
        given |= {"seqused_k": call.lengths, "page_table": call.table}
    function = flash_4().flash_attn_varlen_func
    return lambda q, k, v: function(q, k, v, causal=call.options.right == 0, **given)[0]


def _flashinfer(call: Any) -> Attend | None:
    """Its planning, which it does on the host for each step, is not timed."""
    if not _is_plain(call) or isinstance(call, VarlenAttentionBackward):
        return None
    flashinfer, table = importlib.import_module("flashinfer"), call.table
    workspace = torch.zeros(FLASHINFER_WORKSPACE, dtype=torch.uint8, device=call.query.device)
    heads, is_causal = (call.query.shape[1], *call.key.shape[-2:]), call.options.right == 0
    dtypes = {"q_data_type": call.query.dtype, "kv_data_type": call.key.dtype}
    if table is None:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(call.query_offsets, call.key_offsets, *heads, causal=is_causal, **dtypes)
        return wrapper.run
    page_size = call.key.shape[1]
    counts = (call.lengths + page_size - 1) // page_size
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    live = table[torch.arange(table.shape[1], device=table.device) < counts[:, None]]
    pages = starts, live, (call.lengths - 1) % page_size + 1, *heads, page_size
    if call.most_queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
        wrapper.plan(*pages, **dtypes)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        wrapper.plan(call.query_offsets, *pages, causal=is_causal, **dtypes)
    return lambda q, k, v: wrapper.run(q, (k, v))


def _apart(call: Any) -> Attend | None:
    """kgen itself, on the sequences that decode and then on the last one's chunk."""
    if call.table is None or call.most_queries == 1:
        return None
    count, offsets = len(call.lengths) - 1, call.query_offsets
    decode = replace(call, query_offsets=offsets[:-1], lengths=call.lengths[:-1], table=call.table[:-1], most_queries=1)
    last = {"lengths": call.lengths[-1:].clone(), "table": call.table[-1:].clone()}
    first, second = _kgen(decode), _kgen(replace(call, query_offsets=offsets[-2:] - count, **last))
    # Only the chunk's result is judged, so joining the two need not be timed.
    return lambda q, k, v: (first(q[:count], k, v), second(q[count:], k, v))[1]


def _limit(definition: Any, *args: Any) -> tuple[str, Run]:
    """A matmul of as many operations as the visible scores need, or a copy of the live bytes if that takes longer."""
    call, scores, keys = definition(*args), 0, 0
    for sequence in references.sequences_of(call):
        count, length = sequence.queries.stop - sequence.queries.start, sequence.length
        i, j = (torch.arange(n, device=call.query.device) for n in (count, length))
        scores, keys = scores + int(is_seen(i[:, None], j, count, length, call.options).sum()), keys + length
    products, passes = (2, 1) if definition is VarlenAttention else (7, 3)
    operations = 2 * products * scores * call.query.shape[1:].numel()
    moved = 2 * passes * (call.query.nbytes + keys * call.key.shape[-2:].numel() * call.key.element_size())
    return copy_of(moved, call.query.device) if operations < RIDGE * moved else matmul_of(operations, call.query)


def _judge(definition: Any, *args: Any) -> Judge:
    """By the last sequence, which is counted from the end of the tokens."""
    call = definition(*args)
    if call.options.dropout_p:
        return lambda result, slack: Verdict(None)  # each draws its own. The tuner has checked kgen's.
    last = references.sequences_of(call)[-2]
    count, is_forward = last.queries.stop - last.queries.start, definition is VarlenAttention
    dense = references.forward_call(call, last)
    group = call.query.shape[1] // call.key.shape[-2]
    q, k, v = (
        tensor[:, -heads:].double().requires_grad_(not is_forward)
        for tensor, heads in zip(dense, (group, 1, 1), strict=False)
    )
    out = replace(
        dense, query=q, key=k, value=v, sinks=None if call.sinks is None else call.sinks[-group:]
    ).reference()[0]
    if not is_forward:
        out.backward(call.dout[-count:, -group:].transpose(0, 1)[None].double())
    exact = {"out": out.detach()} | ({} if is_forward else {"dq": q.grad, "dk": k.grad, "dv": v.grad})

    def cut(tensor: Tensor) -> Tensor:
        return tensor[-count:, -tensor.shape[1] // call.key.shape[-2] :].transpose(0, 1)[None]

    return judge_by_errors(exact, cut, call.query.dtype)


def _topic(workload: Workload) -> str:
    if "page_size" not in workload.options:
        return "packed"
    return "mixed" if "chunk" in workload.options else "float8 cache" if "float8" in workload.options else "decoding"


def _benchmark(definition: Any, topic: Callable[[Workload], str], **more_peers: Peer) -> Benchmark:
    def timed(make: Callable[[Any], Attend | None]) -> Any:
        return partial(_timed, make, definition)

    return Benchmark(
        ours=timed(_kgen),
        limit=partial(_limit, definition),
        peers={
            "Flash-2": Peer(timed(_flash_2)),
            "Flash-4": Peer(timed(_flash_4), "flash_attn", compiles_ahead=True, distribution="flash-attn-4"),
            **more_peers,
        },
        judge=partial(_judge, definition),
        is_case=lambda workload: True,
        host_workload=Workload((16, 4, 4, 8, 64), torch.bfloat16),
        topic=topic,
    )


BENCHMARKS = {
    "varlen_attention": _benchmark(
        VarlenAttention,
        _topic,
        FlashInfer=Peer(partial(_timed, _flashinfer, VarlenAttention), "flashinfer"),
        apart=Peer(partial(_timed, _apart, VarlenAttention)),
    ),
    "varlen_attention.backward": _benchmark(VarlenAttentionBackward, lambda _: "packed, timed with the forward pass"),
}
