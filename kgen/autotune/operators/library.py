"""Makes an operator known to torch.library, as `torch.ops.NAMESPACE.NAME`.

Only a call that torch is tracing or watching goes that way. An eager call skips the dispatcher, and its host time.
Exported programs name these ops, so a schema may only gain trailing arguments with defaults.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgen.autotune.operators.parameters import Parameters
from kgen.runtime import compat

# The outputs' strides may follow the inputs', so a compiler must not change those.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides

_defined: dict[str, tuple[str, torch.library.Library]] = {}

Step = Callable[[Sequence[Any]], Any]
"""Takes the operator's arguments, and gives one output or a tuple of them."""


class TorchOp:
    def __init__(self, definition: Any, name: str, schema: str, *, autograd: Step, compute: Step, fake: Step) -> None:
        self._parameters: Parameters = definition._parameters
        # Functionalisation takes an op that writes only if the number of its results is fixed.
        self._returns_list = not definition.writes
        returns = "Tensor[]" if self._returns_list else f"({', '.join(['Tensor'] * len(definition.returns))})"
        name = name.replace(".", "_")
        library = _library_for(f"{definition.namespace}::{name}", f"{definition.__module__}.{definition.__qualname__}")
        library.define(f"{name}({schema}) -> {returns}", tags=_TAGS)
        self.overload = getattr(getattr(torch.ops, definition.namespace), name).default
        library.impl(name, self._kernel(autograd), "Autograd")
        library.impl(name, self._kernel(compute), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._kernel(fake), lib=library)

    def dispatch(self, args: Sequence[Any]) -> Any:
        results = self.overload(*self._parameters.flatten(args))
        if not self._returns_list:
            return () if results is None else results
        return results[0] if len(results) == 1 else tuple(results)

    def below_autograd(self, args: Sequence[Any]) -> Any:
        with compat.below_autograd():
            return self.dispatch(args)

    def _kernel(self, step: Step) -> Callable[..., Any]:
        def kernel(*flat: Any) -> Any:
            result = step(self._parameters.unflatten(flat))
            if isinstance(result, torch.Tensor):
                return [result] if self._returns_list else result
            return [*result] if self._returns_list else result or None

        return kernel


def _library_for(op: str, owner: str) -> torch.library.Library:
    """A class that is defined again, as in a notebook, replaces itself. Another one may not take its name."""
    if op in _defined:
        first_owner, old = _defined[op]
        if first_owner != owner:
            raise ValueError(f"{owner} defines the op {op}, and so does {first_owner}")
        compat.unregister(old)
    _defined[op] = owner, (library := torch.library.Library(op.partition("::")[0], "FRAGMENT"))
    return library
