"""Scaled dot-product attention, and its backward pass."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Definition, Problem, Workload, wrapper
from kgen.ops.arguments import autocast_dtype, dense, flag, lowered, with_dense_rows
from kgen.ops.attention import checking, references, workloads
from kgen.ops.attention.hopper import GLUON_HAS_RUN, HOPPER, HOPPER_BACKWARD, UNORDERED_BACKWARD
from kgen.ops.attention.layout import laid_out_as
from kgen.ops.attention.options import Options, gather_options, matmul_precision, uses_tf32
from kgen.ops.attention.plain import ONE_TILE, ONLINE, ONLINE_BACKWARD, SPLIT
from kgen.ops.attention.problems import describe_attention
from kgen.ops.attention.references import WHOLE, Region
from kgen.ops.attention.shapes import arrange
from kgen.ops.attention.sliced import SLICED, SLICED_BACKWARD
from kgen.ops.built_in import BuiltIn, Named
from kgen.strides import memory_of

_NAMES = "query", "key", "value", "attn_mask", "kv_lengths"


@wrapper(settings=matmul_precision)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    causal_align: Literal["top_left", "bottom_right"] = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = True,
    sinks: Tensor | None = None,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, with more options.

    Args:
        causal_align: "bottom_right" puts the diagonal through the last query and the last key.
        window: A query sees (left, right) keys on either side of its diagonal, and the key on it. None is unbounded.
        softcap: Scores become softcap * tanh(score / softcap), before the mask.
        kv_lengths: How many keys of each batch entry are valid, as an integer tensor on the same device.
        return_lse: Also return each query's log-sum-exp, in float32.
        deterministic: False lets the backward pass add into the query's gradient in any order, if that is faster.
        sinks: One score for each query head, which joins every softmax of that head and has no value.
    """
    bias: Any = None
    if type(attn_mask).__name__ == "CausalBias":  # of torch.nn.attention.bias: it stands for a mask, and holds none
        bias, attn_mask, is_causal = attn_mask, None, True
        causal_align = "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"
    tensors: list[Any] = [query, key, value, attn_mask, kv_lengths]
    shapes: list[Any] = [
        None if tensor is None and place >= 3 else dense(_NAMES[place], tensor, query).shape
        for place, tensor in enumerate(tensors)
    ]
    reshapings, leading = arrange(*shapes, enable_gqa=flag("enable_gqa", enable_gqa))
    if bias is not None and (made_for := (bias.seq_len_q, bias.seq_len_kv)) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is for lengths {made_for}, but query is {list(query.shape)} and key {list(key.shape)}"
        )
    if dtype := autocast_dtype(query):
        tensors[:4] = [lowered(tensor, dtype, keep_float32=place == 3) for place, tensor in enumerate(tensors[:4])]
    if reshapings:
        tensors = [how.apply(tensor) if how else tensor for how, tensor in zip(reshapings, tensors, strict=True)]
    flag("return_lse", return_lse)
    query, key, value, mask, lengths = tensors
    options = gather_options(dropout_p, is_causal, scale, causal_align, window, softcap, uses_tf32(query))
    seed = Attention.draw_seed(query.device) if options.dropout_p else None
    sinks = None if sinks is None else dense("sinks", sinks, query)
    found = Attention(
        query, key, value, mask, lengths, seed, options, flag("deterministic", deterministic), sinks
    ).run()
    out, lse = found["out"], found["lse"]
    if leading is not None:
        out, lse = out.view(*leading, *out.shape[-2:]), lse.view(*leading, lse.shape[-1])
    return (out, lse) if return_lse else out


def incoming(outputs: Named, grads: Named) -> tuple[Tensor, Tensor | None]:
    """`dout` and `dlse`, as the kernels take them."""
    dout = torch.zeros_like(outputs["out"]) if grads["out"] is None else with_dense_rows(grads["out"])
    return dout, None if grads["lse"] is None else grads["lse"].contiguous()


def summed_shares(shares: Tensor, sinks: Any) -> Tensor:
    """The sinks' gradient, from each query's share of it: [..., heads, queries]."""
    return shares.sum([*range(shares.ndim - 2), -1]).to(sinks.dtype)


