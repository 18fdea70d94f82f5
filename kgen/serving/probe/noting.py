"""Notes the calls that reach kgen's operators, and runs none of them."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen import modes
from kgen.autotune import Operator
from kgen.autotune.operators.registry import operator_named, operators
from kgen.fusion.ir.graph import parsed
from kgen.integrations.overrides import OVERRIDES
from kgen.integrations.routing import REFUSALS
from kgen.ops.linear_cross_entropy.op import LinearCrossEntropy
from kgen.ops.softmax.op import LogSoftmax, LogSoftmaxBackward, Softmax, SoftmaxBackward
from kgen.runtime.signature import signature
from kgen.serving.probe.hollow import Hollowing, on_meta

# `enable` replaces their kernels, which a skipped operation never reaches.
_REPLACED = {override.aten_op: override for override in OVERRIDES if override.composite is None}


class NotedCall(NamedTuple):
    operator: str
    arguments: str
    summary: str


class Noting(Hollowing):
    def __init__(self, dtype: torch.dtype, tokens: int) -> None:
        super().__init__(tokens)
        self.calls: dict[Hashable, NotedCall] = {}
        """The first of each bucket."""
        self._dtype, self._seen = dtype, dict[Hashable, Any]()
        self._defined: dict[Any, Any] = {
            op.overload: one for one in operators().values() if (op := getattr(one, "op", None))
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace == "kgen":
            if op in self._defined:
                operator, own = self._defined[op], self._defined[op].parameters.unflatten(args)
            else:
                operator, own = operator_named(args[0]), _fused_arguments(*args[1:])
            if (key := (operator, signature(own))) not in self._seen:
                self._note(operator, own)
                self._seen[key] = op(*on_meta(args))
            return self.zeros_like(self._seen[key])
        if override := _REPLACED.get(op):
            with suppress(*REFUSALS):  # it would stay with torch
                self._note(override.operator, override.convert(*args, **kwargs or {}))
        with modes.taking("torch"):
            return super().__torch_dispatch__(op, types, args, kwargs)

    def _note(self, operator: Operator, args: Sequence[Any]) -> None:
        for each in args, *self._alike(operator, args):
            if not (task := operator.task(each)).is_empty and task.bucket not in self.calls:
                self.calls[task.bucket] = NotedCall(operator.name, task.as_json(), task.summary())

    def _alike(self, operator: Operator, args: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """The calls that take this one's place in runs that the probe cannot make."""
        if operator is LinearCrossEntropy.operator:  # a program's own evaluation, under no_grad
            yield [*replace(LinearCrossEntropy(*args), wants_input=False, wants_weight=False, wants_bias=False)]
        if self._dtype != torch.float16 or not isinstance(first := args[0], Tensor) or first.dtype != torch.float32:
            return
        # Only on CUDA does torch leave it to the softmax to convert from fp16.
        if operator in (Softmax.operator, LogSoftmax.operator):
            yield self.zeros_like(on_meta(first).half()), args[1], torch.float32, *args[3:]
        if operator in (SoftmaxBackward.operator, LogSoftmaxBackward.operator):
            yield *args[:3], torch.float16, *args[4:]


def _fused_arguments(graph: str, tensors: list[Tensor], floats: list[float], integers: list[int]) -> list[Any]:
    """`torch.ops.kgen.fused` takes them sorted by type."""
    groups: dict[str, Any] = {"tensor": iter(tensors), "float": iter(floats), "int": iter(integers)}
    return [graph, *(next(groups["tensor" if one.axes is not None else one.node.kind]) for one in parsed(graph).inputs)]
