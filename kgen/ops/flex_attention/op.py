"""FlexAttention's signature, and the operators behind it."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Problem, Workload, wrapper
from kgen.fusion.scores.tracing import MASK_MODS, SCORE_MODS
from kgen.ops.arguments import autocast_dtype, dense, flag, lowered
from kgen.ops.attention.layout import laid_out_as
from kgen.ops.attention.op import incoming
from kgen.ops.attention.options import Options, gather_options, matmul_precision, uses_tf32
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.flex_attention import block_masks, checking, references, variants, workloads
from kgen.ops.flex_attention.captures import SLOTS, Slots, gathered
from kgen.ops.flex_attention.problems import check_shapes, describe_flex

if TYPE_CHECKING:  # it imports Dynamo, which takes a second
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "AuxRequest | None" = None,
    dropout_p: float = 0.0,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with dropout, and with no need for `torch.compile`.

    Args:
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives the score that the softmax takes.
        block_mask: From torch's `create_block_mask`.
        kernel_options: It has no effect. kgen's tuner chooses the kernels.
    """
    if not isinstance(query, Tensor):
        raise TypeError(f"query must be a tensor, not {type(query).__name__}")
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput, AuxRequest

        if return_lse or not isinstance(return_aux, AuxRequest):
            raise ValueError("return_aux must be an AuxRequest, and return_lse cannot be given with it")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod must be a function, not {type(score_mod).__name__}")
    blocks, mask_mod = block_masks.parts_of(block_mask), getattr(block_mask, "mask_mod", None)
    functions = gathered(SCORE_MODS, score_mod, query), gathered(MASK_MODS, mask_mod, query)
    if functions[0] is None or functions[1] is None:  # a graph break, after which it runs or raises
        given = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
        return torch.compiler.disable(flex_attention)(*given, return_aux=return_aux, dropout_p=dropout_p)
    (score, *of_score), (mask, *of_mask) = functions
    tensors, floats, integers = (own + other for own, other in zip(of_score, of_mask, strict=True))
    wants_maxima = return_aux is not None and bool(return_aux.max_scores)
    options = scale, enable_gqa, dropout_p, wants_maxima
    out, lse, maxima = _attend(query, key, value, *options, score, mask, floats, integers, *blocks, *tensors)
    if return_aux is not None:
        return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=maxima)
    return (out, lse) if return_lse else out


vars(flex_attention)["_kgen_wrapper"] = True  # for `explain`. A wrapper's arguments cannot be functions.


@wrapper(settings=matmul_precision)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float,
    wants_maxima: bool,
    score_mod: str | None,
    mask_mod: str | None,
    floats: tuple[float, ...],
    integers: tuple[int, ...],
    *rest: Any,
) -> Any:
    """`rest` has the parts of the block mask, and then the captured tensors."""
    for name, tensor in ("query", query), ("key", key), ("value", value):
        dense(name, tensor, query)
    check_shapes(query, key, value, flag("enable_gqa", enable_gqa))
    blocks, captured = block_masks.checked(rest[: block_masks.PARTS], query, key), rest[block_masks.PARTS :]
    if len(captured) > len(SLOTS):
        raise ValueError(f"score_mod and mask_mod may capture {len(SLOTS)} tensors between them, not {len(captured)}")
    if dtype := autocast_dtype(query):
        query, key, value = (lowered(tensor, dtype) for tensor in (query, key, value))
    if len(key) != len(query):
        key, value = (tensor.expand(len(query), -1, -1, -1) for tensor in (key, value))
    # As in torch, a CPU tensor of no dimensions goes with tensors on any device.
    captured = tuple(one.to(query.device) if one.is_cpu and not one.ndim else one for one in captured)
    slots = [dense("a captured tensor", one, query) for one in captured] + [None] * (len(SLOTS) - len(captured))
    options = gather_options(dropout_p, False, scale, "top_left", None, None, uses_tf32(query))
    seed = FlexAttention.draw_seed(query.device) if options.dropout_p else None
    functions = score_mod, mask_mod, floats, integers
    found = FlexAttention(*slots, query, key, value, seed, options, *functions, *blocks, wants_maxima).run()
    return found["out"], found["lse"], found["maxima"]


class _Inputs(Slots, BuiltIn):
    query: Tensor
    key: Tensor
    value: Tensor
    seed: Tensor | None
    options: Options
    score_mod: str | None
    mask_mod: str | None
    """Each is a formula's text. Among the captured tensors and numbers, those of the score_mod come first."""
    floats: tuple[float, ...]
    integers: tuple[torch.SymInt, ...]
    block_size: tuple[int, ...]
    counts: Tensor | None
    indices: Tensor | None
    full_counts: Tensor | None
    full_indices: Tensor | None

    edge_cases = workloads.EDGE_CASES
    workloads = workloads.CASES

    def is_empty(self) -> bool:
        return not self.query.numel() or not self.key.numel() or not self.value.numel()

    def condition(self) -> None:
        checking.condition(self)