class _Inputs(BuiltIn):
    """What both passes take, in the form that kgen.ops.attention.shapes describes."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    lengths: Tensor | None
    seed: Tensor | None
    options: Options

    edge_cases = workloads.EDGE_CASES

    def condition(self) -> None:
        """Scores vary by no more than 1, whatever the scale, and a static cache is full."""
        checking.tame_scores(self.query, self.options)
        if self.lengths is not None:
            memory_of(self.lengths).fill_(self.key.shape[-2])


class Attention(_Inputs, name="attention"):
    # Not one of the Options, which lie in the middle of the backward op's schema. That may only grow at its end.
    deterministic: bool = True
    sinks: Tensor | None = None

    # The first variant may run unchecked, as under torch's deterministic flag. Gluon is young, and must earn that.
    variants = [SPLIT, HOPPER, ONE_TILE, ONLINE] if GLUON_HAS_RUN else [SPLIT, ONE_TILE, ONLINE, HOPPER]
    variants += [SLICED]
    returns = "out", "lse", "lse_rest"
    nondifferentiable = ("lse_rest",)
    workloads = workloads.FORWARD

    def outputs(self) -> list[Buffer | None]:
        """`lse` is each query's log-sum-exp. `lse_rest` is its rounding error, which a huge mask makes large."""
        rows, is_additive = self.query.shape[:-1], self.mask is not None and self.mask.dtype.is_floating_point
        out = laid_out_as(self.query, (*rows, self.value.shape[-1]))
        return [out, Buffer(rows, torch.float32), Buffer(rows, torch.float32) if is_additive else None]

    def describe(self, out: Buffer, lse: Buffer, lse_rest: Buffer | None) -> Problem:
        return describe_attention(self, {"out": out}, {"lse": lse, "lse_rest": lse_rest})

    def saves(self) -> list[str]:
        return ["query", "key", "value", "mask", "lengths", "seed", "sinks", *self.returns]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        found = self._backward_call(outputs, *incoming(outputs, grads), wants_dmask="mask" in needed).run()
        gradients = {"query": found["dq"], "key": found["dk"], "value": found["dv"], "mask": found["dmask"]}
        return gradients | ({"sinks": summed_shares(found["dsinks"], self.sinks)} if "sinks" in needed else {})

    def _backward_call(self, outputs: Named, dout: Any, dlse: Any, *, wants_dmask: bool) -> "AttentionBackward":
        *inputs, deterministic, sinks = self
        last = {"wants_dmask": wants_dmask, "deterministic": deterministic, "sinks": sinks}
        return AttentionBackward(*inputs, dout, dlse, **outputs, **last)

    def reference(self) -> Any:
        return references.forward(self)

    def sample(self, out: Tensor, lse: Tensor, lse_rest: Tensor | None) -> Any:
        """`lse_rest` is left out: it is a rounding error, which float64 does not make."""
        for args, (own_out, own_lse), region in checking.corners(self, [out, lse], whole_batch=False):
            yield _ForwardPart(*args, region), [own_out[..., region.queries, :], own_lse[..., region.queries]]

    @classmethod
    def from_workload(
        cls,
        workload: Workload,
        *,
        is_causal: bool = False,
        causal_align: str = "top_left",
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        dropout_p: float = 0.0,
        mask: str | None = None,
        mask_per_key: bool = False,
        kv_lengths: bool = False,
        deterministic: bool = True,
        layout: str = "contiguous",
        sinks: bool = False,
    ) -> Self:
        """`mask` is "additive" or "boolean", and is shared by the heads. With `mask_per_key`, by the queries too."""
        if mask not in (None, "additive", "boolean"):
            raise ValueError(f"mask must be additive or boolean, not {mask!r}")
        if flag("mask_per_key", mask_per_key) and mask is None:
            raise ValueError("mask_per_key needs a mask, additive or boolean")
        query, key = workloads.shapes_of(workload)
        (batch, _, queries, _), keys, dtype = query, key[2], workload.dtype
        options = gather_options(dropout_p, is_causal, None, causal_align, window, softcap, tf32=False)
        mask_dtype, mask_strides = (
            dtype if mask == "additive" else torch.bool,
            (keys, keys, 0, 1) if mask_per_key else None,
        )
        return cls(
            query=workloads.heads_of(query, dtype, layout),
            key=workloads.heads_of(key, dtype, layout),
            value=workloads.heads_of(key, dtype, layout),
            mask=None if mask is None else Buffer((batch, 1, queries, keys), mask_dtype, strides=mask_strides),
            lengths=Buffer((batch,), torch.int32) if flag("kv_lengths", kv_lengths) else None,
            seed=Buffer((), torch.int64) if options.dropout_p else None,
            options=options,
            deterministic=flag("deterministic", deterministic),
            sinks=Buffer(query[1:2], torch.float32) if flag("sinks", sinks) else None,
        )


