"""Decides what to replace in one module, and says why the rest stays."""

import ast
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from kgen.integrations.patching import fusing, head, positions, rotary
from kgen.integrations.patching.classes import Plan, rewritten
from kgen.integrations.patching.methods import Left, methods_of, names_in, tree_of


class Site(NamedTuple):
    part: str
    name: str
    """Of the module's child, of a function that it calls, or of its method."""


class Decision(NamedTuple):
    kind: type
    replaced: list[Site]
    left: dict[Site, str]
    """Each with its reason."""


def _children_of(module: torch.nn.Module) -> dict[Site, str]:
    """Its norms and activations, each with the name of its type. An activation may be a plain function."""
    functions = [(name, one) for name, one in vars(module).items() if not name.startswith("_")]
    found = {Site(fusing.part_of(name, one), name): one for name, one in (*functions, *module._modules.items())}
    return {site: getattr(one, "__name__", type(one).__name__) for site, one in found.items() if site.part}


def _rotaries_of(kind: type) -> dict[Site, list[Any]]:
    """The rotary functions among the globals that its methods mention, each with those methods."""
    found: dict[Site, list[Any]] = {}
    for method in methods_of(kind).values():
        for name in filter(rotary.NAME.search, names_in(method)):
            if callable(function := inspect.unwrap(method).__globals__.get(name)) and not isinstance(function, type):
                found.setdefault(Site("rotary", name), []).append(method)
    return found


def likeness(module: torch.nn.Module) -> tuple[Any, ...]:
    """Modules that have this in common get one decision. Each call still reads its own module's settings."""
    return type(module), "forward" in vars(module), *_children_of(module).items()


def decide(module: Any, parts: Collection[str], has_head: bool) -> Decision:
    children, rotaries, left = _children_of(module), _rotaries_of(type(module)), dict[Site, str]()
    sites = [site for site in (*children, *rotaries, *[Site("head", "forward")] * has_head) if site.part in parts]
    plan = Plan()
    try:
        if "forward" in vars(module):
            raise Left("the module's forward has been replaced, as accelerate does: patch the model before that")
        for site in sites:
            try:
                if site.part == "rotary":
                    _compare_rotary(site.name, rotaries[site])
                    plan = plan._replace(rotaries=(*plan.rotaries, site.name))
                elif site.part == "head":
                    name = head.name_in(module)
                    head.compare(module, name, rewritten(type(module), Plan(head=name)).kind)
                    plan = plan._replace(head=name)
            except Left as reason:
                left[site] = str(reason)
        fusable = {site: word for site, word in children.items() if site in sites}
        while faults := _unfusable(module, fusable):  # without those, the others fall into new regions
            left |= faults
            fusable = {site: word for site, word in fusable.items() if site not in faults}
        is_model = "attention" in parts and isinstance(module, PreTrainedModel)
        plan = plan._replace(children=_by_name(fusable), counts_positions=is_model and positions.are_counted_by(module))
        kind = type(module) if plan == Plan() else rewritten(type(module), plan).kind
    except Left as reason:
        return Decision(type(module), [], {site: left.get(site, str(reason)) for site in sites})
    return Decision(kind, [site for site in sites if site not in left], left)


def _by_name(children: dict[Site, str]) -> tuple[tuple[str, str], ...]:
    return tuple((site.name, word) for site, word in children.items())


def _unfusable(module: Any, children: dict[Site, str]) -> dict[Site, str]:
    regions = rewritten(type(module), Plan(_by_name(children))).regions if children else []
    called = {name for region in regions for name in region.children}
    faults = {site: "no method calls it by name, on plain arguments" for site in children if site.name not in called}
    for region in regions:
        try:
            fusing.compare(region, module)
        except Left as reason:
            faults |= {site: str(reason) for site in children if site.name in region.children}
    return faults


def _compare_rotary(name: str, methods: list[Any]) -> None:
    for method in methods:
        calls = [node for node in ast.walk(tree_of(method)) if isinstance(node, ast.Call)]
        if not (calls := [call for call in calls if rotary.function_called(call) == name]):
            raise Left("it is not called on tensors and two tables")
        for call in calls:
            rotary.compare(inspect.unwrap(method).__globals__[name], call)