class FlexAttention(_Inputs, name="flex_attention"):
    wants_maxima: bool

    variants = variants.FORWARD
    returns = "out", "lse", "lse_rest", "maxima"
    nondifferentiable = "lse_rest", "maxima"

    def outputs(self) -> list[Buffer | None]:
        """As those of kgen.ops.attention.op."""
        rows, are_wanted = self.query.shape[:-1], (True, self.score_mod is not None, self.wants_maxima)
        out = laid_out_as(self.query, (*rows, self.value.shape[-1]))
        return [out, *(Buffer(rows, torch.float32) if is_wanted else None for is_wanted in are_wanted)]

    def describe(self, out: Buffer, lse: Buffer, lse_rest: Buffer | None, maxima: Buffer | None) -> Problem:
        return describe_flex(self, {"out": out}, {"lse": lse, "lse_rest": lse_rest}, maxima=maxima)

    def saves(self) -> list[str]:
        return [*self._parameters.names, "out", "lse", "lse_rest"]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        wanted = tuple(place for place in self.differentiable() if SLOTS[place] in needed)
        found = self._backward_call(outputs, *incoming(outputs, grads), wanted).run()
        gradients = dict.fromkeys(SLOTS) | {"query": found["dq"], "key": found["dk"], "value": found["dv"]}
        tensors = [self.captured[place] for place in wanted]
        pieces = found["dcaptured"].split([tensor.numel() for tensor in tensors]) if wanted else ()
        for place, tensor, piece in zip(wanted, tensors, pieces, strict=True):
            gradients[SLOTS[place]] = piece.view(tensor.shape).to(tensor.dtype)
        return gradients

    def _backward_call(self, outputs: Named, dout: Any, dlse: Any, wanted: Any) -> "FlexAttentionBackward":
        saved = (outputs[name] for name in ("out", "lse", "lse_rest"))
        return FlexAttentionBackward(*[*self][:-1], dout, dlse, *saved, wanted)

    def reference(self) -> Any:
        return references.forward(self)

    def sample(self, out: Tensor, lse: Tensor, lse_rest: Tensor | None, maxima: Tensor | None) -> Any:
        for corner in checking.corners(self):
            yield _ForwardPart(*corner.cut(self), corner), [corner.of_queries(out), corner.of_queries(lse)]

    @classmethod
    def from_workload(
        cls,
        workload: Workload,
        *,
        recipe: str = "causal",
        block_size: int | None = None,
        dropout_p: float = 0.0,
        learned: bool = False,
    ) -> Self:
        """`recipe` names one of kgen.ops.flex_attention.recipes. If `learned`, its tensors get gradients."""
        options = gather_options(dropout_p, False, None, "top_left", None, None, tf32=False)
        seed = Buffer((), torch.int64) if options.dropout_p else None
        call = cls(**workloads.arguments(workload, recipe, block_size), seed=seed, options=options, wants_maxima=False)
        if flag("learned", learned) and not call.differentiable():
            raise ValueError(f"the recipe {recipe} has no tensor that could be learned")
        if block_size is not None and call.counts is None:
            raise ValueError(f"the recipe {recipe} has no block mask, so it takes no block_size")
        return call


class _ForwardPart(FlexAttention):
    corner: references.Corner

    def reference(self) -> Any:
        out, lse, *_ = references.forward(self, self.corner)
        return out, checking.held_to_its_precision(lse, self.query)


class FlexAttentionBackward(_Inputs, name="flex_attention.backward"):
    dout: Tensor
    dlse: Tensor | None
    out: Tensor
    lse: Tensor
    lse_rest: Tensor | None
    wanted: tuple[int, ...]
    """The places of the captured tensors that get a gradient."""

    variants = variants.BACKWARD
    returns = "dq", "dk", "dv", "dcaptured"
    backward = BuiltIn.backward_by_reference

    def outputs(self) -> list[Buffer | None]:
        """`dcaptured` has the captured tensors' gradients, one after another."""
        total = sum(math.prod(self.captured[place].shape) for place in self.wanted)
        gradients = (laid_out_as(tensor, tensor.shape) for tensor in (self.query, self.key, self.value))
        return [*gradients, Buffer((total,), torch.float32) if self.wanted else None]

    def describe(self, dq: Buffer, dk: Buffer, dv: Buffer, dcaptured: Buffer | None) -> Problem:
        heads = {"out": self.out, "dout": self.dout, "dq": dq, "dk": dk, "dv": dv}
        others = {"dlse": self.dlse, "lse": self.lse, "lse_rest": self.lse_rest, "dcaptured": dcaptured}
        return describe_flex(self, heads, others | {"dmask": None, "dsinks": None}, wanted=self.wanted)

    def reference(self) -> Any:
        return references.backward(self)

    def condition(self) -> None:
        super().condition()
        checking.set_lse(self)

    def sample(self, dq: Tensor, dk: Tensor, dv: Tensor, dcaptured: Tensor | None) -> Any:
        corner = checking.corners(self)[-1]
        pieces = [corner.of_queries(dq), corner.of_keys(dk), corner.of_keys(dv), dcaptured]
        count = 1 if checking.gives_nan(self) else len(pieces)
        return [(_BackwardPart(*corner.cut(self), corner, count), pieces[:count])]

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        forward = FlexAttention.from_workload(workload, **options)
        outputs: Any = dict(zip(forward.returns, forward.outputs(), strict=True))
        wanted = forward.differentiable() if options.get("learned") else ()
        return cls(*forward._backward_call(outputs, replace(outputs["out"]), None, wanted))


class _BackwardPart(FlexAttentionBackward):
    corner: references.Corner
    count: int

    def reference(self) -> Any:
        return references.backward(self, self.corner)[: self.count]
