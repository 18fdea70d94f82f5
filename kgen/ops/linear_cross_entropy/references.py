"""A linear cross-entropy in torch, and the part of it on which the tuner checks a candidate. `call` is a Definition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgen.autotune import Definition
from kgen.ops.linear_cross_entropy.variants import padded

ELEMENTS_AT_ONCE = 1 << 24
CHECKED_COLUMNS = 8


class Terms(NamedTuple):
    """Of some tokens. The formulas are at the top of the template."""

    scores: Tensor
    lse: Tensor
    log_probabilities: Tensor
    is_kept: Tensor
    label: Tensor
    weights: Tensor
    """The classes'."""

    @classmethod
    def of(cls, call: Any, logits: Tensor, target: Tensor) -> "Terms":
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if call.linear_bias is not None:
            scores = scores + call.linear_bias.to(logits.dtype)
        if call.logit_scale is not None:
            scores = scores * call.logit_scale
        if call.softcap is not None:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        is_kept = target[:, None] != call.ignore_index
        label, weights = target[:, None].where(is_kept, 0), _class_weights(call).to(scores.dtype)
        return cls(scores, scores.logsumexp(1, keepdim=True), scores.log_softmax(1), is_kept, label, weights)

    def losses(self, call: Any) -> Tensor:
        losses = -self.weights[self.label] * self.log_probabilities.gather(1, self.label)
        if smoothing := call.label_smoothing:
            uniform = -(self.weights * self.log_probabilities).mean(1, keepdim=True)
            losses = (1 - smoothing) * losses + smoothing * uniform
        if call.z_loss:
            losses = losses + call.z_loss * self.lse**2
        return losses.where(self.is_kept, 0)[:, 0]

    def dlogits(self, call: Any, incoming: Tensor) -> Tensor:
        """Without `logit_scale`. `incoming` has a value for each token."""
        hard = (1 - call.label_smoothing) * self.weights[self.label]
        soft = call.label_smoothing / self.weights.shape[0] * self.weights
        share = hard + soft.sum() + 2 * call.z_loss * self.lse
        dscores = (self.log_probabilities.exp() * share - soft).scatter_add(1, self.label, -hard)
        if call.softcap is not None:
            dscores = dscores * (1 - (self.scores / call.softcap) ** 2)
        return dscores * incoming[:, None].where(self.is_kept, 0)


class Survey(NamedTuple):
    """What the kernel of that name finds."""

    incoming: Tensor
    """The boosted gradient of each token's loss."""
    divisor: Tensor
    unit: Tensor

    @classmethod
    def of(cls, call: Any, dy: Tensor | None, dtype: torch.dtype) -> "Survey":
        dtype, is_kept = torch.promote_types(dtype, torch.float32), call.target != call.ignore_index
        weights = _class_weights(call).to(dtype)
        incoming = is_kept.to(dtype) if dy is None else dy.to(dtype).where(is_kept, 0)
        bound = _largest_finite(weights).clamp(min=64 * call.z_loss) * _largest_finite(incoming)
        boost = torch.exp2((9 - torch.frexp(bound).exponent.clamp(-63, 65)).to(dtype))
        divisor = weights[call.target.where(is_kept, 0)].where(is_kept, 0).sum()
        divisor = divisor if call.reduction == "mean" else torch.ones_like(divisor)
        scale = 1.0 if call.logit_scale is None else call.logit_scale
        return cls(incoming * boost, divisor, (scale / boost / divisor).where(is_kept.any(), 0))

    def reduced(self, call: Any, losses: Tensor) -> Tensor:
        return losses if call.reduction == "none" else losses.sum() / self.divisor


def _class_weights(call: Any) -> Tensor:
    return call.input.new_ones(call.linear_weight.shape[0]) if call.weight is None else call.weight.detach()


def _largest_finite(values: Tensor) -> Tensor:
    return pad(values.detach().abs().nan_to_num(0, 0), (0, 1)).max()


