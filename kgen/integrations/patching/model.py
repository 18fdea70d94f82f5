"""`patch` and `unpatch`."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from kgen.integrations import huggingface
from kgen.integrations.patching import attention, classes, planning, rotary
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
        return "\n".join(map(_line, self)) or "kgen found nothing that it could replace"


def _line(finding: Finding) -> str:
    what = finding.name if finding.modules == 1 else f"{finding.name} in {finding.modules} modules"
    return f"{finding.part}: replaced {what}" if finding.replaced else f"{finding.part}: left {what}: {finding.reason}"


def patch(model: torch.nn.Module, only: Iterable[str] | None = None) -> Sequence[Finding]:
    """Gives one transformers model kgen's kernels, in place. Print the result to see what was replaced, and what not.

    Each replacement is first compared with the original. In training, a call with labels then returns no logits.

    Args:
        model: A transformers model, or a module that holds one, as peft's and DDP's do.
        only: Some of "norm", "activation", "rotary", "attention" and "head". Without "head", the logits are made.
    """
    names = PARTS if only is None else [only] if isinstance(only, str) else only
    parts = {choice("each name in `only`", name, PARTS) for name in names}
    outermost = _checked(model)  # only these get a head, since an outer model may read an inner one's logits
    unpatch(model)
    huggingface.register()
    rotary.form_of.cache_clear()
    layers = attention.switch(model) if "attention" in parts else {}
    found = Counter(("attention", type(layer).__name__, reason or "") for layer, reason in layers.items())
    decisions: dict[Hashable, planning.Decision] = {}
    fused: set[torch.nn.Module] = set()  # kgen.fuse must find their own `forward`
    for module in model.modules():
        if module in fused or isinstance(module, torch.jit.ScriptModule):
            continue
        key = planning.likeness(module), module if module in outermost else None
        if key not in decisions:
            decisions[key] = planning.decide(module, parts, module in outermost)
        module.__class__, replaced, left = decisions[key]
        for site in *replaced, *left:
            found[site.part, f"{type(module).__name__}.{site.name}", left.get(site, "")] += 1
        for site in replaced:
            fused.update(child.modules() if (child := module._modules.get(site.name)) is not None else ())
    rows = (Finding(part, name, count, not reason, reason) for (part, name, reason), count in found.items())
    return Findings(sorted(rows, key=lambda one: [*PARTS].index(one.part)))


def unpatch(model: torch.nn.Module) -> None:
    """Undoes `patch`."""
    _checked(model)
    attention.restore(model)
    for module in model.modules():
        module.__class__ = classes.original(type(module))


def _checked(model: object) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module) or not (outermost := _outermost(model)):
        raise TypeError(f"kgen patches a transformers model, or a module that holds one, not a {type(model).__name__}")
    return outermost


def _outermost(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]
