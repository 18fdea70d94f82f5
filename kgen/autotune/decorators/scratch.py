"""The testbed of a decorated kernel: copies of the caller's tensors."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from kgen.autotune.tuner.candidates import Candidate
from kgen.runtime.call import Call, evaluate_grid
from kgen.runtime.device import tensors_in


class Copier:
    """Copies whole storages, which keeps strides, alignment and aliasing, and whatever lies beyond a view."""

    def __init__(self) -> None:
        self._storages: dict[Hashable, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, triton.TensorWrapper):
            return triton.reinterpret(self(value.base), value.dtype)
        if not isinstance(value, torch.Tensor):
            if hasattr(value, "data_ptr") or isinstance(getattr(value, "base", None), torch.Tensor):
                raise TypeError(f"cannot tune on a copy of a {type(value).__name__}, and will not on the original")
            return value
        storage = value.untyped_storage()
        key = storage.device, storage.data_ptr(), storage.nbytes()
        if key not in self._storages:
            copy = storage.clone()
            self._storages[key] = storage, copy.pin_memory() if value.is_cpu and value.is_pinned() else copy
        return value.new_empty(0).set_(self._storages[key][1], value.storage_offset(), value.shape, value.stride())

    def restore(self) -> None:
        for original, copy in self._storages.values():
            copy.copy_(original)


class Care(NamedTuple):
    """What the kernel's author asked for around each tuning run."""

    zeroed: Sequence[str]
    restored: Sequence[str]
    before: Sequence[Callable[..., Any]]
    after: Sequence[Callable[..., Any]]
    in_every_run: bool
    """A user's `do_bench` repeats a run with no `reset` between, so the run itself zeroes and restores."""


class ScratchCopies:
    def __init__(self, call: Call, care: Care) -> None:
        self._copy, self._care = Copier(), care
        self._to_zero: dict[Hashable, torch.Tensor] = {}
        # Now, so that a lack of memory shows before anything runs.
        self._call = self._on_copies(call)

    def _on_copies(self, original: Call) -> Call:
        call = original.substitute(self._copy)
        for tensor in _named(call, self._care.zeroed):
            self._to_zero[tensor.data_ptr(), tensor.shape, tensor.stride()] = tensor
        return call

    def runner(self, candidate: Candidate) -> Callable[[], object]:
        (original,) = candidate.calls
        call, care = self._on_copies(original), self._care
        arguments = call.arguments
        before: list[Callable[[], object]] = []
        if care.in_every_run:
            pairs = zip(_named(call, care.restored), _named(original, care.restored), strict=True)
            before += [partial(copy.copy_, tensor) for copy, tensor in pairs]
            before += [tensor.zero_ for tensor in _named(call, care.zeroed)]
        before += [partial(hook, arguments) for hook in (*call.hooks, *care.before)]
        if (launcher := call.load()) is None:
            launch = Call(call.kernel, call.grid, arguments, {}, {}).launch
        else:
            values = [arguments[name] for name in call.kernel.arg_names]
            launch = partial(launcher, evaluate_grid(call.grid, arguments), values)

        def run() -> None:
            for step in before:
                step()
            try:
                launch()
            except Exception as error:
                for hook in care.after:
                    hook(arguments, exception=error)
                raise
            for hook in care.after:
                hook(arguments, exception=None)

        return run

    def reset(self) -> None:
        self._copy.restore()
        for tensor in self._to_zero.values():
            tensor.zero_()

    def fault(self, run: Callable[[], object]) -> str | None:
        """With no reference, only an exception counts against a config."""
        self.reset()
        run()
        return None


def _named(call: Call, names: Sequence[str]) -> list[torch.Tensor]:
    return list(tensors_in(map(call.arguments.get, names)))
