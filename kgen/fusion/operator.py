"""The Operator that runs graphs. Its arguments are a graph's text, and then that graph's inputs.

A function named f has three: `fuse.f`, `fuse.f.training`, which also gives statistics, and `fuse.f.backward`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Operator, Workload
from kgen.autotune.operators import recording
from kgen.autotune.operators.autograd import Derivative, is_differentiated
from kgen.autotune.operators.formulas import Planned
from kgen.autotune.operators.operator import Prepared
from kgen.autotune.operators.plan import Plan
from kgen.autotune.tuner.accuracy import Expectation, as_tuple
from kgen.fusion import checking
from kgen.fusion.backward import Training, training_for
from kgen.fusion.ir.evaluation import evaluate, sizes_of
from kgen.fusion.ir.graph import parsed
from kgen.fusion.problem import FusedProblem, describe, outputs_of
from kgen.fusion.variants import VARIANTS
from kgen.runtime import compat
from kgen.runtime.device import device_of, goes_to_torch
from kgen.runtime.signature import signature


class FusedOperator(Operator):
    nvidia_only = bucket_names_strides = takes_traced_sizes = takes_code = True

    def __init__(
        self,
        name: str,
        workloads: Sequence[Workload] = (),
        arguments: Callable[..., Sequence[Any]] | None = None,
        fused: Any = None,
    ) -> None:
        """Only the command line needs the workloads, their `arguments` and the `fused` function."""

        def unknown(workload: Workload, **options: Any) -> Sequence[Any]:
            raise ValueError(f"there is no fused function for {name}: name its module with --import")

        self.fused = fused
        super().__init__(
            name,
            describe=lambda text, *values: describe(name, parsed(text), values),
            variants=VARIANTS,
            reference=_in_torch,
            workloads=workloads,
            arguments=arguments or unknown,
            sample=checking.sample,
            condition=checking.condition,
        )

    def run(self, args: Sequence[Any], may_replay: bool = False) -> Any:
        """A wrapper `may_replay` the call if the graph and its numbers follow from the wrapper's arguments alone."""
        if (notes := recording.current.get()) is recording.DRY:
            raise recording.Reached(self, args)
        if compat.dispatch_modes():
            return _dispatch(self.name, args)
        prepared = self.prepared(args)
        result = prepared.call(args)
        if notes is not None and may_replay:
            notes.append(recording.Noted(prepared, args, result))
        return result

    def code_of(self, problem: FusedProblem) -> Hashable:
        return problem.kernels.source

    def is_empty(self, args: Sequence[Any], problem: Any) -> bool:
        return 0 in problem.axis_sizes

    def expectation(self, part: Sequence[Any]) -> Expectation:
        return checking.FusedExpectation(*part)

    def _prepare(self, args: Sequence[Any], key: tuple[Any, ...]) -> Prepared:
        if goes_to_torch(device_of(args)) or not (rule := _rule_for(self.name, args)):
            return super()._prepare(args, key)
        own = rule.for_training(args)
        inner = Operator._prepare(rule.forward, own, signature(own))
        plan = rule.plan_of(inner.plan)
        return Prepared(rule.trimmed(rule.around(plan)), rule.trimmed(plan), settled=inner.settled)

    def _derivative(self, args: Sequence[Any], planned: Planned) -> None:
        """`_prepare` has seen to it."""

    def _without_signature(self, args: Sequence[Any]) -> Prepared:
        if compat.in_backward_pass() and any(map(compat.is_batched, args)):  # only torch takes batched gradients
            return Prepared(plan := lambda args: _packed(_evaluated(*args)), plan)
        return super()._without_signature(args)


@cache
def operator_for(name: str) -> FusedOperator:
    return FusedOperator(name)


def _evaluated(text: str, *values: Any) -> list[Tensor]:
    graph = parsed(text)
    with torch.autocast(device_of(values).type.replace("meta", "cpu"), enabled=False):
        return [out.to(one.dtype) for one, out in zip(graph.outputs, evaluate(graph, values), strict=True)]


