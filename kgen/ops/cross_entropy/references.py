"""Cross-entropy in torch, for CPU tensors and for checking candidates."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.accuracy import Expectation
from kgen.autotune.buffer import memory_of
from kgen.autotune.operator import Part
from kgen.ops.cross_entropy.problems import class_dim
from kgen.ops.rows.corners import corners_of

ELEMENTS_AT_ONCE = 1 << 22
IGNORED_EVERY = 8


def _rows(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, ...]:
    """The log-probabilities, and for each row whether it is kept, its label and its weight, in the logits' rank."""
    log_probabilities = x.log_softmax(class_dim(x), torch.promote_types(x.dtype, torch.float32))
    is_kept = (target := target.unsqueeze(class_dim(x))) != ignore_index
    label = target.where(is_kept, 0)
    share = is_kept if weight is None else weight[label].where(is_kept, 0)
    return log_probabilities, is_kept, label, share.to(log_probabilities.dtype)


def _losses(x: Tensor, *labels: Any) -> tuple[Tensor, Tensor]:
    log_probabilities, is_kept, label, share = _rows(x, *labels)
    losses = (-share * log_probabilities.gather(class_dim(x), label)).where(is_kept, 0)
    return losses.squeeze(class_dim(x)), share.sum()


def _reduced(losses: Tensor, weights: Tensor, reduction: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    total, divisor = losses.sum(), weights if reduction == "mean" else torch.ones_like(weights)
    totals = torch.stack([total.detach(), divisor]).to(torch.promote_types(dtype, torch.float32))
    return (losses if reduction == "none" else total / divisor).to(dtype), totals


def forward(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _reduced(*_losses(x, target, weight, ignore_index), reduction, dtype)


def backward(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, dy: Tensor, totals: Tensor) -> Tensor:
    log_probabilities, is_kept, label, share = _rows(x, target, weight, ignore_index)
    scale = share * dy.unsqueeze(class_dim(x)).where(is_kept, 0) / totals[1].where(is_kept, 1)
    return (log_probabilities.exp() * scale).scatter_add(class_dim(x), label, -scale).to(x.dtype)


def make_labels(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, *rest: Any) -> None:
    """Labels all over the classes, with some ignored. Weights and the divisor are positive, so that no sum cancels."""
    labels = memory_of(target)
    labels.random_(x.shape[class_dim(x)], generator=torch.Generator(x.device).manual_seed(0))
    labels[IGNORED_EVERY - 1 :: IGNORED_EVERY] = ignore_index
    for positive in filter(torch.is_tensor, (weight, rest[-1])):
        memory_of(positive).abs_().add_(0.5)


def forward_fault(args: Sequence[Any], outputs: Sequence[Tensor]) -> str | None:
    """The totals need every row, so all are checked, some at a time."""
    x, target, weight, ignore_index, reduction, dtype = args
    if x.ndim == 1 or not x.numel():
        return Expectation(forward, args).fault(outputs)
    longest = max(range(target.ndim), key=target.size)
    step = max(1, ELEMENTS_AT_ONCE * target.size(longest) // x.numel())
    pieces = zip(x.split(step, longest + (longest > 0)), target.split(step, longest), strict=True)
    losses, weights = zip(*(_losses(rows.double(), own, weight, ignore_index) for rows, own in pieces), strict=True)
    exact = torch.cat(losses, longest), torch.stack(weights).sum()
    return Expectation(_reduced, [*exact, reduction, dtype]).fault(outputs)


def corners(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
    x, target, weight, ignore_index, dy, totals = args
    for corner in corners_of(x.shape, [class_dim(x)]):
        yield [corner.cut(x), corner.cut(target), weight, ignore_index, corner.cut(dy), totals], [corner.cut(*outputs)]


def backward_fault(args: Sequence[Any], outputs: Sequence[Tensor]) -> str | None:
    """Among many classes, a label's gradient is so much the largest that it would hide errors in the others."""

    def off_labels(dx: Tensor, target: Tensor) -> Tensor:
        label = target.where(target != args[3], 0).unsqueeze(class_dim(dx))
        return dx.scatter(class_dim(dx), label, 0)

    faults = (
        Expectation(lambda *part: off_labels(backward(*part), part[1]), part).fault([off_labels(dx, part[1])])
        for part, (dx,) in corners(args, outputs)
    )
    return next(filter(None, faults), None)
