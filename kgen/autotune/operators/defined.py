"""The Operator that a Definition makes: it adds named arguments, autograd, torch.library and Dynamo."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune.operators import recording
from kgen.autotune.operators.autograd import Derivative, is_differentiated
from kgen.autotune.operators.declaration import Part, Problem, keyword_names
from kgen.autotune.operators.formulas import Planned
from kgen.autotune.operators.graph import in_graph
from kgen.autotune.operators.library import TorchOp
from kgen.autotune.operators.operator import Operator, Prepared
from kgen.autotune.operators.plan import Plan
from kgen.autotune.operators.rule import Rule
from kgen.autotune.tuner.accuracy import Expectation, as_tuple
from kgen.runtime import compat
from kgen.runtime.buffer import Buffer
from kgen.runtime.device import device_of, goes_to_torch


class DefinedOperator(Operator):
    takes_traced_sizes = True

    def __init__(self, name: str, definition: Any, *, has_rule: bool) -> None:
        _check_definition(name, definition)
        self.definition, self.has_rule, self.parameters = definition, has_rule, definition._parameters
        self.written = [self.parameters.names.index(name) for name in definition.writes]
        self.edge_cases, self.compile_options = definition.edge_cases, definition.compile_options
        self.nvidia_only, self.bucket_names_strides = definition.nvidia_only, definition.bucket_names_strides
        self.op = None
        if (schema := self.parameters.schema(definition.writes)) is not None:
            self.op = TorchOp(definition, name, schema, autograd=self._traced, compute=self._computed, fake=self._fake)
        super().__init__(
            name,
            describe=self._describe,
            variants=definition.variants,
            reference=lambda *args: _packed(definition(*args).reference()),
            workloads=definition.workloads,
            arguments=lambda workload, **options: tuple(definition.from_workload(workload, **options)),
            sample=self._sample,
            condition=lambda *args: definition(*args).condition(),
            verify=lambda args, outputs: definition(*args).verify(*self._with_absent(args, outputs)),
            min_capability=definition.min_capability,
        )
        self._named_outputs = lambda *args: tuple(self.run(args).values())
        self._key, self._named_key = recording.key_for(name, self), recording.key_for(name, self._named_outputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return in_graph(self._key, self, args, kwargs)
        if kwargs or len(args) != len(self.parameters.names):
            args = tuple(self.definition(*args, **kwargs))
        return self._call(args)[1]

    def run(self, args: Sequence[Any]) -> dict[str, Any]:
        if is_dynamo_compiling():
            return dict(zip(self.definition.returns, in_graph(self._named_key, self._named_outputs, args, {})))  # noqa: B905
        names, result = self._call(args)
        outputs = dict.fromkeys(self.definition.returns)
        outputs.update(zip(names, result if type(result) is tuple else (result,)))  # noqa: B905
        return outputs

    def in_torch(self, args: Sequence[Any]) -> Any:
        with torch.autocast(device_of(args).type.replace("meta", "cpu"), enabled=False):
            return self.reference(*args)

    def _call(self, args: Sequence[Any]) -> tuple[Sequence[str], Any]:
        if (notes := recording.current.get()) is recording.DRY:
            raise recording.Reached(self, args)
        if compat.dispatch_modes() and self.op is not None:
            return [*self._present(self._on_buffers(args))], self.op.dispatch(args)
        prepared = self.prepared(args)
        result = prepared.call(args)
        if notes is not None:
            notes.append(recording.Noted(prepared, args, result))
        return prepared.names, result

    # For the tuner.

    def _describe(self, *args: Any) -> Problem:
        call = self.definition(*args)
        outputs = _outputs_of(call)
        problem = call.describe(*outputs)
        present = {name: output for name, output in zip(call.returns, outputs) if output is not None}  # noqa: B905
        if problem.outputs and [*problem.outputs] != [*present.values()]:
            raise ValueError(f"the Problem of {self.name} must have the outputs that `describe` was given, or none")
        vars(problem).update(outputs=[*present.values()], output_names=[*present])  # it is frozen, but still new
        return problem

    def _sample(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[Part]:
        for part, pieces in self.definition(*args).sample(*self._with_absent(args, outputs)):
            written = [getattr(part, name) for name in part.writes]
            yield part, [tensor for tensor in (*pieces, *written) if tensor is not None]

    def _with_absent(self, args: Sequence[Any], outputs: Sequence[Tensor]) -> list[Tensor | None]:
        by_name = dict(zip(self._present(self._on_buffers(args)), outputs, strict=False))
        return [by_name.get(name) for name in self.definition.returns]

    def stand_in(self, args: Sequence[Any]) -> Sequence[Any]:
        return tuple(self.definition(*args).stand_in())

    def is_empty(self, args: Sequence[Any], problem: Problem) -> bool:
        return self.definition(*args).is_empty() or (not self.written and super().is_empty(args, problem))

    def expectation(self, part: Any) -> Expectation:
        return expectation_of(part)

    def completed(self, stored: Sequence[Any]) -> Sequence[Any]:
        try:
            return tuple(self.definition(*stored))
        except TypeError as error:
            raise ValueError(f"the stored arguments do not fit {self.name}: {error}") from None

    def option_names(self) -> Sequence[str] | None:
        is_default = self.definition.from_workload.__qualname__ == "Definition.from_workload"
        return self.parameters.options if is_default else keyword_names(self.definition.from_workload)

    # For Operator.

    def _checked(self, buffers: list[Any]) -> Sequence[Any]:
        is_whole = len(buffers) == len(self.parameters.names)
        return self.parameters.checked(self.name, buffers if is_whole else [*self.definition(*buffers)])

    def _in_torch(self, args: Sequence[Any]) -> Any:
        return self.in_torch(args)

    def _derivative(self, args: Sequence[Any], planned: Planned) -> Derivative | None:
        return self._rule(self._on_buffers(args), dict(zip(planned.names, planned.outputs, strict=True)))

    def _finished(self, plan: Plan, args: Sequence[Any]) -> Plan:
        if not self.written:
            return super()._finished(plan, args)
        self._check_written(args)
        places, plan = [place for place in self.written if args[place] is not None], super()._finished(plan, args)

        def writing(args: Sequence[Any]) -> Any:
            # So that autograd notices if it had saved one of them.
            torch.autograd.graph.increment_version([args[place] for place in places])
            return plan(args)

        return writing

    def _without_signature(self, args: Sequence[Any]) -> Prepared:
        if compat.in_backward_pass() and any(map(compat.is_batched, args)):  # only torch takes batched gradients
            return Prepared(self.in_torch, self.in_torch, [*self._present(self._on_buffers(args))])
        return super()._without_signature(args)

    # For torch.library.

    def _traced(self, args: Sequence[Any]) -> Any:
        assert self.op is not None
        self._check_written(args)
        if is_differentiated(args) and (rule := self._rule(call := self._on_buffers(args), self._present(call))):
            return rule.around(self.op.below_autograd)(args)
        return self.op.below_autograd(args)

    def _computed(self, args: Sequence[Any]) -> Any:
        result = self.prepared(args).plan(args)
        if not goes_to_torch(device_of(args)):
            return result
        # The reference's strides may not be those that the fake kernel has promised.
        return _packed([new.copy_(old) for new, old in zip(as_tuple(self._fake(args)), as_tuple(result), strict=True)])

    def _fake(self, args: Sequence[Any]) -> Any:
        first = next(value for value in args if isinstance(value, Tensor))
        return _packed(
            [
                first.new_empty(output.shape, dtype=output.dtype)
                if output.strides is None
                else first.new_empty_strided(output.shape, output.strides, dtype=output.dtype)
                for output in self._present(self._on_buffers(args)).values()
            ]
        )

    def _on_buffers(self, args: Sequence[Any]) -> Any:
        """The call on Buffers that have no address, and whose sizes may be symbolic."""
        buffers = [
            Buffer(tuple(value.shape), value.dtype, strides=value.stride()) if isinstance(value, Tensor) else value
            for value in args
        ]
        return self.definition(*self._checked([tuple(value) if type(value) is list else value for value in buffers]))

    def _present(self, call: Any) -> dict[str, Buffer]:
        return {
            name: output for name, output in zip(call.returns, _outputs_of(call), strict=True) if output is not None
        }

    def _rule(self, call: Any, outputs: dict[str, Buffer]) -> Rule | None:
        if all(name in call.nondifferentiable for name in outputs):
            return None
        return Rule(self.name, call, outputs, exists=self.has_rule)

    def _check_written(self, args: Sequence[Any]) -> None:
        for name, place in zip(self.definition.writes, self.written, strict=True):
            if (tensor := args[place]) is None:
                continue
            if tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(f"{self.name} writes to {name}, which must therefore not require a gradient")
            if tensor.is_neg() or any(
                size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise ValueError(
                    f"{self.name} writes to {name}, which must therefore not be an expanded or negated view"
                )


def expectation_of(call: Any) -> Expectation:
    """Of the outputs, and then of the arguments that the call writes to."""

    def reference(*args: Any) -> tuple[Tensor, ...]:
        own = type(call)(*args)
        written = {name: tensor.clone() for name in own.writes if (tensor := getattr(own, name)) is not None}
        return *as_tuple(_packed(replace(own, **written).reference())), *written.values()

    return Expectation(reference, tuple(call))


def _outputs_of(call: Any) -> Sequence[Buffer | None]:
    outputs = call.outputs() if call.returns else ()
    outputs = (outputs,) if isinstance(outputs, Buffer) else outputs
    if len(outputs) != len(call.returns) or (call.writes and None in outputs):
        raise ValueError(f"{type(call).__name__}.outputs must give a Buffer for each of {list(call.returns)}")
    return outputs


def _packed(results: Any) -> Any:
    """One tensor as it is, and otherwise a tuple of those that exist."""
    if isinstance(results, Tensor):
        return results
    present = tuple(result for result in results or () if result is not None)
    return present[0] if len(present) == 1 else present


def _check_definition(name: str, definition: Any) -> None:
    title, parameters = definition.__name__, definition._parameters
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", name, re.ASCII):
        raise ValueError(f"the name of {title} must be letters, digits, underscores and dots, not {name!r}")
    tensors = [parameter.name for parameter in parameters.each if Tensor in parameter.kinds]
    if not tensors:
        raise TypeError(f"{title} needs an argument that is annotated as a Tensor")
    every_tensor = [*definition.returns, *tensors]
    for attribute, known in ("writes", tensors), ("nondifferentiable", every_tensor), ("returns", None):
        if isinstance(names := getattr(definition, attribute), str):
            raise TypeError(f"{title}.{attribute} is a list of names: write [{names!r}]")
        if unknown := [name for name in names if known is not None and name not in known]:
            raise ValueError(f"{title}.{attribute} names {unknown[0]!r}, which is not one of {list(known or ())}")
    if both := [name for name in definition.returns if name in parameters.names]:
        raise ValueError(f"{title} has both an argument and an output named {both[0]!r}")