def _sums(call: Any, dlogits: Tensor, x: Tensor, weight: Tensor) -> list[Tensor | None]:
    """`dlogits` is rounded to the dtype of the products, which are then summed in its own."""
    dlogits, x, weight = (one.to(x.dtype).to(dlogits.dtype) for one in (dlogits, x, weight))
    return [
        dlogits @ weight if call.wants_input else None,
        dlogits.T @ x if call.wants_weight else None,
        dlogits.sum(0) if call.wants_bias else None,
    ]


def _terms(call: Any) -> tuple[Terms, Tensor, Tensor]:
    x, weight = call.input.to(call.dtype), call.linear_weight.to(call.dtype)
    return Terms.of(call, x @ weight.T, call.target), x, weight


def forward(call: Any) -> list[Tensor | None]:
    (terms, x, weight), survey = _terms(call), Survey.of(call, None, call.dtype)
    loss, sums = survey.reduced(call, terms.losses(call)), [None] * 3
    if not any(call.wants):
        return [loss, survey.unit, *sums]
    with torch.no_grad():
        dx, dweight, dbias = _sums(call, terms.dlogits(call, survey.incoming), x, weight)
    padding = padded(weight.shape[0]) - weight.shape[0]
    dweight = None if dweight is None else pad(dweight, (0, 0, 0, padding))
    return [loss, survey.unit, dx, dweight, None if dbias is None else pad(dbias, (0, padding))]


def backward(call: Any) -> list[Tensor | None]:
    if call.unit is not None:
        sums, factor = call.sums, call.unit * call.dy
    else:
        (terms, x, weight), survey = _terms(call), Survey.of(call, call.dy, call.dtype)
        sums, factor = _sums(call, terms.dlogits(call, survey.incoming), x, weight), survey.unit
    return [
        (own[: leaf.shape[0]] * factor).to(leaf.dtype) if is_wanted else None
        for own, leaf, is_wanted in zip(sums, call.leaves, call.wants, strict=True)
    ]


class Excerpt(Definition):
    """The loss and the gradients' last columns, to which every logit contributes. It takes some tokens at a time.

    The tuner widens `dtype`, and so no whole tensor of `call`. Results are judged at bfloat16's precision whatever
    their own: cuBLAS's error over so many classes depends on the kernel that it picks for a shape, and on TF32.
    """

    call: Any
    dy: Tensor | None
    """A backward pass has it. Its gradients are checked, where a forward pass has its loss, its unit and its sums."""
    dtype: torch.dtype

    def pieces(self, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = zip(gradients, self.call.leaves, strict=True)
        cut = [one[: len(leaf)] for one, leaf in pairs if one is not None]
        return [one[:, -CHECKED_COLUMNS:] if one.ndim == 2 else one for one in cut]

    def reference(self) -> list[Tensor]:
        call, survey = self.call, Survey.of(self.call, self.dy, self.dtype)
        classes, hidden = call.linear_weight.shape
        blocks = call.linear_weight.split(max(1, ELEMENTS_AT_ONCE // hidden))
        step, losses, dxs = max(1, ELEMENTS_AT_ONCE // classes), [], []
        totals: list[Any] = [None, None]
        for x, target, incoming in zip(*(one.split(step) for one in (call.input, call.target, survey.incoming))):  # noqa: B905
            x = x.to(self.dtype)
            terms = Terms.of(call, torch.cat([x @ block.to(self.dtype).T for block in blocks], 1), target)
            losses.append(terms.losses(call))
            if any(call.wants):
                columns = (one[:, -CHECKED_COLUMNS:] for one in (x, call.linear_weight))
                dx, *others = _sums(call, terms.dlogits(call, incoming), *columns)
                dxs += [] if dx is None else [dx]
                totals = [new if old is None else old + new for old, new in zip(totals, others, strict=True)]
        results = [one for one in (torch.cat(dxs) if dxs else None, *totals) if one is not None]
        if self.dy is None:
            results = [survey.reduced(call, torch.cat(losses)), survey.unit, *results]
        else:
            results = [one * survey.unit for one in results]
        return results if self.dtype == torch.float64 else [one.bfloat16() for one in results]
