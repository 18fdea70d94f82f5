"""Decides what to replace in one module, and says why the rest stays."""

import ast
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from kgen.integrations.patching import fusing, head, rotary
from kgen.integrations.patching.classes import Plan, rewritten
from kgen.integrations.patching.methods import Left, innermost, methods_of, names_in, tree_of

Reasons = dict[tuple[str, str], str]
"""By part and name: why it is left, or "" if it is replaced."""


class Decision(NamedTuple):
    kind: type
    reasons: Reasons


def children_of(module: torch.nn.Module) -> dict[str, tuple[str, Any]]:
    """Its norms and activations, each with its part. An activation may be a plain function."""
    functions = {name: one for name, one in vars(module).items() if not name.startswith("_")}
    parts = ((name, fusing.part_of(name, one), one) for name, one in (functions | module._modules).items())
    return {name: (part, one) for name, part, one in parts if part}


def likeness(module: torch.nn.Module) -> tuple[Any, ...]:
    """Modules that have this in common get one decision. Each call still reads its own module's settings."""
    children = tuple((name, _type_name(one)) for name, (_, one) in children_of(module).items())
    return type(module), "forward" in vars(module), children


def decide(module: Any, parts: Collection[str], has_head: bool) -> Decision:
    children = {name: found for name, found in children_of(module).items() if found[0] in parts}
    reasons: Reasons = {(part, name): "" for name, (part, _) in children.items()}
    head_name = None
    try:
        reasons |= _rotaries(type(module)) if "rotary" in parts else {}
        if "forward" in vars(module):
            reasons |= {("head", "forward"): ""} if has_head else {}
            raise Left("the module's forward has been replaced, as accelerate does: patch the model before that")
        if has_head:
            head_name, reasons["head", "forward"] = _head(module)
        while True:
            fusable = tuple(
                (name, _type_name(one)) for name, (part, one) in children.items() if not reasons[part, name]
            )
            rotaries = tuple(name for (part, name), reason in reasons.items() if part == "rotary" and not reason)
            if (plan := Plan(fusable, rotaries, head_name)) == Plan():
                return Decision(type(module), reasons)
            kind, regions = rewritten(type(module), plan)
            faults = {name: "no method of its parent calls it by name, on plain arguments" for name, _ in fusable}
            faults = {name: fault for name, fault in faults.items() if not any(name in one.children for one in regions)}
            for region in regions:
                try:
                    fusing.compare(region, module)
                except Left as left:
                    faults |= dict.fromkeys(region.children, str(left))
            if not faults:
                return Decision(kind, reasons)
            reasons |= {(children[name][0], name): fault for name, fault in faults.items()}
    except Left as left:
        return Decision(type(module), {key: reason or str(left) for key, reason in reasons.items()})


def _type_name(child: Any) -> str:
    return getattr(child, "__name__", type(child).__name__)


def _rotaries(kind: type) -> Reasons:
    reasons: Reasons = {}
    for method in methods_of(kind).values():
        scope = innermost(method).__globals__ if names_in(method) else {}
        names = [name for name in names_in(method) if rotary.NAME.search(name) and callable(scope.get(name))]
        try:
            calls = [*ast.walk(tree_of(method))] if names else []
        except Left as left:
            calls, reasons = [], reasons | {("rotary", name): str(left) for name in names}
        for call in calls:
            if isinstance(call, ast.Call) and (name := rotary.function_called(call)) in names:
                try:
                    rotary.compare(scope[name], call)
                    reasons.setdefault(("rotary", name), "")
                except Left as left:
                    reasons["rotary", name] = str(left)
    return reasons


def _head(model: Any) -> tuple[str | None, str]:
    try:
        name = head.name_in(model)
        head.compare(model, name, rewritten(type(model), Plan(head=name)).kind)
    except Left as left:
        return None, str(left)
    return name, ""
