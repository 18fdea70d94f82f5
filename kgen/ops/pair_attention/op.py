"""AlphaFold's gated attention with a pair bias, and its backward pass."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Problem, Workload, wrapper
from kgen.ops.arguments import autocast_dtype, choice, dense, flag, lowered, number, wants_gradient, with_dense_rows
from kgen.ops.attention.checking import held_to_its_precision, tame_scores
from kgen.ops.attention.hopper import GLUON_HAS_RUN
from kgen.ops.attention.options import Options, matmul_precision, uses_tf32
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.pair_attention import plain, references, workloads
from kgen.ops.pair_attention.checking import corners
from kgen.ops.pair_attention.hopper import HOPPER
from kgen.ops.pair_attention.problems import describe_pairs
from kgen.ops.pair_attention.shapes import broadcast
from kgen.strides import dense_strides_like


@wrapper(settings=matmul_precision)
def pair_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    gate: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + bias + mask) @ value * sigmoid(gate)`, as in AlphaFold.

    Args:
        query: [B, N, H, Q, D], with any strides. `gate` has this shape too.
        key: [B, N, H, K, D], as is `value`.
        bias: [B, 1, H, Q, K], in the query's dtype or float32.
        mask: [B, N, 1, 1, K]. A floating mask is added. Where a boolean one is False, the score is replaced by -1e9.
        scale: D ** -0.5 by default.

    B stands for any number of leading dimensions, or none. Sizes of 1 broadcast, except D and the key's K.
    """
    tensors: dict[str, Any] = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask, "gate": gate}
    for name, tensor in tensors.items():
        if tensor is not None or name in ("query", "key", "value"):
            dense(name, tensor, query)
    if wants_gradient(mask):
        raise NotImplementedError("pair_attention has no gradient for mask: detach it, or make it part of bias")
    if dtype := autocast_dtype(query):
        tensors = {name: lowered(one, dtype, keep_float32=name in ("bias", "mask")) for name, one in tensors.items()}
    options = Options(None if scale is None else number("scale", scale), tf32=uses_tf32(tensors["query"]))
    tensors, leading = broadcast(tensors)
    out = PairAttention(**tensors, options=options).run()["out"]
    return out if leading is None else out.view(*leading, *out.shape[-2:])


def _like(model: Any) -> Buffer:
    """If the model is a transposed view, transposing the result back is free."""
    return Buffer(model.shape, model.dtype, strides=dense_strides_like(model, last_is_innermost=True))


class _Inputs(BuiltIn):
    """What both passes take. Each tensor has five dimensions."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    mask: Tensor | None
    gate: Tensor | None
    options: Options

    edge_cases = workloads.EDGE_CASES

    def condition(self) -> None:
        """Products vary by no more than 1, whatever the scale, and no row is all padding."""
        tame_scores(self.query, self.options)
        if (mask := self.mask) is not None and not mask.is_floating_point():
            mask.as_strided(mask.shape[:2], mask.stride()[:2]).fill_(True)


class PairAttention(_Inputs, name="pair_attention"):
    variants = [HOPPER, *plain.FORWARD] if GLUON_HAS_RUN else [*plain.FORWARD, HOPPER]
    returns = "out", "lse", "lse_rest"
    nondifferentiable = "lse", "lse_rest"
    workloads = workloads.FORWARD

    def outputs(self) -> list[Buffer]:
        """`lse` is each query's log-sum-exp. Beside a mask of -1e9 it is rounded, and `lse_rest` is what that lost."""
        rows = self.query.shape[:-1]
        return [_like(self.query), Buffer(rows, torch.float32), Buffer(rows, torch.float32)]

    def describe(self, out: Buffer, lse: Buffer, lse_rest: Buffer) -> Problem:
        return describe_pairs(self, {"out": out}, {"lse": lse, "lse_rest": lse_rest})

    def saves(self) -> list[str]:
        return ["query", "key", "value", "bias", "mask", "gate", *self.returns]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        found = PairAttentionBackward(
            *self, dout=with_dense_rows(grads["out"]), **outputs, wants_dbias="bias" in needed
        ).run()
        return dict(zip(("query", "key", "value", "gate", "bias"), found.values(), strict=True))

    def reference(self) -> Any:
        return references.forward(self)

    def sample(self, out: Tensor, lse: Tensor, lse_rest: Tensor) -> Any:
        """`lse_rest` is a rounding error, which float64 does not make. It is left to `verify`."""
        for corner in corners(self, whole="k"):
            yield _ForwardPart(**corner.arguments(self)), [corner.cut(out, "bnhq"), corner.cut(lse, "bnhq")]

    def verify(self, out: Tensor, lse: Tensor, lse_rest: Tensor) -> str | None:
        return (
            None if (lse_rest.abs() <= (lse.abs() + 32) * 2**-22).all() else "the rest of its log-sum-exp is too large"
        )

    @classmethod
    def from_workload(
        cls, workload: Workload, *, bias: str = "native", mask: str = "boolean", gate: bool = False
    ) -> Self:
        """`bias` is "native" (the query's dtype), "fp32" or "absent". `mask` is "boolean", "additive" or "absent"."""
        (batch, rows, heads, queries, keys, size), dtype = workloads.sizes_of(workload), workload.dtype
        bias_dtype = choice("bias", bias, {"native": dtype, "fp32": torch.float32, "absent": None})
        mask_dtype = choice("mask", mask, {"boolean": torch.bool, "additive": dtype, "absent": None})
        query, key = (batch, rows, heads, queries, size), (batch, rows, heads, keys, size)
        return cls(
            query=Buffer(query, dtype),
            key=Buffer(key, dtype),
            value=Buffer(key, dtype),
            bias=bias_dtype and Buffer((batch, 1, heads, queries, keys), bias_dtype),
            mask=mask_dtype and Buffer((batch, rows, 1, 1, keys), mask_dtype),
            gate=Buffer(query, dtype) if flag("gate", gate) else None,
            options=Options(),
        )