class _ForwardPart(Attention):
    region: Region = WHOLE

    def reference(self) -> Any:
        out, lse, _ = references.forward(self, self.region)
        return out, checking.held_to_its_precision(lse, self.query)


class AttentionBackward(_Inputs, name="attention.backward"):
    dout: Tensor
    dlse: Tensor | None
    out: Tensor
    lse: Tensor
    lse_rest: Tensor | None
    wants_dmask: bool
    deterministic: bool = True
    sinks: Tensor | None = None

    variants = [HOPPER_BACKWARD, ONLINE_BACKWARD] if GLUON_HAS_RUN else [ONLINE_BACKWARD, HOPPER_BACKWARD]
    variants += [SLICED_BACKWARD, UNORDERED_BACKWARD]
    returns = "dq", "dk", "dv", "dmask", "dsinks"
    workloads = workloads.BACKWARD
    backward = Definition.backward_by_reference

    def outputs(self) -> list[Buffer | None]:
        """The mask's gradient has all the keys, even where the mask broadcasts along them. `dsinks` is by query."""
        mask = self.mask if self.wants_dmask else None
        dmask = None if mask is None else Buffer((*mask.shape[:-1], self.key.shape[-2]), mask.dtype)
        dsinks = None if self.sinks is None else Buffer(self.lse.shape, torch.float32)
        return [*(laid_out_as(tensor, tensor.shape) for tensor in (self.query, self.key, self.value)), dmask, dsinks]

    def describe(self, dq: Buffer, dk: Buffer, dv: Buffer, dmask: Buffer | None, dsinks: Buffer | None) -> Problem:
        heads = {"out": self.out, "dout": self.dout, "dq": dq, "dk": dk, "dv": dv}
        others = {"dlse": self.dlse, "lse": self.lse, "lse_rest": self.lse_rest, "dmask": dmask, "dsinks": dsinks}
        words = [name for name in ("dlse", "dmask") if others[name] is not None]
        # Under torch's flag the first candidate that loads runs, so an unordered one must not be on offer at all.
        deterministic = self.deterministic or torch.are_deterministic_algorithms_enabled()
        return describe_attention(self, heads, others, *words, deterministic=deterministic)

    def reference(self) -> Any:
        return references.backward(self)

    def condition(self) -> None:
        super().condition()
        self.lse.div_(8).add_(math.log(self.key.shape[-2] + 1))
        if self.lse_rest is not None:
            self.lse_rest.div_(8)

    def sample(self, *gradients: Any) -> Any:
        # A mask's gradient is a sum over heads, so it needs them all.
        for args, (dq, dk, dv, dmask, dsinks), region in checking.corners(
            self, gradients, whole_batch=gradients[3] is not None
        ):
            pieces = [dq[..., region.queries, :], dk[..., region.keys, :], dv[..., region.keys, :]]
            pieces.append(None if dmask is None else dmask[..., region.keys])
            yield _BackwardPart(*args, region), [*pieces, None if dsinks is None else dsinks[..., region.queries]]

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        forward = Attention.from_workload(workload, **options)
        outputs: Any = dict(zip(forward.returns, forward.outputs(), strict=True))
        return cls(*forward._backward_call(outputs, replace(outputs["out"]), None, wants_dmask=False))


class _BackwardPart(AttentionBackward):
    region: Region = WHOLE

    def reference(self) -> Any:
        return references.backward(self, self.region)
