"""torch's losses. One reduction can give each row's loss, or else the total of the elements' losses."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from kgen.fusion.tracing.errors import Refusal
from kgen.fusion.tracing.functions import FUNCTIONS, traces
from kgen.fusion.tracing.symbols import Symbol


def _loss(losses: Any, reduction: str, **unsupported: Any) -> Any:
    if given := [name for name, value in unsupported.items() if value is not None]:
        raise Refusal(f"it takes no {given[0]}")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction!r} is not a valid reduction")
    return losses if reduction == "none" else getattr(losses, reduction)()


@traces("nll_loss")
def _nll_loss(
    input: Symbol, target: Symbol, ignore_index: Any = -100, reduction: str = "mean", smoothing: Any = 0, **others: Any
) -> Any:
    if reduction != "none":
        raise Refusal("""pass reduction="none", and reduce the result outside the function""")
    classes, is_kept = min(1, len(input.dims) - 1), target != ignore_index
    picked = input.gather(classes, target.where(is_kept, 0).unsqueeze(classes)).squeeze(classes)
    if smoothing != 0:
        picked = picked * (1 - smoothing) + input.mean(classes) * smoothing
    return _loss(torch.where(is_kept, -picked, 0), "none", **others)


@traces()
def _cross_entropy(
    input: Symbol,
    target: Symbol,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0,
    **others: Any,
) -> Any:
    log_probabilities: Any = input.log_softmax(classes := min(1, len(input.dims) - 1))
    if not target.declared.is_floating_point:
        return _nll_loss(log_probabilities, target, ignore_index, reduction, label_smoothing, **others)
    if label_smoothing != 0:
        target = target * (1 - label_smoothing) + label_smoothing / input.size(classes)  # type: ignore[assignment]
    return _loss(-(log_probabilities * target).sum(classes), reduction, **others)


@traces()
def _kl_div(input: Symbol, target: Symbol, reduction: str = "mean", log_target: bool = False, **others: Any) -> Any:
    losses = target.exp() * (target - input) if log_target else torch.xlogy(target, target) - target * input
    if reduction == "batchmean":
        return _loss(losses, "sum", **others) / input.size(0)
    return _loss(losses, reduction, **others)


@traces()
def _binary_cross_entropy_with_logits(
    input: Symbol, target: Symbol, weight: Any = None, pos_weight: Any = None, reduction: str = "mean", **others: Any
) -> Any:
    positives = target if pos_weight is None else target * pos_weight
    losses = positives * F.softplus(-input) + (1 - target) * F.softplus(input)
    return _loss(losses if weight is None else losses * weight, reduction, **others)


@traces()
def _huber_loss(input: Symbol, target: Symbol, reduction: str = "mean", delta: Any = 1.0, **others: Any) -> Any:
    error = (input - target).abs()
    return _loss(torch.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction, **others)


@traces()
def _smooth_l1_loss(input: Symbol, target: Symbol, reduction: str = "mean", beta: Any = 1.0, **others: Any) -> Any:
    if beta == 0:
        return _loss((input - target).abs(), reduction, **others)
    return _huber_loss(input, target, reduction, beta, **others) / beta


FUNCTIONS["l1_loss"] = partial(_smooth_l1_loss, beta=0)
FUNCTIONS["mse_loss"] = lambda input, target, reduction="mean", **rest: _loss((input - target) ** 2, reduction, **rest)