class _ForwardPart(PairAttention):
    def reference(self) -> Any:
        out, lse, _ = references.forward(self)
        return out, held_to_its_precision(lse, self.query)


class PairAttentionBackward(_Inputs, name="pair_attention.backward"):
    dout: Tensor
    out: Tensor
    lse: Tensor
    lse_rest: Tensor
    wants_dbias: bool

    variants = plain.BACKWARD
    returns = "dq", "dk", "dv", "dgate", "dbias"
    workloads = workloads.BACKWARD

    def outputs(self) -> list[Buffer | None]:
        bias = self.bias if self.wants_dbias else None
        per_head = [None if one is None else _like(one) for one in (self.query, self.key, self.value, self.gate)]
        return [*per_head, None if bias is None else Buffer(bias.shape, bias.dtype)]

    def describe(self, dq: Buffer, dk: Buffer, dv: Buffer, dgate: Buffer | None, dbias: Buffer | None) -> Problem:
        # `do` is the gradient of the result before the gate.
        do = self.dout if self.gate is None else Buffer(self.query.shape, self.query.dtype)
        heads = {"out": self.out, "dout": self.dout, "do": do, "dq": dq, "dk": dk, "dv": dv, "dgate": dgate}
        others = {"lse": self.lse, "lse_rest": self.lse_rest, "dbias": dbias}
        return describe_pairs(self, heads, others, *["dbias"] * (dbias is not None))

    def reference(self) -> Any:
        return references.backward(self)

    def condition(self) -> None:
        super().condition()
        self.lse.div_(8).add_(math.log(self.key.shape[-2] + 1) + 1)
        self.lse_rest.div_(8)

    def sample(self, *gradients: Any) -> Any:
        """Whole heads, but for the bias's gradient some queries of all the rows that share it."""
        *per_head, dbias = gradients
        for corner in corners(self, whole="qk"):
            part = PairAttentionBackward(**corner.arguments(self) | {"wants_dbias": False})
            yield part, [corner.cut(gradient, "bnh") for gradient in per_head]
        for corner in corners(self, whole="nk") if dbias is not None else ():
            yield _BiasPart(**corner.arguments(self)), [corner.cut(dbias, "b.hq")]

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        forward = PairAttention.from_workload(workload, **options)
        outputs: Any = dict(zip(forward.returns, forward.outputs(), strict=True))
        return cls(*forward, dout=replace(outputs["out"]), **outputs, wants_dbias=forward.bias is not None)


class _BiasPart(PairAttentionBackward):
    def reference(self) -> Any:
        return references.backward(self, only_dbias=True)
