"""Cross-entropy from logits and class indices, and its backward pass."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from operator import index
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Definition, Problem, Workload, wrapper
from kgen.ops.arguments import (
    FLOATS,
    autocast_dtype,
    check_float,
    choice,
    dense,
    flag,
    number,
    wants_gradient,
    wrap_dim,
)
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.cross_entropy.variants import FORWARD, LossProblem
from kgen.primitives.classes import Labels
from kgen.primitives.tiles import tag
from kgen.rows import row_variants, sample_rows
from kgen.rows.layout import FLAGS, Layout, arrange
from kgen.rows.problem import RowProblem, layout_words, sizes_of
from kgen.strides import broadcast_strides, dense_strides_like, memory_of

REDUCTIONS = {name: name for name in ("none", "mean", "sum")}
# Tagged twice, it must still fit in 64 bits.
FURTHEST_IGNORED = 2**60
ELEMENTS_AT_ONCE = 1 << 22
IGNORED_EVERY = 8

WORKLOADS = [
    Workload((6, 40), torch.bfloat16),  # small enough for the interpreter
    # Hugging Face's models make their logits float32 first.
    *(Workload(shape, dtype) for dtype in (torch.bfloat16, torch.float32) for shape in [(4096, 50257), (2048, 128256)]),
    *(Workload(shape, torch.bfloat16) for shape in [(16, 21, 512, 512), (32, 150, 128, 128)]),
]
EDGE_CASES = [
    Workload(shape, torch.bfloat16, options={"weight": "fp32", "reduction": "none"})
    for shape in [(7, 197), (2, 24001), (3, 21, 5, 7), (1, 2100, 24)]
] + [
    Workload(shape, torch.bfloat16, options={"weight": "fp32", "label_smoothing": 0.1})
    for shape in [(2, 17001), (3, 21, 5, 7)]
]


@wrapper()
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    dtype: torch.dtype | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` for class indices. It keeps no tensor but its inputs for the backward pass.

    Args:
        dtype: The loss's: the input's or float32. By default the input's, and under autocast float32.
    """
    dense("target", target, dense("input", input))
    if wants_gradient(weight):
        raise ValueError("cross_entropy has no gradient for its weight: detach it")
    if not hasattr(ignore_index, "__index__"):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    if weight is not None:
        weight = dense("weight", weight, input).contiguous()
    if dtype is None:
        dtype = torch.float32 if autocast_dtype(input) else input.dtype
    if dtype not in (input.dtype, torch.float32):
        raise TypeError(f"dtype must be torch.float32 or the input's {input.dtype}, not {dtype!r}")
    reduction = choice("reduction", reduction, REDUCTIONS)
    smoothing = number("label_smoothing", label_smoothing)
    return CrossEntropy(input, target, weight, index(ignore_index), reduction, dtype, smoothing).run()["loss"]


def check_settings(ignore_index: int, label_smoothing: float) -> None:
    if abs(ignore_index) > FURTHEST_IGNORED:
        raise ValueError(f"ignore_index must be from -2^60 to 2^60, not {ignore_index}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")


