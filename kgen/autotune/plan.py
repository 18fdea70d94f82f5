"""Turns a candidate into a function of the call's arguments. This is all that a warm call runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from kgen.autotune import compat
from kgen.autotune.buffer import Buffer, strides_of
from kgen.autotune.call import Call, evaluate_grid
from kgen.autotune.candidates import Candidate
from kgen.autotune.device import gpu_to_watch, made_current

Plan = Callable[[Sequence[Any]], Any]
Step = Callable[[Sequence[Any]], object]
"""Launches one kernel on the slots: the arguments, then the outputs, then the workspaces."""


def make_plan(candidate: Candidate, args: Sequence[Any], outputs: Sequence[Buffer], device: torch.device) -> Plan:
    """`args` has a Buffer for each tensor. The plan returns one output as it is, and several as a tuple."""
    workspaces, steps = make_steps(candidate, [*args, *outputs])
    allocators = [allocator_for(buffer, device) for buffer in (*outputs, *workspaces)]
    first, count = len(args), len(outputs)

    def plan(args: Sequence[Any]) -> Any:
        slots = [*args]
        for allocate in allocators:
            slots.append(allocate())
        for step in steps:
            step(slots)
        return slots[first] if count == 1 else tuple(slots[first : first + count])

    watched = gpu_to_watch(device)

    def plan_on_its_gpu(args: Sequence[Any]) -> Any:
        if compat.current_gpu() == watched:
            return plan(args)
        with made_current(device):
            return plan(args)

    return plan if watched is None else plan_on_its_gpu


def make_steps(candidate: Candidate, known: Sequence[Any]) -> tuple[list[Buffer], list[Step]]:
    """The workspaces that a candidate needs beside the `known` slots, and its launches."""
    slot_of = {value: slot for slot, value in enumerate(known) if isinstance(value, Buffer)}
    workspaces: list[Buffer] = []
    for call in candidate.calls:
        for name, value in call.arguments.items():
            for leaf in _leaves(value):
                if isinstance(leaf, Buffer):
                    if leaf not in slot_of:
                        slot_of[leaf] = len(known) + len(workspaces)
                        workspaces.append(leaf)
                elif isinstance(leaf, torch.Tensor):
                    raise TypeError(f"{candidate.variant} passes a tensor as {name}; a variant launches on Buffers")
    launches = zip(candidate.calls, candidate.load(), strict=True)
    return workspaces, [_make_step(call, launch, slot_of) for call, launch in launches]


def allocator_for(buffer: Buffer, device: torch.device) -> Callable[[], torch.Tensor]:
    allocate = compat.allocator(tuple(buffer.shape), tuple(strides_of(buffer)), buffer.dtype, device)
    return (lambda: allocate().zero_()) if buffer.zeroed else allocate


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for element in value:
            yield from _leaves(element)
    else:
        yield value.base if compat.is_descriptor(value) else value


def _make_step(call: Call, launch: compat.Launcher | None, slot_of: dict[Buffer, int]) -> Step:
    through_triton = partial(_launch_through_triton, call, slot_of)
    if launch is None or call.hooks:
        return through_triton

    arguments = call.arguments
    grid = evaluate_grid(call.grid, arguments)
    parameters = launch.arrange([arguments[name] for name in call.kernel.arg_names])
    template: list[Any] = [*grid, "stream", *launch.handles, *parameters]
    pointers, composites = [], []
    for place, value in enumerate(parameters, len(template) - len(parameters)):
        if isinstance(value, Buffer):
            pointers.append((place, slot_of[value]))
        elif fill := _filler(value, slot_of):
            composites.append((place, fill))
    run, stream, is_profiled = launch.run, launch.stream, compat.is_profiled

    def step(slots: Sequence[Any]) -> None:
        if is_profiled():
            return through_triton(slots)
        values = template.copy()
        values[3] = stream()
        for place, slot in pointers:
            values[place] = slots[slot].data_ptr()
        for place, fill in composites:
            values[place] = fill(slots)
        return run(*values)

    return step


def _filler(value: Any, slot_of: dict[Buffer, int]) -> Step | None:
    """Makes a launcher's argument from the slots. None for a value that holds no Buffer."""
    if isinstance(value, Buffer):
        slot = slot_of[value]
        return lambda slots: slots[slot].data_ptr()
    if compat.is_descriptor(value):
        slot = slot_of[value.base]
        return lambda slots: compat.with_base(value, slots[slot])
    if not isinstance(value, tuple):
        return None
    fillers = [(place, fill) for place, element in enumerate(value) if (fill := _filler(element, slot_of))]

    def fill_tuple(slots: Sequence[Any]) -> tuple[Any, ...]:
        elements = [*value]
        for place, fill in fillers:
            elements[place] = fill(slots)
        return tuple(elements)

    return fill_tuple if fillers else None


def _launch_through_triton(call: Call, slot_of: dict[Buffer, int], slots: Sequence[Any]) -> None:
    call.substitute(lambda value: slots[slot_of[value]] if isinstance(value, Buffer) else value).launch()
