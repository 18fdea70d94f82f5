"""Operator: a function of tensors with several variants, of which the fastest runs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from kgen.autotune.buffer import Buffer, buffer_of
from kgen.autotune.candidates import Candidate
from kgen.autotune.declaration import Problem, Variant, Workload
from kgen.autotune.device import device_of, goes_to_torch, made_current, tensors_in
from kgen.autotune.operator_task import OperatorTask
from kgen.autotune.plan import Plan
from kgen.autotune.selection import Selector
from kgen.autotune.signature import remember, signature

Part = tuple[Sequence[Any], Sequence[torch.Tensor]]


class Operator:
    """Called with positional tensors and plain values, it allocates its outputs and returns them.

    Args:
        name: As in records and on the command line.
        describe: Takes the call's arguments, with a Buffer for each tensor. Raises for bad ones, or gives the Problem.
        variants: The best guess first: it runs when timing is not allowed.
        reference: The same function in torch. No candidate wins unless it agrees.
        workloads: The inputs worth tuning ahead of time.
        arguments: Makes the call's arguments from a workload, with Buffers.
        sample: `sample(args, outputs)` gives the parts to check, each as arguments and outputs. By default, all.
        condition: `condition(*args)` makes random tensors into valid inputs, in place.
    """

    def __init__(
        self,
        name: str,
        *,
        describe: Callable[..., Problem],
        variants: Sequence[Variant],
        reference: Callable[..., Any],
        workloads: Sequence[Workload] = (),
        arguments: Callable[[Workload], Sequence[Any]] = lambda workload: (Buffer(workload.shape, workload.dtype),),
        sample: Callable[[Sequence[Any], Sequence[torch.Tensor]], Iterable[Part]] = lambda *whole: [whole],
        condition: Callable[..., object] = lambda *args: None,
    ) -> None:
        names = [variant.name for variant in variants]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{name} needs one or more variants with different names, and has {names}")
        self.name, self.describe, self.variants, self.reference = name, describe, variants, reference
        self.workloads, self.arguments, self.sample, self.condition = workloads, arguments, sample, condition
        self._selector = Selector()
        self._plans: dict[Hashable, Plan] = {}

    def __call__(self, *args: Any) -> Any:
        key = signature(args)
        return (self._plans.get(key) or self._plan(key, args))(args)

    def _plan(self, key: Hashable, args: Sequence[Any]) -> Plan:
        task = task_for(self, args)
        if goes_to_torch(task.device):
            return lambda args: self.reference(*args)
        if task.is_empty:
            return task.plan(Candidate("", (), ()))
        with made_current(task.device):
            choice = self._selector.choose(task)
            plan = task.plan(choice.candidate)
        if choice.settled:
            remember(self._plans, key, plan)
        return plan


def task_for(operator: Operator, args: Sequence[Any]) -> OperatorTask:
    if len(devices := {tensor.device for tensor in tensors_in(args)}) > 1:
        raise ValueError(f"{operator.name} got tensors on {' and '.join(sorted(map(str, devices)))}")
    if any(isinstance(value, tuple) and list(tensors_in(value)) for value in args):
        raise TypeError(f"{operator.name} takes tensors as arguments of their own, not in a tuple")
    buffers = [buffer_of(value) if isinstance(value, torch.Tensor) else value for value in args]
    return OperatorTask(operator, buffers, device_of(args))
