"""One call of an operator, as the tuner sees it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from kgen.autotune import compat
from kgen.autotune.accuracy import Expectation
from kgen.autotune.buffer import Buffer, random_tensor, with_narrow_gaps
from kgen.autotune.call import Arguments, Call
from kgen.autotune.candidates import Candidate, Walk
from kgen.autotune.declaration import Variant
from kgen.autotune.device import goes_to_torch, require_capability
from kgen.autotune.layers import Choose, innermost, resolve
from kgen.autotune.plan import Plan, allocator_for, make_plan, make_steps
from kgen.autotune.serial import to_json
from kgen.autotune.siblings import siblings_of
from kgen.autotune.task import Task
from kgen.cache.records import Bucket
from kgen.dtypes import short_name

if TYPE_CHECKING:
    from kgen.autotune.operator import Operator


class OperatorTask(Task):
    has_reference = True

    def __init__(self, operator: "Operator", args: Sequence[Any], device: torch.device) -> None:
        """`args` has a Buffer for each tensor, so a task can be made for tensors that do not exist."""
        self.operator, self.args, self.device = operator, args, device
        self.problem = problem = operator.describe(*args)
        if operator._is_built_in and compat.is_rocm() and not goes_to_torch(device):
            raise ValueError(compat.ROCM_REFUSAL)
        require_capability(operator.name, operator.min_capability, device)
        sizes = " ".join(f"{name}={problem.bucket(name)}" for name in problem.sizes)
        self.bucket = Bucket(operator.name, short_name(problem.dtype), problem.layout, sizes)
        self.variant_names = [variant.name for variant in operator.variants]

    def walk(self, variant: str) -> Walk | None:
        declared = self.operator.variants[self.variant_names.index(variant)]
        return partial(self._walk, declared) if declared.supports(self.problem) else None

    @property
    def is_empty(self) -> bool:
        return not any(output.numel() for output in self.problem.outputs)

    def summary(self) -> str:
        return ", ".join(str(value) for value in self.args if value is not None)

    def as_json(self) -> str:
        return to_json(self.args)

    def siblings(self) -> Iterable[Task]:
        def is_in_bucket(args: Sequence[Any]) -> bool:
            try:
                return OperatorTask(self.operator, args, self.device).bucket == self.bucket
            except Exception:  # the sizes are a guess, which `describe` may refuse in any way
                return False

        return (OperatorTask(self.operator, args, self.device) for args in siblings_of(self.args, is_in_bucket))

    def stand_in(self) -> Task:
        """Random inputs for a slice such as `logits[:, -1]` need not be as large as what it was cut from."""
        args = [with_narrow_gaps(value) if isinstance(value, Buffer) else value for value in self.args]
        narrow = OperatorTask(self.operator, args, self.device)
        return narrow if narrow.key == self.key else self

    def plan(self, candidate: Candidate) -> Plan:
        return make_plan(candidate, self.args, self.problem.outputs, self.device)

    def random_arguments(self, seed: int = 0) -> list[Any]:
        """From a generator of their own, which leaves torch's random state alone."""
        generator = torch.Generator(self.device).manual_seed(seed)
        args = [random_tensor(value, generator) if isinstance(value, Buffer) else value for value in self.args]
        self.operator.condition(*args)
        return args

    def testbed(self, seed: int) -> "RandomInputs":
        return RandomInputs(self, seed)

    def _walk(self, variant: Variant, choose: Choose) -> list[Call]:
        calls: list[Call] = []
        kernels = variant.kernels(self.problem) if callable(variant.kernels) else variant.kernels
        # Triton 3.10 no longer fuses a multiplication with an addition unless asked.
        options = {"enable_fp_fusion": True} if self.operator._is_built_in else {}
        variant.launch(self.problem, *(_Recorder(kernel, choose, calls, options) for kernel in kernels))
        return calls


class _Recorder:
    """Stands for a kernel in `Variant.launch`, and notes each launch instead of making it."""

    def __init__(self, kernel: Any, choose: Choose, calls: list[Call], options: Arguments) -> None:
        self._kernel, self._choose, self._calls, self._options = kernel, choose, calls, options

    def __getitem__(self, grid: Any) -> Callable[..., Arguments]:
        def record(*args: Any, **kwargs: Any) -> Arguments:
            call = resolve(
                self._kernel, Call.bind(innermost(self._kernel), grid, args, self._options | kwargs), self._choose
            )
            self._calls.append(call)
            return call.arguments

        return record


class RandomInputs:
    """The testbed of an operator. The caller's values are not used: zeros or NaN would let anything pass."""

    def __init__(self, task: OperatorTask, seed: int) -> None:
        self._task = task
        self._args = task.random_arguments(seed)
        self._outputs = [allocator_for(buffer, task.device)() for buffer in task.problem.outputs]
        self._parts = [
            (Expectation(task.operator.reference, args), outputs)
            for args, outputs in task.operator.sample(self._args, self._outputs)
        ]

    def runner(self, candidate: Candidate) -> Callable[[], object]:
        task = self._task
        workspaces, steps = make_steps(candidate, [*task.args, *task.problem.outputs])
        allocators = [allocator_for(buffer, task.device) for buffer in workspaces]
        zeroed = [output for output, buffer in zip(self._outputs, task.problem.outputs, strict=True) if buffer.zeroed]

        def run() -> None:
            for output in zeroed:
                output.zero_()
            slots = [*self._args, *self._outputs, *(allocate() for allocate in allocators)]
            for step in steps:
                step(slots)

        return run

    def reset(self) -> None:
        """An operator does not write to its inputs."""

    def fault(self, run: Callable[[], object]) -> str | None:
        for output in self._outputs:
            output.fill_(_poison(output.dtype))
        run()
        for output in self._outputs:
            # Float8's largest value is an everyday one.
            is_marked = output.numel() and output.is_floating_point() and output.element_size() > 1
            if is_marked and output.max() == _poison(output.dtype):
                return "it leaves part of the output unwritten"
        faults = (expected.fault(outputs) for expected, outputs in self._parts)
        return next(filter(None, faults), None) or self._task.operator.verify(self._args, self._outputs)


def _poison(dtype: torch.dtype) -> float:
    """Fills the outputs before each check, so that no candidate passes on what the last one wrote."""
    if dtype == torch.bool:
        return True
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
