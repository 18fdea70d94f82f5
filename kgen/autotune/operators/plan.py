"""Turns a candidate into a function of the call's arguments. This is all that a warm call runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.tuning import plain_torch
from kgen.runtime import compat
from kgen.runtime.buffer import Buffer
from kgen.runtime.call import evaluate_grid, swap_all
from kgen.runtime.device import device_of, gpu_to_watch, made_current
from kgen.runtime.launcher import Launcher, Step, planned

Plan = Callable[[Sequence[Any]], Any]


class TorchStep(NamedTuple):
    """A call of a torch function between an operator's launches. It writes its results into Buffers."""

    kernel: Callable[..., Any]
    arguments: dict[int | str, Any]
    """By place or by name."""
    hooks: tuple[()] = ()

    def compile(self) -> None:
        pass

    def load(self) -> None:
        pass

    def substitute(self, swap: Callable[[Any], Any]) -> "TorchStep":
        return TorchStep(self.kernel, swap_all(self.arguments, swap))

    def launch(self) -> None:
        args = [value for key, value in self.arguments.items() if isinstance(key, int)]
        with plain_torch(device_of(self.arguments.values())):
            self.kernel(*args, **{key: value for key, value in self.arguments.items() if isinstance(key, str)})


class _Slots(dict[Any, int]):
    """Numbers the Buffers of a call. One that is neither an argument nor an output is a workspace."""

    def __init__(self, known: Sequence[Any]) -> None:
        super().__init__({value: slot for slot, value in enumerate(known) if type(value) is Buffer})
        self._first_workspace = len(known)
        self.workspaces: list[Buffer] = []

    def __missing__(self, buffer: Any) -> int:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"a variant launches on Buffers, and this one passes a {type(buffer).__name__}")
        slot = self[buffer] = self._first_workspace + len(self.workspaces)
        self.workspaces.append(buffer)
        return slot


def make_plan(candidate: Candidate, args: Sequence[Any], outputs: Sequence[Buffer], device: torch.device) -> Plan:
    """`args` has a Buffer for each tensor. The plan returns one output as it is, and several as a tuple."""
    workspaces, steps = make_steps(candidate, [*args, *outputs])
    return assemble([*outputs, *workspaces], steps, len(outputs), device)


def assemble(buffers: Sequence[Buffer], steps: Sequence[Step], outputs: int, device: torch.device) -> Plan:
    """The plan that allocates the `buffers`, of which the first are the outputs, and runs the steps."""
    plan = planned([allocator_for(buffer, device) for buffer in buffers], steps, outputs)
    if (watched := gpu_to_watch(device)) is None:
        return plan

    def plan_on_its_gpu(args: Sequence[Any]) -> Any:
        if compat.current_device() == watched:
            return plan(args)
        with made_current(device):
            return plan(args)

    return plan_on_its_gpu


def make_steps(candidate: Candidate, known: Sequence[Any]) -> tuple[list[Buffer], list[Step]]:
    """The workspaces that a candidate needs beside the `known` slots, and its launches."""
    slots = _Slots(known)
    steps = [
        _make_step(call, launcher, slots) for call, launcher in zip(candidate.calls, candidate.load(), strict=True)
    ]
    return slots.workspaces, steps


def allocator_for(buffer: Buffer, device: torch.device) -> Callable[[], torch.Tensor]:
    allocate = compat.allocator(tuple(buffer.shape), tuple(buffer.stride()), buffer.dtype, device)
    return (lambda: allocate().zero_()) if buffer.zeroed else allocate


def _make_step(call: Any, launcher: Launcher | None, slots: _Slots) -> Step:
    if launcher is not None and not call.hooks:
        arguments = call.arguments
        grid = evaluate_grid(call.grid, arguments)
        if step := launcher.bind(grid, [arguments[name] for name in call.kernel.arg_names], slots):
            return step
    swap_all(call.arguments, lambda value: isinstance(value, Buffer | torch.Tensor) and slots[value])
    return partial(_launch_on_tensors, call, slots)


def _launch_on_tensors(call: Any, slots: _Slots, tensors: Sequence[Any]) -> None:
    call.substitute(lambda value: tensors[slots[value]] if isinstance(value, Buffer) else value).launch()
