"""Applies a Definition's backward rule."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kgen.autotune.operators.autograd import Derivative
from kgen.runtime.buffer import Buffer


class Rule(Derivative):
    def __init__(self, operator: str, call: Any, outputs: dict[str, Buffer], *, exists: bool) -> None:
        """`call` and its `outputs` have Buffers. Those stay where the backward pass has no saved tensor."""
        super().__init__(operator)
        self._definition, self._exists = type(call), exists
        self._names, self._outputs, self._slots = call._parameters.names, [*outputs], [*call, *outputs.values()]
        saves = call.saves() if exists else ()
        if unknown := [name for name in saves if name not in self._names and name not in call.returns]:
            raise ValueError(f"{operator} saves {unknown[0]!r}, which is neither an argument nor an output")
        named = enumerate(zip([*self._names, *outputs], self._slots, strict=True))
        self.saved = [place for place, (name, value) in named if name in saves and isinstance(value, Buffer)]
        self.nondifferentiable = [place for place, name in enumerate(outputs) if name in call.nondifferentiable]
        self._absent = dict.fromkeys(call.returns)

    def gradients(self, saved: Sequence[Tensor], grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        if not self._exists:
            return super().gradients(saved, grads, needed)
        names, slots = self._names, self._slots.copy()
        if grads[0] is None and all(grad is None for grad in grads):
            return [None] * len(names)
        for place, tensor in zip(self.saved, saved):  # noqa: B905 (a keyword would slow zip down)
            slots[place] = tensor
        outputs, named_grads = self._absent.copy(), self._absent.copy()
        for name, output, grad in zip(self._outputs, slots[len(names) :], grads):  # noqa: B905
            outputs[name], named_grads[name] = output, grad
        wanted = [name for name, is_needed in zip(names, needed) if is_needed]  # noqa: B905
        found = self._definition(*slots[: len(names)]).backward(outputs, named_grads, wanted)
        for name in wanted:
            if name not in found:
                raise NotImplementedError(f"{self.operator} has no gradient for {name}: detach it")
        return [found[name] if is_needed else None for name, is_needed in zip(names, needed)]  # noqa: B905
