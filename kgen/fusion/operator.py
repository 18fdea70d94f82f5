"""The Operator that runs graphs. Its arguments are a graph's text, and then that graph's inputs.

A function named f has three: `fuse.f`, `fuse.f.training`, which also gives statistics, and `fuse.f.backward`.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

from kgen.autotune import Operator, Workload
from kgen.autotune.operators import recording
from kgen.autotune.operators.formulas import Planned
from kgen.autotune.operators.operator import Prepared
from kgen.autotune.tuner.accuracy import Expectation
from kgen.autotune.tuner.selection import Selector
from kgen.fusion import checking, library
from kgen.fusion.codegen.rendering import source_of
from kgen.fusion.ir.evaluation import sizes_of
from kgen.fusion.ir.graph import parsed
from kgen.fusion.problem import FusedProblem, describe
from kgen.fusion.reference import evaluated, in_torch, packed
from kgen.fusion.rule import rule_for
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
            reference=in_torch,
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
            return library.dispatch(self.name, args)
        prepared = self.prepared(args)
        result = prepared.call(args)
        if notes is not None and may_replay:
            notes.append(recording.Noted(prepared, args, result))
        return result

    def code_of(self, problem: FusedProblem) -> Hashable:
        return source_of(problem.kernels)

    def is_empty(self, args: Sequence[Any], problem: Any) -> bool:
        return 0 in problem.axis_sizes

    def expectation(self, part: Sequence[Any]) -> Expectation:
        return checking.FusedExpectation(*part)

    def _selector_of_calls(self) -> Selector:
        return operator_for(self.name)._selector  # this one may be the command line's

    def _prepare(self, args: Sequence[Any], key: tuple[Any, ...]) -> Prepared:
        if 0 in sizes_of(parsed(args[0]), args[1:]):  # torch sees to the gradients too
            return Prepared(self._in_torch, self._in_torch)
        if goes_to_torch(device_of(args)) or not (rule := rule_for(self.name, args, operator_for)):
            return super()._prepare(args, key)
        own = rule.for_training(args)
        inner = Operator._prepare(rule.forward, own, signature(own))
        plan = rule.plan_of(inner.plan)
        return Prepared(rule.trimmed(rule.around(plan)), rule.trimmed(plan), settled=inner.settled)

    def _derivative(self, args: Sequence[Any], planned: Planned) -> None:
        """`_prepare` has seen to it."""

    def _without_signature(self, args: Sequence[Any]) -> Prepared:
        if compat.in_backward_pass() and any(map(compat.is_batched, args)):  # only torch takes batched gradients
            return Prepared(plan := lambda args: packed(evaluated(*args)), plan)
        return super()._without_signature(args)


@cache
def operator_for(name: str) -> FusedOperator:
    return FusedOperator(name)


library.register(operator_for)
