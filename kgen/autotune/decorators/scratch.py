"""The testbed of a decorated kernel: copies of the caller's tensors that a run could change."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from kgen.autotune.tuner.candidates import Candidate
from kgen.runtime.call import Arguments, Call, evaluate_grid
from kgen.runtime.device import tensors_in
from kgen.runtime.writes import written_arguments


def storage_of(tensor: torch.Tensor) -> Hashable:
    storage = tensor.untyped_storage()
    return storage.device, storage.data_ptr(), storage.nbytes()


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
        storage, key = value.untyped_storage(), storage_of(value)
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
    read_only: Sequence[str]
    before: Sequence[Callable[..., Any]]
    after: Sequence[Callable[..., Any]]
    in_every_run: bool
    """A user's `do_bench` repeats a run with no `reset` between, so the run itself zeroes and restores."""


class ScratchCopies:
    def __init__(self, care: Care) -> None:
        self._copy, self._care = Copier(), care
        self._to_zero: dict[Hashable, torch.Tensor] = {}

    def _on_copies(self, original: Call, written: Sequence[Any] | None = None) -> Call:
        """`written` is what the kernel may write to, if that is known. A storage is copied for all its views."""
        care, arguments = self._care, original.arguments
        unvouched = tensors_in(value for name, value in arguments.items() if name not in care.read_only)
        touched = set(map(storage_of, unvouched))
        if written is not None and not (original.hooks or care.before or care.after):
            touched &= set(map(storage_of, [*tensors_in(written), *_named(original, [*care.zeroed, *care.restored])]))

        def copied(value: Any) -> Any:
            tensor = value.base if isinstance(value, triton.TensorWrapper) else value
            return (
                value if isinstance(tensor, torch.Tensor) and storage_of(tensor) not in touched else self._copy(value)
            )

        call = original.substitute(copied)
        for tensor in _named(call, self._care.zeroed):
            self._to_zero[tensor.data_ptr(), tensor.shape, tensor.stride()] = tensor
        return call

    def runner(self, candidate: Candidate) -> Callable[[], object]:
        (original,) = candidate.calls
        call, care = self._on_copies(original, self._written_by(original)), self._care
        arguments = call.arguments
        before: list[Callable[[], object]] = []
        if care.in_every_run:
            pairs = zip(_named(call, care.restored), _named(original, care.restored), strict=True)
            before += [partial(copy.copy_, tensor) for copy, tensor in pairs]
            before += [tensor.zero_ for tensor in _named(call, care.zeroed)]
        before += [partial(hook, arguments) for hook in (*call.hooks, *care.before)]
        launch = _launch_of(call, arguments)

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

    def _written_by(self, call: Call) -> Sequence[Any] | None:
        with suppress(Exception):  # `_launch_of` meets the same
            if launcher := call.load():
                return written_arguments(launcher.binary, [call.arguments[name] for name in call.kernel.arg_names])
        return None

    def reset(self) -> None:
        self._copy.restore()
        for tensor in self._to_zero.values():
            tensor.zero_()

    def fault(self, run: Callable[[], object]) -> str | None:
        """With no reference, only an exception counts against a config."""
        self.reset()
        run()
        return None


def _launch_of(call: Call, arguments: Arguments) -> Callable[[], object]:
    """If the config cannot run, it is the launch that raises, between the hooks as in Triton."""
    try:
        launcher = call.load()
    except Exception as error:
        return partial(_raise, error)
    if launcher is None:
        return Call(call.kernel, call.grid, arguments, {}, {}).launch
    return partial(launcher, evaluate_grid(call.grid, arguments), [arguments[name] for name in call.kernel.arg_names])


def _raise(error: Exception) -> None:
    raise error


def _named(call: Call, names: Sequence[str]) -> list[torch.Tensor]:
    return list(tensors_in(map(call.arguments.get, names)))
