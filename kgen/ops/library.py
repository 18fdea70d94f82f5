"""Makes an Operator known to torch.library, as `torch.ops.kgen.NAME`.

Only a call that torch is tracing or watching goes that way. An eager call skips the dispatcher, and its host time.
Exported programs name these ops, so their schemas may only gain arguments with defaults.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from kgen.autotune import Buffer, Operator, compat
from kgen.autotune.accuracy import as_tuple
from kgen.autotune.device import goes_to_torch
from kgen.autotune.operator import refuse_tracing, task_for
from kgen.ops.calling import wants_gradients

_LIBRARY = torch.library.Library("kgen", "FRAGMENT")
# The outputs' strides may follow the inputs', so a compiler must not change those.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides

F = TypeVar("F", bound=type[torch.autograd.Function])
Recode = Callable[..., Sequence[Any]]


class TorchOp:
    """Its methods take the operator's arguments, and give one output as it is and several as a tuple.

    Args:
        parameters: Those of the schema. The op returns a list of tensors.
        outputs: Gives the output Buffers for argument Buffers. Sizes may be symbolic, which `describe` would not allow.
        in_torch: Computes every output on the CPU, if the operator's reference does not.
        flatten: From the operator's arguments to the schema's, if they differ. `unflatten` is its inverse.
    """

    def __init__(
        self,
        operator: Operator,
        parameters: str,
        outputs: Callable[..., Sequence[Buffer | None]],
        *,
        in_torch: Callable[..., Any] | None = None,
        flatten: Recode = lambda *args: args,
        unflatten: Recode = lambda *args: args,
    ) -> None:
        self.operator, self._outputs, self._in_torch = operator, outputs, in_torch or operator.reference
        self.flatten, self._unflatten = flatten, unflatten
        self._function: Any = None
        name = _LIBRARY.define(f"{operator.name.replace('.', '_')}({parameters}) -> Tensor[]", tags=_TAGS)
        self.overload = getattr(torch.ops.kgen, name).default
        _LIBRARY.impl(name, self._kernel(self._with_autograd), "Autograd")
        _LIBRARY.impl(name, self._kernel(self._compute), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._kernel(self._allocate), lib=_LIBRARY)

    def differentiates(self, function: F) -> F:
        """Decorates its autograd function, whose `forward` must return all that `below_autograd` gives."""
        self._function = function
        return function

    def __call__(self, *args: Any) -> Any:
        if compat.dispatch_modes():
            return self._dispatch(args)
        refuse_tracing(self.operator)
        if not args[0].is_cuda and goes_to_torch(args[0].device):
            return self._on_cpu(args)
        if self._function is not None and (wants_gradients(*args) or compat.in_forward_mode_ad()):
            return self._function.apply(*args)
        return self.operator(*args)

    def below_autograd(self, *args: Any) -> Any:
        if args[0].is_cuda and not compat.dispatch_modes():
            return self.operator(*args)
        with compat.below_autograd():
            return self._dispatch(args)

    def as_gradient(self, *args: Any) -> Any:
        """For a backward operator. Only torch's formula can be differentiated again, or take batched gradients."""
        needs_torch = torch.is_grad_enabled() or any(map(compat.is_batched, args))
        return self._in_torch(*args) if needs_torch else self.below_autograd(*args)

    def _dispatch(self, args: Sequence[Any]) -> Any:
        results = self.overload(*self.flatten(*args))
        return results[0] if len(results) == 1 else tuple(results)

    def _kernel(self, step: Callable[[Sequence[Any]], Any]) -> Callable[..., list[Tensor]]:
        def kernel(*flat: Any) -> list[Tensor]:
            return [*as_tuple(step(self._unflatten(*(tuple(one) if isinstance(one, list) else one for one in flat))))]

        return kernel

    def _with_autograd(self, args: Sequence[Any]) -> Any:
        if self._function is not None and wants_gradients(*args):
            return self._function.apply(*args)
        with compat.below_autograd():
            return self._dispatch(args)

    def _compute(self, args: Sequence[Any]) -> Any:
        if not goes_to_torch(args[0].device):
            return self.operator(*args)
        pairs = zip(self._allocate(args), as_tuple(self._on_cpu(args)), strict=True)
        return [output.copy_(result) for output, result in pairs]

    def _on_cpu(self, args: Sequence[Any]) -> Any:
        task_for(self.operator, args)  # for the same errors as on a GPU
        with torch.autocast("cpu", enabled=False):
            return self._in_torch(*args)

    def _allocate(self, args: Sequence[Any]) -> list[Tensor]:
        buffers = (
            Buffer(tuple(one.shape), one.dtype, strides=one.stride()) if torch.is_tensor(one) else one for one in args
        )
        return [
            args[0].new_empty(output.shape, dtype=output.dtype)
            if output.strides is None
            else args[0].new_empty_strided(output.shape, output.strides, dtype=output.dtype)
            for output in self._outputs(*buffers)
            if output is not None
        ]
