"""Attention over a packed batch, whose keys may lie in a paged cache, and its backward pass."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Problem, Workload, wrapper
from kgen.ops.arguments import autocast_dtype, count, dense, flag, lowered, wants_gradient
from kgen.ops.attention.checking import tame_scores
from kgen.ops.attention.hopper import GLUON_HAS_RUN
from kgen.ops.attention.op import incoming, summed_shares
from kgen.ops.attention.options import Options, gather_options, matmul_precision, uses_tf32
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.caches import cache_scale, resized
from kgen.ops.varlen_attention import references, synthetic, workloads
from kgen.ops.varlen_attention.hopper import HOPPER, HOPPER_BACKWARD
from kgen.ops.varlen_attention.plain import ONLINE_BACKWARD, SPLIT
from kgen.ops.varlen_attention.problems import check_shapes, describe_batch


@wrapper(settings=matmul_precision)
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each sequence of [tokens, heads, size] tensors. A diagonal goes through its last query and key.

    The options that `kgen.attention` has mean the same here.

    Args:
        cu_seqlens_q: Where each sequence's queries start, and then where the last ends.
        cu_seqlens_k: The same for the keys, or None with a `block_table`.
        max_seqlen_q: No sequence has more queries. It may be too large.
        kv_lengths: How many keys of each sequence are in use.
        block_table: Each sequence's pages, in a row. Then key and value are [pages, page size, heads, size].
        k_scale: A key is what the cache holds times this: a number, or a tensor with one for each key head.
        return_lse: Also return each query's log-sum-exp, as float32 [heads, tokens].
    """
    given = {"query": query, "key": key, "value": value, "cu_seqlens_q": cu_seqlens_q}
    optional = {"cu_seqlens_k": cu_seqlens_k, "kv_lengths": kv_lengths, "block_table": block_table, "sinks": sinks}
    for name, tensor in (given | {name: tensor for name, tensor in optional.items() if tensor is not None}).items():
        dense(name, tensor, query)
    if block_table is not None and any(map(wants_gradient, (query, key, value, sinks, k_scale, v_scale))):
        raise NotImplementedError("attention over a paged cache has no gradient: call it under torch.no_grad()")
    if block_table is None and (k_scale is not None or v_scale is not None):
        raise ValueError("k_scale and v_scale are for a paged cache, and there is no block_table")
    if dtype := autocast_dtype(query):
        query = lowered(query, dtype)
        if block_table is None:  # a cache is too large to copy
            key, value = lowered(key, dtype), lowered(value, dtype)
    options = gather_options(dropout_p, is_causal, scale, "bottom_right", window, softcap, uses_tf32(query))
    flag("return_lse", return_lse)
    call = VarlenAttention(
        query,
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_k,
        kv_lengths,
        sinks,
        VarlenAttention.draw_seed(query.device) if options.dropout_p else None,
        count("max_seqlen_q", max_seqlen_q),
        count("max_seqlen_k", max_seqlen_k),
        options,
        block_table,
        cache_scale("k_scale", k_scale, query),
        cache_scale("v_scale", v_scale, query),
    )
    found = call.run()
    return (found["out"], found["lse"]) if return_lse else found["out"]


class _Inputs(BuiltIn):
    query: Tensor
    key: Tensor
    value: Tensor
    query_offsets: Tensor
    key_offsets: Tensor | None
    lengths: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    most_queries: int | torch.SymInt
    most_keys: int | torch.SymInt
    options: Options

    def is_empty(self) -> bool:
        return not self.query.numel() or not self.key.numel()

    def condition(self) -> None:
        tame_scores(self.query, self.options)
        synthetic.fill(self)


