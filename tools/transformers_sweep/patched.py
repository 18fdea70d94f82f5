"""Runs one architecture as it is and under `kgen.patch`, with its loss and gradients, and gives a verdict."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kgen
from kgen.integrations.patching.model import PARTS
from tools.transformers_sweep import cases, models
from tools.transformers_sweep.comparison import Subject, described, outcome

GRADIENT_TOLERANCE = 2e-3
# A gradient that is 0 by symmetry, as a key's bias has, is all rounding. So this share of the largest counts too.
FLOOR = 1e-3
NUDGES = 3
EXTENTS = "all", "some", "none"


def judge(subject: Subject) -> dict[str, Any]:
    model = models.build(subject.kind, subject.config, subject.reference)
    try:
        findings = kgen.patch(model)
    except Exception as error:
        return {"verdict": "wrong", "cause": described(error)}
    found = _outcomes(subject, model)
    faults = [f"{label}: {text}" for label, text in found.items() if text != "matched"]
    verdict = "wrong" if faults else "matched" if any(one.replaced for one in findings) else "unused"
    if faults and _is_unstable(subject, found):
        verdict = "unstable"
    replaced = {part: [one.replaced for one in findings if one.part == part] for part in PARTS}
    return {
        "verdict": verdict,
        "cause": next(iter(faults), None),
        "class": subject.kind.__name__,
        "cases": found,
        "parts": {part: EXTENTS[(not all(own)) + (not any(own))] for part, own in replaced.items() if own},
        "left": [f"{one.part} {one.name}: {one.reason}" for one in findings if not one.replaced],
    }


def _outcomes(subject: Subject, model: Any) -> dict[str, str]:
    found = {label: outcome(partial(case, model), subject.wanted[label]) for label, case in subject.cases.items()}
    return found | _training(subject, model)


def _is_unstable(subject: Subject, found: Mapping[str, str]) -> bool:
    """Whether rounding alone fails each of these cases, as it may where a top-k has ties. No error is excused."""
    unexplained = {label: text for label, text in found.items() if text != "matched"}
    if not all(text.startswith("wrong by") for text in unexplained.values()):
        return False
    for seed in range(NUDGES):
        model, generator = models.build(subject.kind, subject.config, subject.reference), torch.manual_seed(seed)
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data *= 1 + torch.finfo(weight.dtype).eps * torch.randn(weight.shape, generator=generator).sign()
        nudged = _outcomes(subject, model)
        if not (unexplained := {label: text for label, text in unexplained.items() if nudged[label] == "matched"}):
            return True
    return False


def _training(subject: Subject, model: Any) -> dict[str, str]:
    """By the model's own loss where the inputs can be its labels, and otherwise by a random sum of its outputs."""
    ids = subject.inputs.get("decoder_input_ids", subject.inputs.get("input_ids"))
    losses: dict[str, Callable[[Any], Tensor]] = {"gradients": partial(_random_sum, subject.inputs)}
    if ids is not None and "labels" in inspect.signature(model.forward).parameters:
        losses = {"loss and gradients": partial(_own_loss, {**subject.inputs, "labels": ids})} | losses
    for label, loss in losses.items():
        try:
            wanted = _with_gradients(loss, subject.model)
        except Exception:
            continue
        try:
            pairs = [*zip(_with_gradients(loss, model), wanted, strict=True)]
        except Exception as error:
            return {label: f"wrong: {described(error)}"}
        floor = FLOOR * max(one.abs().max() for one in wanted[1:])
        worst = torch.stack([(ours - one).abs().max() / one.abs().max().clamp(min=floor) for ours, one in pairs]).max()
        return {label: "matched" if worst <= GRADIENT_TOLERANCE else f"wrong by {worst:.2g}"}
    return {}


def _own_loss(inputs: Any, model: Any) -> Tensor:
    torch.manual_seed(2)
    model.training = True  # of the outermost module alone, so that nothing is dropped out
    try:
        return model(**copy.deepcopy(inputs)).loss
    finally:
        model.training = False


def _random_sum(inputs: Any, model: Any) -> Tensor:
    outputs, generator = cases.forward(model, inputs), torch.Generator().manual_seed(3)
    terms = [one.where(one.abs() < 1e30, 0) * torch.rand(one.shape, generator=generator) for one in outputs]
    return torch.stack([term.mean() for term in terms]).sum()


def _with_gradients(loss: Callable[[Any], Tensor], model: Any) -> list[Tensor]:
    weights = [one for one in model.parameters() if one.requires_grad and one.numel()]
    found = [value := loss(model), *torch.autograd.grad(value, weights, materialize_grads=True)]
    if not all(one.isfinite().all() for one in found) or not any(one.any() for one in found[1:]):
        raise ArithmeticError("the loss or a gradient is not finite, or all the gradients are 0")
    return [one.detach() for one in found]


def table(patches: Sequence[Mapping[str, str]]) -> str:
    """In how many architectures each part was replaced everywhere, somewhere and nowhere."""
    counts = Counter(pair for parts in patches for pair in parts.items())
    rows = [[part, *(str(counts[part, extent]) for extent in EXTENTS)] for part in PARTS]
    return "\n".join(f"| {' | '.join(row)} |" for row in [["part", *EXTENTS], ["---", *["--:"] * 3], *rows])
