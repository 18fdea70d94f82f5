"""A patched module is of a subclass that has the same name and rewritten methods.

Unlike a `forward` set on the module, that survives `deepcopy`, pickling and DataParallel's replicas.
"""

import ast
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any, NamedTuple

from kgen.integrations import huggingface
from kgen.integrations.huggingface import hooks
from kgen.integrations.patching import fusing, head, positions, rotary
from kgen.integrations.patching.methods import call, methods_of, names_in, rebuilt, tree_of
from kgen.integrations.patching.regions import Fuser, Region


class Plan(NamedTuple):
    """What to replace in a module's methods."""

    children: tuple[tuple[str, str], ...] = ()
    """The norms and activations to fuse, each with the name of its type."""
    rotaries: tuple[str, ...] = ()
    head: str | None = None
    counts_positions: bool = False


class Rewritten(NamedTuple):
    kind: type
    regions: list[Region]


class _Rotator(ast.NodeTransformer):
    def __init__(self, names: tuple[str, ...], helper: Callable[[Any], str]) -> None:
        self._names, self._helper = names, helper

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if rotary.function_called(node) not in self._names:
            return node
        return ast.copy_location(call(self._helper(rotary.rotate), node.func, *node.args, keywords=node.keywords), node)


def rewritten(kind: type, plan: Plan) -> Rewritten:
    hooks.watch_class(kind)  # now, since that replaces its `forward`
    names = {*dict(plan.children), *plan.rotaries}
    methods = [
        (name, one)
        for name, one in methods_of(kind).items()
        if names.intersection(names_in(one)) or ((plan.head or plan.counts_positions) and name == "forward")
    ]
    return _subclass(kind, plan, tuple(methods))


@cache
def _subclass(kind: type, plan: Plan, methods: tuple[tuple[str, FunctionType], ...]) -> Rewritten:
    regions: list[Region] = []
    own = {
        name: _method(one, plan if name == "forward" else plan._replace(head=None), regions) for name, one in methods
    }

    @wraps(kind.__init__)  # type: ignore[misc]
    def initialise(module: Any, *args: Any, **kwargs: Any) -> None:
        if type(module) is subclass:  # as in `type(model)(config)`, which makes another model
            module.__class__ = kind
        kind.__init__(module, *args, **kwargs)  # type: ignore[misc]

    def reduce(module: Any, protocol: int) -> Any:
        if type(module) is not subclass:
            return object.__reduce_ex__(module, protocol)
        return _blank, (kind, plan), module.__getstate__()

    body = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    body |= {name: _unless_replaced(kind, name, one, own[name]) for name, one in methods if own[name]}
    body |= {"_kgen_plan": plan, "__init__": initialise, "__reduce_ex__": reduce}
    subclass = type(kind.__name__, (kind,), body)
    return Rewritten(subclass, regions)


def _unless_replaced(kind: type, name: str, old: FunctionType, new: Any) -> Any:
    """A method that someone gives the original class later must not stay hidden behind the subclass."""

    @wraps(new)
    def method(*args: Any, **kwargs: Any) -> Any:
        current = getattr(kind, name)
        return (new if current is old else current)(*args, **kwargs)

    method.__code__ = method.__code__.replace()  # type: ignore[attr-defined]  # Dynamo limits the compiles of each
    return method


def _method(method: FunctionType, plan: Plan, regions: list[Region]) -> FunctionType | None:
    tree, helpers = tree_of(method), dict[str, Any]()

    def helper(function: Any) -> str:
        helpers[name := f"_kgen_{len(helpers)}"] = function
        return name

    def runner(region: Region) -> str:
        regions.append(region)
        return helper(fusing.runner(region.name, region.source, len(region.children)))

    Fuser(tree, dict(plan.children), runner).visit(tree)
    _Rotator(plan.rotaries, helper).visit(tree)
    if plan.counts_positions:
        positions.Marker(helper).visit(tree)
    if plan.head:
        head.Deferrer(tree, plan.head, helper).visit(tree)
    return rebuilt(method, tree, helpers) if helpers else None


def _blank(kind: type, plan: Plan) -> Any:
    """Pickles name this function. Their process may not have met `"kgen"` attention yet."""
    huggingface.register()
    return object.__new__(rewritten(kind, plan).kind)


def original(kind: type) -> type:
    """FSDP may since have put a class on top. A user's subclass stays, since its `super()` names it."""
    if "_kgen_plan" in vars(kind):
        return kind.__bases__[0]
    if not hasattr(kind, "_kgen_plan") or "forward" in vars(kind):
        return kind
    return type(kind.__name__, tuple(map(original, kind.__bases__)), dict(vars(kind)))