class VarlenAttention(_Inputs, name="varlen_attention"):
    table: Tensor | None = None
    k_scale: float | Tensor = 1.0
    v_scale: float | Tensor = 1.0

    variants = (HOPPER, SPLIT) if GLUON_HAS_RUN else (SPLIT, HOPPER)  # as in kgen.ops.attention.op
    returns = "out", "lse"
    edge_cases = workloads.PACKED_EDGE_CASES + workloads.PAGED_EDGE_CASES
    workloads = workloads.PACKED + workloads.PAGED

    def outputs(self) -> list[Buffer]:
        check_shapes(self)
        tokens, heads, _ = self.query.shape
        return [Buffer((tokens, heads, self.value.shape[-1]), self.query.dtype), Buffer((heads, tokens), torch.float32)]

    def describe(self, out: Buffer, lse: Buffer) -> Problem:
        return describe_batch(self, {"out": out}, {"lse": lse})

    def saves(self) -> list[str]:
        return ["query", "key", "value", "query_offsets", "key_offsets", "lengths", "sinks", "seed", *self.returns]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        if self.table is not None:
            raise NotImplementedError("attention over a paged cache has no gradient")
        found = self._backward_call(outputs, *incoming(outputs, grads)).run()
        gradients = {"query": found["dq"], "key": found["dk"], "value": found["dv"]}
        return gradients | ({"sinks": summed_shares(found["dsinks"], self.sinks)} if "sinks" in needed else {})

    def _backward_call(self, outputs: Named, dout: Any, dlse: Any) -> "VarlenAttentionBackward":
        *inputs, _, _, _ = self
        return VarlenAttentionBackward(*inputs, dout, dlse, **outputs)

    def reference(self) -> Any:
        return references.forward(self)

    def stand_in(self) -> Self:
        return synthetic.typical(self)

    def sample(self, out: Tensor, lse: Tensor) -> Any:
        return references.forward_parts(self, out, lse)

    @classmethod
    def from_workload(
        cls,
        workload: Workload,
        *,
        is_causal: bool = False,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        dropout_p: float = 0.0,
        sinks: bool = False,
        page_size: int | None = None,
        chunk: int = 0,
        float8: bool = False,
    ) -> Self:
        """With a `page_size`, each sequence decodes one token, and one more sequence may bring a `chunk` of several."""
        options = gather_options(dropout_p, is_causal, None, "bottom_right", window, softcap, tf32=False)
        if page_size is None and (chunk or flag("float8", float8)):
            raise ValueError("chunk and float8 need a page_size")
        batch = workloads.packed(workload) if page_size is None else workloads.paged(workload, page_size, chunk, float8)
        return cls(
            **batch,
            sinks=Buffer(batch["query"].shape[1:2], torch.float32) if flag("sinks", sinks) else None,
            seed=Buffer((), torch.int64) if options.dropout_p else None,
            options=options,
        )


class VarlenAttentionBackward(_Inputs, name="varlen_attention.backward"):
    dout: Tensor
    dlse: Tensor | None
    out: Tensor
    lse: Tensor

    table, k_scale, v_scale = None, 1.0, 1.0
    variants = (HOPPER_BACKWARD, ONLINE_BACKWARD) if GLUON_HAS_RUN else (ONLINE_BACKWARD, HOPPER_BACKWARD)
    returns = "dq", "dk", "dv", "dsinks"
    edge_cases = workloads.PACKED_EDGE_CASES
    workloads = workloads.PACKED

    def outputs(self) -> list[Buffer | None]:
        """`dsinks` has each query's share."""
        check_shapes(self)
        dsinks = None if self.sinks is None else Buffer(self.lse.shape, torch.float32)
        return [*(Buffer(tensor.shape, tensor.dtype) for tensor in (self.query, self.key, self.value)), dsinks]

    def describe(self, dq: Buffer, dk: Buffer, dv: Buffer, dsinks: Buffer | None) -> Problem:
        heads = {"out": self.out, "dout": self.dout, "dq": dq, "dk": dk, "dv": dv}
        others = {"dlse": self.dlse, "lse": self.lse, "dsinks": dsinks}
        return describe_batch(self, heads, others, *["dlse"] * (self.dlse is not None))

    def reference(self) -> Any:
        return references.backward(self)

    def stand_in(self) -> Self:
        call = synthetic.typical(self)
        lse, tokens = Buffer(call.query.shape[1::-1], torch.float32), call.query.shape[0]
        dout, out = (resized(buffer, tokens) for buffer in (self.dout, self.out))
        return replace(call, dout=dout, dlse=self.dlse and replace(lse), out=out, lse=lse)  # type: ignore[arg-type]

    def condition(self) -> None:
        super().condition()
        self.lse.div_(8).add_(math.log(self.most_keys + 1))

    def sample(self, *gradients: Any) -> Any:
        return references.backward_parts(self, *gradients)

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        forward = VarlenAttention.from_workload(workload, **options)
        if forward.table is not None:
            raise NotImplementedError("attention over a paged cache has no backward pass, so this takes no page_size")
        outputs: Any = dict(zip(forward.returns, forward.outputs(), strict=True))
        return cls(*forward._backward_call(outputs, replace(outputs["out"]), None))
