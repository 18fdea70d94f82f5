"""One call of an operator, as the tuner sees it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

import torch

from kgen.autotune.decorators.layers import innermost, resolve
from kgen.autotune.operators.declaration import Declaration, Variant
from kgen.autotune.operators.plan import Plan, TorchStep, make_plan
from kgen.autotune.operators.testbed import RandomInputs, random_arguments
from kgen.autotune.tuner.candidates import Candidate, Choose, Walk
from kgen.autotune.tuner.siblings import lengths_like
from kgen.autotune.tuner.task import Task
from kgen.cache.records import Bucket
from kgen.dtypes import short_name
from kgen.runtime import compat
from kgen.runtime.buffer import Buffer, with_narrow_gaps
from kgen.runtime.call import Call
from kgen.runtime.compat import Arguments
from kgen.runtime.device import goes_to_torch, require_capability
from kgen.runtime.serial import to_json
from kgen.runtime.source import digest, function_words, python_digest
from kgen.strides import contiguous_strides

MOST_SIBLINGS, LONGEST_TEXT = 64, 40


class OperatorTask(Task):
    has_reference = True

    def __init__(self, operator: Declaration, args: Sequence[Any], device: torch.device) -> None:
        """`args` has a Buffer for each tensor, so a task can be made for tensors that do not exist."""
        self.operator, self.args, self.device = operator, args, device
        self.problem = problem = operator.describe(*args)
        if compat.is_rocm() and operator.nvidia_only and not goes_to_torch(device):
            raise ValueError(compat.ROCM_REFUSAL)
        require_capability(operator.name, operator.min_capability, device)
        sizes = " ".join([f"{name}={problem.bucket(name)}" for name in problem.sizes])
        layout = " ".join([problem.layout, *words]).strip() if (words := function_words(args)) else problem.layout
        self.bucket = Bucket(operator.name, short_name(problem.dtype), layout, sizes)
        self.code = operator.code_of(problem)
        self.variant_names = [variant.name for variant in operator.variants]

    def walk(self, variant: str) -> Walk | None:
        declared = self._variant(variant)
        return partial(self._walk, declared) if declared.supports(self.problem) else None

    @property
    def is_empty(self) -> bool:
        return self.operator.is_empty(self.args, self.problem)

    def summary(self) -> str:
        shown = self.args[self.operator.takes_code :]
        shown = [
            value[:LONGEST_TEXT] + "…" if type(value) is str and value[LONGEST_TEXT:] else value for value in shown
        ]
        return ", ".join(getattr(value, "__name__", None) or str(value) for value in shown if value is not None)

    def as_json(self) -> str:
        return to_json(self.args)

    def source_of(self, calls: Sequence[Any]) -> str:
        steps = sorted({python_digest(call.kernel) for call in calls if isinstance(call, TorchStep)})
        return digest([super().source_of(calls), *steps]) if steps else super().source_of(calls)

    def with_current_names(self, variant: str, config: str) -> str:
        if not (renamed := self._variant(variant).renamed):
            return config
        try:
            keys = [(key.partition("."), value) for key, value in json.loads(config).items()]
        except (ValueError, AttributeError, RecursionError):
            return config
        return json.dumps({renamed.get(name, name) + dot + place: value for (name, dot, place), value in keys})

    def siblings(self) -> Iterator[Task]:
        """Equal sizes change together. Those of a tensor that is not contiguous stay: its strides could not follow."""
        buffers = [value for value in self.args if isinstance(value, Buffer)]
        fixed = {size for one in buffers if one.stride() != contiguous_strides(one.shape) for size in one.shape}
        sizes = sorted({size for buffer in buffers for size in buffer.shape if size > 1} - fixed)

        def lengths(size: int) -> list[int]:
            return lengths_like(size, lambda other: bool(self._resized({size: other})), lambda n: (n == 1, n % 16 == 0))

        for others in islice(product(*map(lengths, sizes)), 1, MOST_SIBLINGS):
            if sibling := self._resized(dict(zip(sizes, others, strict=True))):
                yield sibling

    def stand_in(self) -> Task:
        """Random inputs for a slice such as `logits[:, -1]` need not be as large as what it was cut from."""
        args = [with_narrow_gaps(one) if isinstance(one, Buffer) else one for one in self.operator.stand_in(self.args)]
        narrow = OperatorTask(self.operator, args, self.device)
        return narrow if narrow.key == self.key else self

    def plan(self, candidate: Candidate) -> Plan:
        return make_plan(candidate, self.args, self.problem.outputs, self.device)

    def random_arguments(self, seed: int = 0) -> list[Any]:
        return random_arguments(self.operator, self.args, self.device, seed)

    def testbed(self, seed: int) -> RandomInputs:
        return RandomInputs(self.operator, self.args, self.problem.outputs, self.device, seed)

    def _variant(self, name: str) -> Variant:
        return self.operator.variants[self.variant_names.index(name)]

    def _resized(self, changes: Mapping[int, int]) -> "OperatorTask | None":
        """None if that call is not in this bucket."""

        def resized(value: Any) -> Any:
            if isinstance(value, Buffer) and changes.keys() & value.shape:
                return replace(value, shape=tuple(changes.get(size, size) for size in value.shape), strides=None)
            return changes.get(value, value) if type(value) is int else value

        try:
            task = OperatorTask(self.operator, [*map(resized, self.args)], self.device)
        except Exception:  # the sizes are a guess, which `describe` may refuse in any way
            return None
        return task if task.bucket == self.bucket else None

    def _walk(self, variant: Variant, choose: Choose) -> list[Any]:
        calls: list[Any] = []
        kernels = variant.kernels(self.problem) if callable(variant.kernels) else variant.kernels
        options = self.operator.compile_options
        variant.launch(self.problem, *[_Recorder(kernel, choose, calls, options) for kernel in kernels])
        return calls


class _Recorder:
    """Stands for a kernel or a torch function in `Variant.launch`, and notes each call instead of making it."""

    def __init__(self, kernel: Any, choose: Choose, calls: list[Any], options: Mapping[str, Any]) -> None:
        self._kernel, self._choose, self._calls, self._options = kernel, choose, calls, options

    def __getitem__(self, grid: Any) -> Callable[..., Arguments]:
        return partial(self._launch, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(innermost(self._kernel), compat.KERNEL_TYPES):
            raise TypeError(f"a kernel is launched with a grid: {self._kernel.__name__}[grid](...)")
        self._calls.append(TorchStep(self._kernel, dict(enumerate(args)) | kwargs))

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Arguments:
        call = Call.bind(innermost(self._kernel), grid, args, {**self._options, **kwargs})
        self._calls.append(call := resolve(self._kernel, call, self._choose))
        return call.arguments