class _Classification(BuiltIn):
    """What both passes take. A row is the logits of one target."""

    input: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    if TYPE_CHECKING:  # each pass declares it as its own last argument
        label_smoothing: float

    workloads = WORKLOADS
    edge_cases = EDGE_CASES

    @property
    def class_dim(self) -> int:
        return min(1, self.input.ndim - 1)

    def arranged(self, **operands: Any) -> tuple[Layout, Labels]:
        """Checks the arguments. Of the `operands`, only `out` has the input's shape."""
        x, target, weight = self.input, self.target, self.weight
        check_float("cross_entropy", x.dtype)
        if not x.ndim or not (classes := x.shape[self.class_dim]):
            raise ValueError(
                f"input must be [classes] or [batch, classes, ...], with 1 class or more, not {list(x.shape)}"
            )
        if target.dtype != torch.int64:
            raise TypeError(f"target must hold class indices as torch.int64, not {target.dtype}")
        if target.shape != (wanted := x.shape[: self.class_dim] + x.shape[2:]):
            raise ValueError(f"target must be {list(wanted)} for an input of {list(x.shape)}, not {list(target.shape)}")
        if weight is not None and (weight.shape != (classes,) or broadcast_strides(weight) != (classes > 1,)):
            raise ValueError(f"weight must be contiguous, with a value for each of the {classes} classes, not {weight}")
        if weight is not None and weight.dtype not in FLOATS:
            raise TypeError(f"weight must be float16, bfloat16 or float32, not {weight.dtype}")
        check_settings(self.ignore_index, self.label_smoothing)
        buffers: dict[str, Any] = {"x": x, "target": target, **operands}
        rows = arrange(x.shape, [self.class_dim], buffers, buffers.keys() - {"x", "out"})
        ignored = tag(tag(self.ignore_index))
        return rows, Labels(rows.operands["target"], rows.shape.n, ignored, weight, FLAGS[weight is not None])

    def layout(self, rows: Layout, others: Mapping[str, Any], *, is_unreduced: bool) -> str:
        given = {name: one for name, one in {"weight": self.weight, **others}.items() if one is not None}
        words = layout_words(rows, given, self.input.dtype)
        words += [f"{name}=shifted" for name, one in {"target": self.target, **given}.items() if one.data_ptr() % 16]
        options = {"weight": "weight" in given, "unreduced": is_unreduced, "smoothed": self.label_smoothing}
        return ", ".join([*words, *(word for word, is_on in options.items() if is_on)])

    @property
    def total_count(self) -> int:
        return 3 if self.label_smoothing else 2

    def terms(self) -> tuple[Tensor, ...]:
        """The log-probabilities, and for each row whether it is kept, its label and its weight, in the input's rank."""
        log_probabilities = self.input.log_softmax(self.class_dim, torch.promote_types(self.input.dtype, torch.float32))
        is_kept = (target := self.target.unsqueeze(self.class_dim)) != self.ignore_index
        label = target.where(is_kept, 0)
        weight = is_kept if self.weight is None else self.weight[label].where(is_kept, 0)
        return log_probabilities, is_kept, label, weight.to(log_probabilities.dtype)

    def class_weights(self, dtype: torch.dtype) -> Tensor:
        """They broadcast to the input."""
        weights = self.input.new_ones(self.input.shape[self.class_dim]) if self.weight is None else self.weight
        return weights.to(dtype).reshape(-1, *[1] * (self.input.ndim - 2))

    def condition(self) -> None:
        """Labels all over the classes, with some ignored. Weights are positive, so that no sum cancels."""
        labels = memory_of(self.target)
        labels.random_(self.input.shape[self.class_dim], generator=torch.Generator(labels.device).manual_seed(0))
        labels[IGNORED_EVERY - 1 :: IGNORED_EVERY] = self.ignore_index
        if self.weight is not None:
            memory_of(self.weight).abs_().add_(0.5)


