"""Turns a fused function's workloads into calls of its operators, for `kgen tune` and `kgen bench`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Buffer, Workload
from kgen.fusion.backward import training_for
from kgen.fusion.problem import outputs_of
from kgen.fusion.tracing.tracer import trace
from kgen.runtime.buffer import buffer_of

Arguments = Callable[..., Sequence[Any]]
"""From a workload and its options to the function's arguments, with a Buffer for each tensor."""


def default_arguments(function: Callable[..., Any], workload: Workload, /, **options: Any) -> Sequence[Any]:
    """Each parameter that has no default and no option is a tensor of the workload's shape."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        raise ValueError(f"{function!r} has no signature, so kgen.fuse needs `arguments` for its workloads") from None
    given = options | ({"dim": workload.dim} if "dim" in parameters or workload.dim != -1 else {})
    places = {name: one for name, one in parameters.items() if one.kind < one.VAR_POSITIONAL}
    if unknown := [name for name in given if name not in places]:
        raise ValueError(f"there is no option {unknown[0]!r}; the function takes {', '.join(places)}")
    for name, one in places.items():
        if name not in given and one.default is one.empty:
            if one.annotation not in (one.empty, Tensor, "Tensor", "torch.Tensor") or name == "self":
                raise ValueError(f"a workload needs the option {name}")
            given[name] = Buffer(workload.shape, workload.dtype)
    return [given.get(name, one.default) for name, one in places.items()]


class Example:
    """One workload's call, traced on tensors that have no memory."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.args = [_on_meta(value) if isinstance(value, Buffer) else value for value in args]
        self.graph, read, _ = trace(function, self.args, {})
        self.values = read(function, self.args, {}) or ()
        self._buffers = [buffer_of(value) if isinstance(value, Tensor) else value for value in self.values]
        pairs = zip(self.graph.inputs, self.values, strict=True)
        wanted = tuple(one.name for one, value in pairs if getattr(value, "requires_grad", False))
        self._training = training_for(self.graph.text, wanted)

    def inference(self) -> Sequence[Any]:
        return self.graph.text, *self._buffers

    def training(self) -> Sequence[Any]:
        return (self._training.forward.text, *self._buffers) if self._training.seeds else self.inference()

    def backward(self) -> Sequence[Any]:
        if not (seeds := self._training.seeds):
            return self.inference()
        forward, graph = self._training.forward, self._training.backward(tuple(seeds)).graph
        outputs = outputs_of(forward, self._buffers)
        known = {one.name: value for one, value in zip(forward.ports, (*self._buffers, *outputs), strict=True)}
        known |= {
            one.name: Buffer(outputs[at].shape, one.dtype, strides=outputs[at].strides) for at, one in seeds.items()
        }
        return graph.text, *[known[one.name] for one in graph.inputs]


def _on_meta(buffer: Buffer) -> Tensor:
    tensor = torch.empty_strided(buffer.shape, buffer.stride(), dtype=buffer.dtype, device="meta")
    return tensor.requires_grad_(buffer.dtype.is_floating_point)