def _allocated(text: str, *values: Any) -> list[Tensor]:
    first = next(value for value in values if isinstance(value, Tensor))
    return [
        first.new_empty_strided(one.shape, one.stride(), dtype=one.dtype) for one in outputs_of(parsed(text), values)
    ]


def _in_torch(*args: Any) -> Any:
    return _packed([out.copy_(value) for out, value in zip(_allocated(*args), _evaluated(*args), strict=True)])


def _packed(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


# Autograd.


def _rule_for(name: str, args: Sequence[Any]) -> "_Rule | None":
    if not is_differentiated(args):
        return None
    pairs = zip(parsed(args[0]).inputs, args[1:], strict=True)
    is_dual = compat.in_forward_mode_ad()  # which then meets the error of Derivative
    wanted = tuple(one.name for one, value in pairs if isinstance(value, Tensor) and (value.requires_grad or is_dual))
    return _Rule(name, training, args) if (training := training_for(args[0], wanted)).seeds else None


class _Rule(Derivative):
    def __init__(self, name: str, training: Training, args: Sequence[Any]) -> None:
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
        results = self._backward.run((graph.text, *[known[one.name] for one in graph.inputs]))
        found = dict(zip(of, as_tuple(results)))  # noqa: B905
        return None, *[found.get(one.name) for one in training.graph.inputs]

    def _seed(self, place: int, grad: Tensor) -> Tensor:
        if repeats := self._training.repeats[place]:
            return grad.float() / math.prod(self._sizes[axis] for axis in repeats)
        # The gradient of `out.sum()` is expanded, and a copy costs far less than narrow loads would.
        is_expanded = self._training.graph.spans_row(self._training.seeds[place].axes) and 0 in grad.stride()
        return grad.contiguous() if is_expanded else grad


# torch.library. Exported programs name this op, so its schema may only gain trailing arguments with defaults.

_LIBRARY = torch.library.Library("kgen", "FRAGMENT")
_LIBRARY.define(
    "fused(str name, str graph, Tensor[] tensors, float[] floats, SymInt[] integers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def _dispatch(name: str, args: Sequence[Any]) -> Any:
    groups: dict[str, list[Any]] = {"tensor": [], "float": [], "int": []}
    for one, value in zip(parsed(args[0]).inputs, args[1:], strict=True):
        groups["tensor" if one.axes is not None else one.node.kind].append(value)
    return _packed(torch.ops.kgen.fused.default(name, args[0], *groups.values()))


def _kernel(step: Callable[[str, Sequence[Any]], Any]) -> Callable[..., list[Tensor]]:
    def kernel(name: str, text: str, tensors: list[Tensor], floats: list[float], integers: list[int]) -> list[Tensor]:
        groups: dict[str, Any] = {"tensor": iter(tensors), "float": iter(floats), "int": iter(integers)}
        values = [next(groups["tensor" if one.axes is not None else one.node.kind]) for one in parsed(text).inputs]
        return [*as_tuple(step(name, (text, *values)))]

    return kernel


def _below_autograd(name: str, args: Sequence[Any]) -> Any:
    with compat.below_autograd():
        return _dispatch(name, args)


def _with_autograd(name: str, args: Sequence[Any]) -> Any:
    if not (rule := _rule_for(name, args)):
        return _below_autograd(name, args)
    return rule.trimmed(rule.around(rule.plan_of(lambda own: _below_autograd(rule.forward.name, own))))(args)


@torch.no_grad()
def _computed(name: str, args: Sequence[Any]) -> Any:
    return operator_for(name).prepared(args).plan(args)


_LIBRARY.impl("fused", _kernel(_with_autograd), "Autograd")
_LIBRARY.impl("fused", _kernel(_computed), "CompositeExplicitAutograd")
torch.library.register_fake("kgen::fused", _kernel(lambda name, args: _allocated(*args)), lib=_LIBRARY)
