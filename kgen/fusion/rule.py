"""Puts a call of a fused function into autograd's graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.operators.autograd import Derivative, is_differentiated
from kgen.autotune.operators.plan import Plan
from kgen.autotune.tuner.accuracy import as_tuple
from kgen.fusion.backward import Training, training_for
from kgen.fusion.ir.evaluation import sizes_of
from kgen.fusion.ir.graph import parsed
from kgen.runtime import compat

Lookup = Callable[[str], Any]
"""Gives the FusedOperator of a name."""


def rule_for(name: str, args: Sequence[Any], operator_for: Lookup) -> "Rule | None":
    if not is_differentiated(args):
        return None
    pairs = zip(parsed(args[0]).inputs, args[1:], strict=True)
    is_dual = compat.in_forward_mode_ad()  # which then meets the error of Derivative
    wanted = tuple(one.name for one, value in pairs if isinstance(value, Tensor) and (value.requires_grad or is_dual))
    return Rule(name, training, args, operator_for) if (training := training_for(args[0], wanted)).seeds else None


class Rule(Derivative):
    def __init__(self, name: str, training: Training, args: Sequence[Any], operator_for: Lookup) -> None:
        super().__init__(name)
        self._training, self._count = training, len(training.graph.outputs)
        self.forward, self._backward = operator_for(f"{name}.training"), operator_for(f"{name}.backward")
        inputs, outputs = training.graph.inputs, training.forward.outputs
        kept = {
            place: one.name
            for place, one in enumerate(inputs, 1)
            if one.axes is not None and one.name in training.saved
        }
        kept |= {len(args) + place: outputs[place].name for place in range(self._count, len(outputs))}
        self.saved, self._saved_names = [*kept], [*kept.values()]
        self.nondifferentiable = [place for place in range(len(outputs)) if place not in training.seeds]
        self._numbers = {one.name: value for one, value in zip(inputs, args[1:], strict=True) if one.axes is None}
        self._sizes = sizes_of(training.graph, args[1:])

    def for_training(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return self._training.forward.text, *args[1:]

    def plan_of(self, training: Plan) -> Plan:
        return lambda args: training(self.for_training(args))

    def trimmed(self, plan: Plan) -> Plan:
        """Without the statistics."""
        if len(self._training.forward.outputs) == self._count:
            return plan
        own = slice(self._count) if self._count > 1 else 0
        return lambda args: plan(args)[own]

    def gradients(self, saved: Sequence[Tensor], grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        training = self._training
        if not (used := tuple([place for place in training.seeds if grads[place] is not None])):
            return [None] * len(needed)
        known = self._numbers | dict(zip(self._saved_names, saved))  # noqa: B905 (a keyword would slow zip down)
        for place in used:
            known[training.seeds[place].name] = self._seed(place, grads[place])
        graph, of = training.backward(used, with_statistics=not torch.is_grad_enabled())
        results = as_tuple(self._backward.run((graph.text, *[known[one.name] for one in graph.inputs])))
        return None, *[results[of[one.name]] if one.name in of else None for one in training.graph.inputs]

    def _seed(self, place: int, grad: Tensor) -> Tensor:
        if repeats := self._training.repeats[place]:
            return grad.float() / math.prod(self._sizes[axis] for axis in repeats)
        # The gradient of `out.sum()` is expanded, and a copy costs far less than narrow loads would.
        is_expanded = self._training.graph.spans_row(self._training.seeds[place].axes) and 0 in grad.stride()
        return grad.contiguous() if is_expanded else grad
