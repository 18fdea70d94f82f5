"""LibEntry: remembers what the layers decided, and launches the compiled kernel directly."""

from collections.abc import Callable, Hashable
from typing import Any

from kgen.autotune import compat
from kgen.autotune.call import Arguments, Call, evaluate_grid
from kgen.autotune.device import device_of, gpu_to_watch, made_current, tensors_in
from kgen.autotune.layers import Choose, Layer, resolve
from kgen.autotune.signature import NoSignature, remember, signature

Replay = Callable[[Any, tuple[Any, ...], Arguments], Any]


class LibEntry(Layer):
    """The outermost layer. A call with a signature that it has seen skips the others."""

    outermost_only = True

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self._replays: dict[Hashable, Replay] = {}

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            key = signature((*args, *kwargs.values())), *kwargs
        except NoSignature:
            return super()._launch(grid, *args, **kwargs)
        if replay := self._replays.get(key):
            return replay(grid, args, kwargs)

        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            call, settled = self._resolve(call, None)
            binary = call.launch()
            if settled and _is_replayable(call):
                remember(self._replays, key, _replay_of(call, binary))
            return binary

    def _resolve(self, call: Call, choose: Choose | None) -> tuple[Call, bool]:
        return resolve(self.fn, call, choose)


def _is_replayable(call: Call) -> bool:
    """A tensor that a layer supplied belongs to one call, and so may any object that is not a plain value."""
    try:
        signature(call.supplied.values())
    except NoSignature:
        return False
    return not any(True for _ in tensors_in(call.supplied.values()))


def _replay_of(call: Call, binary: Any) -> Replay:
    """Holds none of the caller's tensors."""
    kernel, names, defaults, supplied, hooks = (
        call.kernel,
        call.kernel.arg_names,
        call.defaults,
        call.supplied,
        call.hooks,
    )
    if binary is None:  # the interpreter

        def interpret(grid: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
            given = dict(zip(names, args, strict=False), **kwargs)
            return Call(kernel, grid, given, defaults, supplied, hooks).launch()

        return interpret

    launch, device = compat.Launcher(binary), device_of(call.given.values())
    watched, has_tensors = gpu_to_watch(device), any(True for _ in tensors_in(call.given.values()))

    def replay(grid: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = {**defaults, **dict(zip(names, args, strict=False)), **kwargs, **supplied}
        if watched is not None and watched != compat.current_gpu():
            with made_current(device if has_tensors else device_of(())):
                return Call(kernel, grid, arguments, {}, {}, hooks).launch()
        for hook in hooks:
            hook(arguments)
        launch(evaluate_grid(grid, arguments), [arguments[name] for name in names])
        return binary

    return replay


def libentry() -> Callable[[Any], LibEntry]:
    """Makes a decorated kernel cheap to launch again. Put it above every other decorator."""
    return LibEntry
