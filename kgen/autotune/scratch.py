"""The testbed of a decorated kernel: copies of the caller's tensors."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from kgen.autotune.call import evaluate_grid
from kgen.autotune.candidates import Candidate
from kgen.autotune.device import tensors_in


class ScratchCopies:
    """Whole storages are copied, which keeps strides, alignment and aliasing, and whatever lies beyond a view."""

    def __init__(self, reset_to_zero: Collection[str]) -> None:
        self._names_to_zero = reset_to_zero
        self._to_zero: dict[int, torch.Tensor] = {}
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def runner(self, candidate: Candidate) -> Callable[[], object]:
        (original,) = candidate.calls
        call = original.substitute(self._copy)
        arguments = call.arguments
        for tensor in tensors_in(arguments[name] for name in self._names_to_zero):
            self._to_zero[tensor.data_ptr()] = tensor
        if (launch := call.load()) is None:
            return call.launch
        grid, values = evaluate_grid(call.grid, arguments), [arguments[name] for name in call.kernel.arg_names]

        def run() -> None:
            for hook in call.hooks:
                hook(arguments)
            launch(grid, values)

        return run

    def reset(self) -> None:
        for original, copy in self._storages.values():
            copy.copy_(original)
        for tensor in self._to_zero.values():
            tensor.zero_()

    def fault(self, run: Callable[[], object]) -> str | None:
        """A kernel has no reference, so only an exception counts against it."""
        self.reset()
        run()
        return None

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if hasattr(value, "data_ptr") or isinstance(getattr(value, "base", None), torch.Tensor):
                raise TypeError(f"cannot tune on a copy of a {type(value).__name__}, and will not on the original")
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in self._storages:
            self._storages[storage.data_ptr()] = storage, storage.clone()
        copy = self._storages[storage.data_ptr()][1]
        return value.new_empty(0).set_(copy, value.storage_offset(), value.shape, value.stride())
