"""Checks a call, and describes it as a row reduction over the classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kgen.autotune import Buffer
from kgen.autotune.buffer import broadcast_strides, dense_like, strides_of
from kgen.ops.arguments import FLOATS, check_float, choice
from kgen.ops.rows.layout import FLAGS, Layout, arrange
from kgen.ops.rows.problem import RowProblem, layout_words, sizes_of
from kgen.primitives.classes import Labels
from kgen.primitives.tiles import tag

REDUCTIONS = {name: name for name in ("none", "mean", "sum")}
# Tagged twice, it must still fit in 64 bits.
FURTHEST_IGNORED = 2**60


@dataclass(frozen=True, kw_only=True)
class LossProblem(RowProblem):
    reduction: str


def class_dim(x: Any) -> int:
    return min(1, x.ndim - 1)


def target_shape(x: Buffer) -> tuple[int, ...]:
    return x.shape[: class_dim(x)] + x.shape[2:]


def forward_outputs(
    x: Buffer, target: Buffer, weight: Any, ignore_index: int, reduction: str, dtype: torch.dtype
) -> list[Buffer]:
    """The loss, and the totals: the sum of the rows' losses, and what a mean divides it by, or else 1."""
    return [Buffer(target.shape if reduction == "none" else (), dtype), Buffer((2,), torch.float32)]


def backward_outputs(x: Buffer, *rest: Any) -> list[Buffer]:
    return [dense_like(x, x.dtype)]


def forward(
    x: Buffer, target: Buffer, weight: Buffer | None, ignore_index: int, reduction: str, dtype: torch.dtype
) -> LossProblem:
    _check(x, target, weight, ignore_index)
    if dtype not in (x.dtype, torch.float32):
        raise TypeError(f"dtype must be torch.float32 or the input's {x.dtype}, not {dtype!r}")
    loss, totals = forward_outputs(x, target, weight, ignore_index, choice("reduction", reduction, REDUCTIONS), dtype)
    per_row = {"target": target} | ({"losses": loss} if reduction == "none" else {})
    rows = arrange(x.shape, [class_dim(x)], {"x": x, **per_row}, per_row)
    operands, labels = rows.operands, _labels(rows, weight, ignore_index)
    return LossProblem(
        dtype=x.dtype,
        sizes=sizes_of(rows),
        outputs=[loss, totals],
        layout=_layout(rows, x, {"target": target, "weight": weight, "loss": loss}, ["unreduced"] * (len(per_row) > 1)),
        template="cross_entropy",
        rows=rows,
        inputs={"x": operands["x"]},
        targets={"losses": operands.get("losses"), "logits": operands["x"], "labels": labels},
        per_row=True,
        reduction=reduction,
    )


def backward(
    x: Buffer, target: Buffer, weight: Buffer | None, ignore_index: int, dy: Buffer, totals: Buffer
) -> RowProblem:
    """`dy` has a value for each row. That of a sum or a mean is expanded."""
    _check(x, target, weight, ignore_index)
    if dy.shape != target.shape or (totals.shape, strides_of(totals)) != ((2,), (1,)):
        raise ValueError("dy must have the target's shape, and the totals must be those of the forward pass")
    (dx,) = backward_outputs(x)
    rows = arrange(x.shape, [class_dim(x)], {"x": x, "target": target, "dy": dy, "out": dx}, ["target", "dy"])
    operands, labels, is_unreduced = rows.operands, _labels(rows, weight, ignore_index), any(broadcast_strides(dy))
    return RowProblem(
        dtype=x.dtype,
        sizes=sizes_of(rows),
        outputs=[dx],
        layout=_layout(rows, x, {"target": target, "weight": weight, "dy": dy}, ["unreduced"] * is_unreduced),
        template="cross_entropy_backward",
        rows=rows,
        inputs={"x": operands["x"], "labels": labels, "dy": operands["dy"], "totals": totals},
        targets={"out": operands["out"]},
    )


def _check(x: Buffer, target: Buffer, weight: Buffer | None, ignore_index: int) -> None:
    check_float("cross_entropy", x.dtype)
    if not x.ndim or not (classes := x.shape[class_dim(x)]):
        raise ValueError(f"input must be [classes] or [batch, classes, ...], with 1 class or more, not {list(x.shape)}")
    if target.dtype != torch.int64:
        raise TypeError(f"target must hold class indices as torch.int64, not {target.dtype}")
    if target.shape != (wanted := target_shape(x)):
        raise ValueError(f"target must be {list(wanted)} for an input of {list(x.shape)}, not {list(target.shape)}")
    if weight is not None and (weight.shape != (classes,) or broadcast_strides(weight) != (classes > 1,)):
        raise ValueError(f"weight must be contiguous, with a value for each of the {classes} classes, not {weight}")
    if weight is not None and weight.dtype not in FLOATS:
        raise TypeError(f"weight must be float16, bfloat16 or float32, not {weight.dtype}")
    if abs(ignore_index) > FURTHEST_IGNORED:
        raise ValueError(f"ignore_index must be from -2^60 to 2^60, not {ignore_index}")


def _labels(rows: Layout, weight: Buffer | None, ignore_index: int) -> Labels:
    return Labels(rows.operands["target"], rows.shape.n, tag(tag(ignore_index)), weight, FLAGS[weight is not None])


def _layout(rows: Layout, x: Buffer, others: Mapping[str, Buffer | None], options: Sequence[str]) -> str:
    given = {name: buffer for name, buffer in others.items() if buffer is not None}
    words = layout_words(rows, {name: buffer for name, buffer in given.items() if name != "target"}, x.dtype)
    words += [f"{name}=shifted" for name, buffer in given.items() if buffer.misalignment]
    return ", ".join([*words, *["weight"] * ("weight" in given), *options])
