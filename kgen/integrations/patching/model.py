"""`patch` and `unpatch`."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from kgen.integrations import huggingface
from kgen.integrations.patching import attention, classes, planning
from kgen.integrations.patching.fusing import part_of
from kgen.ops.arguments import choice

PARTS = {part: part for part in ("norm", "activation", "rotary", "attention", "head")}


class Finding(NamedTuple):
    part: str
    name: str
    """A module's class, and then the child, function or method of it."""
    modules: int
    replaced: bool
    reason: str
    """Why it was left."""


class Findings(list[Finding]):
    def __str__(self) -> str:
        lines = [
            f"{one.part}: {'replaced' if one.replaced else 'left'} {one.name}"
            + f" in {one.modules} modules" * (one.modules > 1)
            + f": {one.reason}" * (not one.replaced)
            for one in self
        ]
        return "\n".join(lines) or "kgen found nothing that it could replace"


def patch(model: torch.nn.Module, only: Iterable[str] | None = None) -> Sequence[Finding]:
    """Gives one transformers model kgen's kernels, in place. Print the result to see what was replaced, and what not.

    Each replacement is first compared with the original. In training, a call with labels then returns no logits.

    Args:
        model: A transformers model, or a module that holds one, as peft's and DDP's do.
        only: Some of "norm", "activation", "rotary", "attention" and "head". Without "head", the logits are made.
    """
    names = PARTS if only is None else [only] if isinstance(only, str) else only
    parts = {choice("each name in `only`", name, PARTS) for name in names}
    unpatch(model)
    huggingface.register()
    layers = attention.switch(model) if "attention" in parts else []
    found = Counter(("attention", type(layer).__name__, reason) for layer, reason in layers)
    outermost = _outermost(model) if "head" in parts else []  # an outer model may read an inner one's logits
    decisions: dict[Hashable, planning.Decision] = {}
    fused: set[torch.nn.Module] = set()  # kgen.fuse must find their own `forward`
    for module in (one for one in model.modules() if one not in fused):
        key = planning.likeness(module), module if module in outermost else None
        if key not in decisions:
            decisions[key] = planning.decide(module, parts, module in outermost)
        module.__class__, reasons = decisions[key]
        inner = (child for name, child in module.named_children() if reasons.get((part_of(name, child), name)) == "")
        fused.update(one for child in inner for one in child.modules())
        found.update((part, f"{type(module).__name__}.{name}", reason) for (part, name), reason in reasons.items())
    rows = (Finding(part, name, count, not reason, reason) for (part, name, reason), count in found.items())
    return Findings(sorted(rows, key=lambda one: [*PARTS].index(one.part)))


def unpatch(model: torch.nn.Module) -> None:
    """Undoes `patch`."""
    if not isinstance(model, torch.nn.Module) or not _outermost(model):
        raise TypeError(f"kgen patches a transformers model, or a module that holds one, not a {type(model).__name__}")
    attention.restore(model)
    for module in model.modules():
        module.__class__ = classes.original(type(module))


def _outermost(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]
