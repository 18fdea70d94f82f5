"""`torch.ops.kgen.fused`, which serves every fused function while torch is tracing or watching.

Exported programs name it, so its schema may only gain trailing arguments with defaults.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.tuner.accuracy import as_tuple
from kgen.fusion.ir.graph import parsed
from kgen.fusion.reference import allocated, packed
from kgen.fusion.rule import Lookup, rule_for
from kgen.runtime import compat

_LIBRARY = torch.library.Library("kgen", "FRAGMENT")
_LIBRARY.define(
    "fused(str name, str graph, Tensor[] tensors, float[] floats, SymInt[] integers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def dispatch(name: str, args: Sequence[Any]) -> Any:
    groups: dict[str, list[Any]] = {"tensor": [], "float": [], "int": []}
    for one, value in zip(parsed(args[0]).inputs, args[1:], strict=True):
        groups["tensor" if one.axes is not None else one.node.kind].append(value)
    return packed(torch.ops.kgen.fused.default(name, args[0], *groups.values()))


def _kernel(step: Callable[[str, Sequence[Any]], Any]) -> Callable[..., list[Tensor]]:
    def kernel(name: str, text: str, tensors: list[Tensor], floats: list[float], integers: list[int]) -> list[Tensor]:
        groups: dict[str, Any] = {"tensor": iter(tensors), "float": iter(floats), "int": iter(integers)}
        values = [next(groups["tensor" if one.axes is not None else one.node.kind]) for one in parsed(text).inputs]
        return [*as_tuple(step(name, (text, *values)))]

    return kernel


def _below_autograd(name: str, args: Sequence[Any]) -> Any:
    with compat.below_autograd():
        return dispatch(name, args)


def register(operator_for: Lookup) -> None:
    def with_autograd(name: str, args: Sequence[Any]) -> Any:
        if not (rule := rule_for(name, args, operator_for)):
            return _below_autograd(name, args)
        return rule.trimmed(rule.around(rule.plan_of(partial(_below_autograd, rule.forward.name))))(args)

    @torch.no_grad()
    def computed(name: str, args: Sequence[Any]) -> Any:
        return operator_for(name).prepared(args).plan(args)

    _LIBRARY.impl("fused", _kernel(with_autograd), "Autograd")
    _LIBRARY.impl("fused", _kernel(computed), "CompositeExplicitAutograd")
    torch.library.register_fake("kgen::fused", _kernel(lambda name, args: allocated(*args)), lib=_LIBRARY)
