"""Applies a Definition's backward rule."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune.operators import recording
from kgen.autotune.operators.autograd import Derivative
from kgen.autotune.operators.replay import Replays
from kgen.runtime.buffer import Buffer
from kgen.runtime.compat import dispatch_modes
from kgen.runtime.signature import signature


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
        self._replays = Replays() if call.replays_backward else None

    def gradients(self, saved: Sequence[Tensor], grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        if is_dynamo_compiling() or self._replays is None or dispatch_modes() or recording.current.get() is not None:
            return self._by_rule(saved, grads, needed)
        values = (*saved, *grads)  # a hook may hand back a saved tensor in another layout
        try:
            key = signature(values), needed
        except RuntimeError:  # a batched gradient
            return self._by_rule(saved, grads, needed)
        if replay := self._replays.get(key):
            run, constants = replay
            return run(values + constants)
        return self._replays.learn(key, values, partial(self._by_rule, saved, grads, needed))

    def _by_rule(self, saved: Sequence[Tensor], grads: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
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
        return tuple([found[name] if is_needed else None for name, is_needed in zip(names, needed)])  # noqa: B905
