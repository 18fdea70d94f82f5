"""Operator: a function of tensors with several variants, of which the fastest runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from kgen.autotune.operators.autograd import Derivative, is_differentiated
from kgen.autotune.operators.declaration import Declaration, Part, Problem, Variant, Workload
from kgen.autotune.operators.formulas import Formulas, Planned
from kgen.autotune.operators.layouts import CheckedLayouts
from kgen.autotune.operators.plan import Plan
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.selection import Selector
from kgen.runtime import compat
from kgen.runtime.buffer import Buffer, buffer_of
from kgen.runtime.cache import BoundedCache
from kgen.runtime.device import default_device, goes_to_torch, made_current, tensors_in
from kgen.runtime.signature import signature, without_sizes

declared: WeakValueDictionary[str, "Operator"] = WeakValueDictionary()
"""This process's operators, registered or not."""


class Prepared(NamedTuple):
    """What a signature runs. Both functions take the arguments, and give one output or a tuple of them."""

    call: Plan
    plan: Plan
    """The same, without autograd."""
    names: Sequence[str] = ()
    """Of the outputs that it gives, if the operator names them."""
    settled: bool = True
    """False if a later call should be prepared anew."""


class Operator(Declaration):
    """Called with positional tensors and plain values, it allocates its outputs and returns them.

    A `Definition` makes one, with named arguments, autograd and `torch.compile`. This constructor makes one without.

    Args:
        name: As in records and on the command line.
        describe: Takes the call's arguments, with a Buffer for each tensor. Raises for bad ones, or gives the Problem.
        variants: The best guess first: it runs when timing is not allowed.
        reference: The same function in torch. No candidate wins unless it agrees.
        workloads: The inputs worth tuning ahead of time.
        arguments: `arguments(workload, **workload.options)` makes the call's arguments, with Buffers.
        sample: `sample(args, outputs)` gives the parts to check, each as arguments and outputs. By default, all.
        verify: `verify(args, outputs)` names a fault, or gives None: for what a tolerance cannot judge.
        min_capability: The compute capability, such as (8, 9), below which a call is an error.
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
        arguments: Callable[..., Sequence[Any]] = lambda workload: (Buffer(workload.shape, workload.dtype),),
        sample: Callable[[Sequence[Any], Sequence[Tensor]], Iterable[Part]] = lambda *whole: [whole],
        condition: Callable[..., object] = lambda *args: None,
        verify: Callable[[Sequence[Any], Sequence[Tensor]], str | None] = lambda *whole: None,
        min_capability: tuple[int, int] = (0, 0),
    ) -> None:
        names = [variant.name for variant in variants]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{name} needs one or more variants with different names, and has {names}")
        self.name, self.describe, self.variants, self.reference = name, describe, variants, reference
        self.workloads, self.arguments, self.sample, self.condition = workloads, arguments, sample, condition
        self.verify, self.min_capability = verify, min_capability
        self._selector, self._layouts, self._formulas = Selector(), CheckedLayouts(), Formulas()
        self._prepared: BoundedCache[Prepared] = BoundedCache()
        declared[name] = self

    def __call__(self, *args: Any) -> Any:
        return self.prepared(args).call(args)

    def prepared(self, args: Sequence[Any]) -> Prepared:
        """The arguments are checked only if their signature is new."""
        try:
            key = signature(args)
        except RuntimeError:  # a tensor has no memory of its own
            return self._without_signature(args)
        if known := self._prepared.get(key):
            return known
        prepared = self._prepare(args, key)
        return self._prepared.remember(key, prepared) if prepared.settled else prepared

    def task(self, args: Sequence[Any]) -> OperatorTask:
        device, buffers = None, []
        for value in args:
            if isinstance(value, Tensor):
                if value.device != (device := device or value.device):
                    raise ValueError(
                        f"{self.name} got tensors on {' and '.join(sorted(map(str, [device, value.device])))}"
                    )
                value = buffer_of(value)
            elif type(value) is list:
                value = tuple(value)
            elif isinstance(value, tuple) and any(True for _ in tensors_in(value)):
                raise TypeError(f"{self.name} takes tensors as arguments of their own, not in a tuple")
            buffers.append(value)
        return OperatorTask(self, self._checked(buffers), device or default_device())

    def _selector_of_calls(self) -> Selector:
        """The one that a program's calls ask, and so the one that a warm-up must fill."""
        return self._selector

    def _prepare(self, args: Sequence[Any], key: tuple[Any, ...]) -> Prepared:
        if compat.is_tracing():
            raise RuntimeError(f"kgen's {self.name} cannot be traced by torch.jit.trace or make_fx")
        family, sizes = without_sizes(key, args)
        if planned := self._formulas.plan(family, sizes):
            return self._with_autograd(planned, args, settled=True)
        task = self.task(args)
        outputs, names = task.problem.outputs, task.problem.output_names
        if goes_to_torch(task.device):
            return Prepared(self._in_torch, self._in_torch, names)
        if task.is_empty:
            plan = self._in_torch if any(map(Buffer.numel, outputs)) else task.plan(Candidate("", (), ()))
            return self._with_autograd(Planned(plan, outputs, names), args, settled=True)
        with made_current(task.device):
            choice = self._selector.choose(task)
            if not self.bucket_names_strides:
                choice = self._layouts.checked(task, choice)
            planned = Planned(task.plan(choice.candidate), outputs, names)
            if choice.settled and self.takes_traced_sizes:
                self._formulas.learn(family, sizes, task, choice.candidate)
        return self._with_autograd(planned, args, settled=choice.settled)

    def _with_autograd(self, planned: Planned, args: Sequence[Any], *, settled: bool) -> Prepared:
        call = plan = self._finished(planned.plan, args)
        if is_differentiated(args) and (derivative := self._derivative(args, planned)):
            call = derivative.around(plan)
        return Prepared(call, plan, planned.names, settled)

    def _finished(self, plan: Plan, args: Sequence[Any]) -> Plan:
        for value in args:
            if isinstance(value, Tensor) and value.is_neg():  # its memory holds minus its values
                return lambda args: self.prepared(args := _resolved(args)).plan(args)
        return plan

    def _without_signature(self, args: Sequence[Any]) -> Prepared:
        self.task(args)  # which says what is wrong
        raise TypeError(f"{self.name} needs tensors that have memory of their own")

    def _in_torch(self, args: Sequence[Any]) -> Any:
        return self.reference(*args)

    def _checked(self, buffers: list[Any]) -> Sequence[Any]:
        return buffers

    def _derivative(self, args: Sequence[Any], planned: Planned) -> Derivative | None:
        return Derivative(self.name)


def _resolved(args: Sequence[Any]) -> list[Any]:
    return [value.resolve_neg() if isinstance(value, Tensor) else value for value in args]
