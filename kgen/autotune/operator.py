"""Operator: a function of tensors with several variants, of which the fastest runs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from kgen import modes
from kgen.autotune.buffer import Buffer, buffer_of
from kgen.autotune.candidates import Candidate
from kgen.autotune.compat import any_autocast, deterministic, dispatch_modes, in_forward_mode_ad, is_tracing
from kgen.autotune.declaration import Problem, Variant, Workload
from kgen.autotune.device import default_device, device_of, goes_to_torch, made_current, tensors_in
from kgen.autotune.layouts import CheckedLayouts
from kgen.autotune.no_backward import NoBackward, is_differentiated
from kgen.autotune.operator_task import OperatorTask
from kgen.autotune.plan import Plan
from kgen.autotune.selection import Selector
from kgen.autotune.signature import ALIGNMENT, remember, signature

Part = tuple[Sequence[Any], Sequence[Tensor]]

# A plan is about 100 objects. Thousands of new ones would set off a full garbage collection, of 0.1 s or more.
MOST_PLANS = 512

declared: WeakValueDictionary[str, "Operator"] = WeakValueDictionary()
"""This process's operators, registered or not."""


class Operator:
    """Called with positional tensors and plain values, it allocates its outputs and returns them.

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
        self._selector = Selector()
        self._plans: dict[Hashable, Plan] = {}
        self._is_built_in = getattr(describe, "__module__", "").startswith("kgen.")
        self._layouts = CheckedLayouts()
        declared[name] = self

    def __call__(self, *args: Any) -> Any:
        key = signature(args)
        plan = self._plans.get(key) or _new_plan(self, args, self._plans, key)
        if self._is_built_in or not is_differentiated(args) or goes_to_torch(device_of(args)):
            return plan(args)
        return NoBackward.apply(self.name, plan, *args)


def shortcut(operator: Operator, *rest: Any) -> Callable[[Any, Any], Any]:
    """`operator(tensor, dim, *rest)` a microsecond sooner, which is a tenth of a small call.

    It gives None for anything but an integer and a plain GPU tensor on which autograd and autocast have no say.
    """
    plans: dict[Hashable, Plan] = {}

    def call(tensor: Any, dim: Any) -> Any:
        if type(tensor) is not Tensor or type(dim) is not int or tensor.requires_grad or tensor.is_neg():
            return None
        if any_autocast() or in_forward_mode_ad() or dispatch_modes():
            return None
        try:
            address = tensor.data_ptr() % ALIGNMENT
            settings = 2 * modes.epoch + deterministic()
            key = tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address, dim, settings
        except RuntimeError:  # sparse, nested or wrapped
            return None
        args = (tensor, dim) + rest  # noqa: RUF005 (quicker)
        if plan := plans.get(key):
            return plan(args)
        return _new_plan(operator, args, plans, key)(args) if tensor.is_cuda else None

    return call


def _new_plan(operator: Operator, args: Sequence[Any], plans: dict[Hashable, Plan], key: Hashable) -> Plan:
    refuse_tracing(operator)
    task = task_for(operator, args)
    if goes_to_torch(task.device):
        return lambda args: operator.reference(*args)
    if task.is_empty:
        return task.plan(Candidate("", (), ()))
    with made_current(task.device):
        choice = operator._selector.choose(task)
        if not operator._is_built_in:
            choice = operator._layouts.checked(task, choice)
        plan = task.plan(choice.candidate)
    if choice.settled:
        remember(plans, key, plan, MOST_PLANS)
    return plan


def refuse_tracing(operator: Operator) -> None:
    if is_tracing():
        raise RuntimeError(f"kgen's {operator.name} cannot be traced by torch.jit.trace or make_fx")


def task_for(operator: Operator, args: Sequence[Any]) -> OperatorTask:
    if len(devices := {value.device for value in args if isinstance(value, Tensor)}) > 1:
        raise ValueError(f"{operator.name} got tensors on {' and '.join(sorted(map(str, devices)))}")
    if any(isinstance(value, tuple) and list(tensors_in(value)) for value in args):
        raise TypeError(f"{operator.name} takes tensors as arguments of their own, not in a tuple")
    buffers = [buffer_of(value) if isinstance(value, Tensor) else value for value in args]
    return OperatorTask(operator, buffers, devices.pop() if devices else default_device())
