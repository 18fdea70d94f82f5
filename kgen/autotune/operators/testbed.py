"""The testbed of an operator. The caller's values are not used: zeros or NaN would let anything pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgen.autotune.operators.declaration import Declaration
from kgen.autotune.operators.plan import allocator_for, make_steps
from kgen.autotune.tuner.candidates import Candidate
from kgen.runtime.buffer import Buffer, random_tensor
from kgen.strides import memory_of


def random_arguments(operator: Declaration, buffers: Sequence[Any], device: torch.device, seed: int) -> list[Any]:
    """From a generator of their own, which leaves torch's random state alone."""
    generator = torch.Generator(device).manual_seed(seed)
    args = [random_tensor(value, generator) if isinstance(value, Buffer) else value for value in buffers]
    operator.condition(*args)
    return args


class RandomInputs:
    def __init__(
        self, operator: Declaration, args: Sequence[Any], outputs: Sequence[Buffer], device: torch.device, seed: int
    ) -> None:
        self._operator, self._buffers, self._device = operator, [*args, *outputs], device
        self._args = random_arguments(operator, args, device, seed)
        self._outputs = [allocator_for(buffer, device)() for buffer in outputs]
        self._zeroed = [output for output, buffer in zip(self._outputs, outputs, strict=True) if buffer.zeroed]
        written = [self._args[place] for place in operator.written if args[place] is not None]
        self._originals = [(memory, memory.clone()) for memory in map(memory_of, written)]
        self._parts = [(operator.expectation(part), own) for part, own in operator.sample(self._args, self._outputs)]

    def runner(self, candidate: Candidate) -> Callable[[], object]:
        workspaces, steps = make_steps(candidate, self._buffers)
        allocators = [allocator_for(buffer, self._device) for buffer in workspaces]

        def run() -> None:
            for output in self._zeroed:
                output.zero_()
            slots = (*self._args, *self._outputs, *(allocate() for allocate in allocators))
            for step in steps:
                step(slots)

        return run

    def reset(self) -> None:
        for memory, original in self._originals:
            memory.copy_(original)

    def fault(self, run: Callable[[], object]) -> str | None:
        self.reset()
        for output in self._outputs:
            output.fill_(_poison(output.dtype))
        run()
        for output in self._outputs:
            # Float8's largest value is an everyday one.
            is_marked = output.numel() and output.is_floating_point() and output.element_size() > 1
            if is_marked and output.max() == _poison(output.dtype):
                return "it leaves part of the output unwritten"
        faults = (expected.fault(outputs) for expected, outputs in self._parts)
        return next(filter(None, faults), None) or self._operator.verify(self._args, self._outputs)


def _poison(dtype: torch.dtype) -> float:
    """Fills the outputs before each check, so that no candidate passes on what the last one wrote."""
    if dtype == torch.bool:
        return True
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