class CrossEntropy(_Classification, name="cross_entropy"):
    reduction: str
    dtype: torch.dtype
    label_smoothing: float = 0.0

    variants = FORWARD
    returns = "loss", "totals"
    nondifferentiable = ("totals",)

    def outputs(self) -> list[Buffer]:
        """The totals are the sum of the losses, a mean's divisor or 1, and with smoothing the sum of `weight`."""
        loss = Buffer(self.target.shape if self.reduction == "none" else (), self.dtype)
        return [loss, Buffer((self.total_count,), torch.float32)]

    def describe(self, loss: Buffer, totals: Buffer) -> Problem:
        is_unreduced = choice("reduction", self.reduction, REDUCTIONS) == "none"
        rows, labels = self.arranged(**{"losses": loss} if is_unreduced else {})
        problem = LossProblem(
            dtype=self.input.dtype,
            sizes=sizes_of(rows),
            layout=self.layout(rows, {"loss": loss}, is_unreduced=is_unreduced),
            template="cross_entropy",
            rows=rows,
            inputs={"x": rows.operands["x"]},
            targets={"losses": rows.operands.get("losses"), "logits": rows.operands["x"], "labels": labels},
            per_row=True,
            reduction=self.reduction,
        )
        if not self.label_smoothing:
            return problem
        return replace(
            problem,
            template="smoothed_cross_entropy",
            inputs={**problem.inputs, "weight": self.weight},
            targets={**problem.targets, "label_smoothing": self.label_smoothing, "totals": totals},
            reads_two=self.weight is not None,
            may_split=False,  # the parts would have four statistics each
        )

    def saves(self) -> list[str]:
        return ["input", "target", "weight", "totals"]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        return {"input": self.backward_call(grads["loss"].expand(self.target.shape), outputs["totals"]).run()["out"]}

    def backward_call(self, dy: Any, totals: Any) -> Any:
        given = self.input, self.target, self.weight, self.ignore_index
        return CrossEntropyBackward(*given, dy, totals, self.label_smoothing)

    def losses(self) -> tuple[Tensor, Tensor]:
        """Each row's, and the sum of the rows' weights."""
        log_probabilities, is_kept, label, weight = self.terms()
        losses = -weight * log_probabilities.gather(self.class_dim, label)
        if smoothing := self.label_smoothing:
            uniform = -(self.class_weights(weight.dtype) * log_probabilities).mean(self.class_dim, keepdim=True)
            losses = (1 - smoothing) * losses + smoothing * uniform
        return losses.where(is_kept, 0).squeeze(self.class_dim), weight.sum()

    def last_step(self, losses: Tensor, weights: Tensor) -> "_Reduction":
        mass = self.class_weights(weights.dtype).sum() if self.label_smoothing else None
        return _Reduction(losses, weights, mass, self.reduction, self.dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        return self.last_step(*self.losses()).reference()

    def sample(self, *outputs: Tensor) -> Any:
        """The totals need every row, so all are checked. Their losses are found in float64, some at a time."""
        x, target = self.input, self.target
        if x.ndim == 1 or not x.numel():
            return [(self, outputs)]
        longest = max(range(target.ndim), key=target.size)
        step = max(1, ELEMENTS_AT_ONCE * target.size(longest) // x.numel())
        pieces = zip(x.split(step, longest + (longest > 0)), target.split(step, longest), strict=True)
        losses, weights = zip(
            *(replace(self, input=rows.double(), target=own).losses() for rows, own in pieces), strict=True
        )
        return [(self.last_step(torch.cat(losses, longest), torch.stack(weights).sum()), outputs)]

    @classmethod
    def from_workload(
        cls,
        workload: Workload,
        *,
        weight: str = "absent",
        reduction: str | None = "mean",
        fp32_loss: bool = False,
        label_smoothing: float = 0.0,
    ) -> Self:
        """`weight` is "absent", "native" (the input's dtype) or "fp32". The command line reads `none` as None."""
        x = Buffer(workload.shape, workload.dtype)
        dim = min(1, x.ndim - 1)
        if workload.dim != -1 and wrap_dim(workload.dim, x.ndim) != dim:  # -1 is the default
            raise ValueError(f"the classes of cross_entropy are in dimension {dim}, not {workload.dim}")
        weight_dtype = choice("weight", weight, {"absent": None, "native": x.dtype, "fp32": torch.float32})
        return cls(
            input=x,
            target=Buffer(x.shape[:dim] + x.shape[2:], torch.int64),
            weight=weight_dtype and Buffer(x.shape[dim : dim + 1], weight_dtype),
            ignore_index=-100,
            reduction=choice("reduction", "none" if reduction is None else reduction, REDUCTIONS),
            dtype=torch.float32 if flag("fp32_loss", fp32_loss) else x.dtype,
            label_smoothing=number("label_smoothing", label_smoothing),
        )


class _Reduction(Definition):
    """The reference's last step."""

    losses: Tensor
    weights: Tensor
    mass: Tensor | None
    """The sum of the classes' weights."""
    reduction: str
    dtype: torch.dtype

    def reference(self) -> tuple[Tensor, Tensor]:
        total, divisor = self.losses.sum(), self.weights if self.reduction == "mean" else torch.ones_like(self.weights)
        totals = torch.stack([one for one in (total.detach(), divisor, self.mass) if one is not None])
        totals = totals.to(torch.promote_types(self.dtype, torch.float32))
        return (self.losses if self.reduction == "none" else total / divisor).to(self.dtype), totals


class CrossEntropyBackward(_Classification, name="cross_entropy.backward"):
    dy: Tensor
    """With a value for each row. That of a sum or a mean is expanded."""
    totals: Tensor
    label_smoothing: float = 0.0

    variants = row_variants()
    backward = Definition.backward_by_reference

    def outputs(self) -> Buffer:
        return Buffer(self.input.shape, self.input.dtype, strides=dense_strides_like(self.input))

    def describe(self, out: Buffer) -> Problem:
        if self.dy.shape != self.target.shape or (self.totals.shape, self.totals.stride()) != (
            (self.total_count,),
            (1,),
        ):
            raise ValueError("dy must have the target's shape, and the totals must be those of the forward pass")
        rows, labels = self.arranged(dy=self.dy, out=out)
        problem = RowProblem(
            dtype=out.dtype,
            sizes=sizes_of(rows),
            layout=self.layout(rows, {"dy": self.dy}, is_unreduced=any(broadcast_strides(self.dy))),
            template="cross_entropy_backward",
            rows=rows,
            inputs={"x": rows.operands["x"], "labels": labels, "dy": rows.operands["dy"], "totals": self.totals},
            targets={"out": rows.operands["out"]},
        )
        if not self.label_smoothing:
            return problem
        targets = {**problem.targets, "weight": self.weight, "e": self.label_smoothing}
        return replace(problem, template="smoothed_cross_entropy_backward", targets=targets)

    def reference(self) -> Tensor:
        """(softmax * sum(wanted) - wanted) * dy / divisor, where `wanted` is the weighted, smoothed one-hot."""
        log_probabilities, is_kept, label, weight = self.terms()
        dy = self.dy.unsqueeze(self.class_dim).where(is_kept, 0).to(weight.dtype) / self.totals[1].where(is_kept, 1)
        hard = (1 - self.label_smoothing) * weight * dy
        if self.label_smoothing:
            soft = self.label_smoothing / self.input.shape[self.class_dim] * dy
            dx = log_probabilities.exp() * (hard + soft * self.totals[2]) - soft * self.class_weights(dy.dtype)
        else:
            dx = log_probabilities.exp() * hard
        return dx.scatter_add(self.class_dim, label, -hard).to(self.input.dtype)

    def condition(self) -> None:
        super().condition()
        memory_of(self.totals).abs_().add_(0.5)

    def sample(self, out: Tensor) -> Any:
        return sample_rows(self, [out], [self.class_dim], "input", "target", "dy")

    def verify(self, out: Tensor) -> str | None:
        """Among many classes, a label's gradient is so much the largest that it would hide errors in the others."""
        parts = ((_OffLabels(*part), dx) for part, (dx,) in self.sample(out))
        return next(filter(None, (part.mismatch(part.without_labels(dx)) for part, dx in parts)), None)

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        forward = CrossEntropy.from_workload(workload, **options)
        (loss, totals), target = forward.outputs(), forward.target
        dy = Buffer(target.shape, loss.dtype, strides=None if loss.ndim else (0,) * target.ndim)
        return forward.backward_call(dy, totals)


class _OffLabels(CrossEntropyBackward):
    def without_labels(self, dx: Tensor) -> Tensor:
        label = self.target.where(self.target != self.ignore_index, 0).unsqueeze(self.class_dim)
        return dx.scatter(self.class_dim, label, 0)

    def reference(self) -> Tensor:
        return self.without_labels(super().reference())
