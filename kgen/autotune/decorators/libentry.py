"""LibEntry: remembers what the layers decided, and launches the compiled kernel directly."""

from collections.abc import Callable, Sequence
from typing import Any

from triton import Config

from kgen.autotune.decorators.layers import Arrival, Layer
from kgen.autotune.tuner.candidates import Choose
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Call, evaluate_grid
from kgen.runtime.device import device_of, gpu_to_watch, made_current, tensors_in
from kgen.runtime.launcher import Launcher
from kgen.runtime.signature import NoSignature, signature

Replay = Callable[[Any, Sequence[Any]], Any]
"""Takes the grid, and the values of the arguments in the order that they were passed."""


class LibEntry(Layer):
    """The outermost layer. A call with a signature that it has seen skips the others."""

    outermost_only = True

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self._replays: BoundedCache[Replay] = BoundedCache()

    @property
    def configs(self) -> list[Config]:
        return self._outermost_autotuner().configs

    @property
    def best_config(self) -> Config:
        return self._outermost_autotuner().best_config

    def _outermost_autotuner(self) -> Any:
        if not self._autotuners:
            raise AttributeError(f"{self.__name__} has no @autotune, and so no configs")
        return self._autotuners[0]

    @compat.never_compiled
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        passed = (*args, *kwargs.values()) if kwargs else args
        try:
            key = (signature(passed), *kwargs)
        except NoSignature:
            return super()._launch(grid, *args, **kwargs)
        if replay := self._replays.get(key):
            return replay(grid, passed)

        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            call, settled = self._choose(call, Arrival(len(args)))
            configs = [(tuner, tuner.best_config) for tuner in self._autotuners]
            binary = call.launch()
            if settled and _is_replayable(call):
                self._replays.remember(key, _replay_of(call, binary, configs))
            return binary

    def _step(self, call: Call, choose: Choose) -> Call:
        return call


def _holds_tensors(*values: Any) -> bool:
    return any(True for _ in tensors_in(values))


def _is_replayable(call: Call) -> bool:
    """A tensor that a layer supplied belongs to one call, and so may any object that is not a plain value."""
    try:
        signature(call.supplied.values())
    except NoSignature:
        return False
    return not _holds_tensors(*call.supplied.values())


def _replay_of(call: Call, binary: Any, configs: Sequence[tuple[Any, Config]]) -> Replay:
    """The signature fixes every plain value, so only tensors are filled in. It holds none of the caller's."""
    kernel, names, hooks, device = call.kernel, call.kernel.arg_names, call.hooks, device_of(call.given.values())
    live = [
        (source, name)
        for source, (name, value) in enumerate(call.given.items())
        if _holds_tensors(value) and name not in call.supplied
    ]
    fixed = {name: value.copy() if type(value) is list else value for name, value in call.arguments.items()}
    fixed |= {name: None for _, name in live}
    launcher, watched = None if binary is None else Launcher.of(binary), gpu_to_watch(device)
    template = [fixed[name] for name in names]
    places = [(source, names.index(name)) for source, name in live]

    def replay(grid: Any, passed: Sequence[Any]) -> Any:
        for tuner, config in configs:
            tuner.best_config = config
        is_elsewhere = watched is not None and watched != compat.current_device()
        arguments = fixed
        if callable(grid) or hooks or launcher is None or is_elsewhere:
            arguments = fixed.copy()
            for source, name in live:
                arguments[name] = passed[source]
        if launcher is None or is_elsewhere:
            with made_current(device if live else device_of(())):
                return Call(kernel, grid, arguments, {}, {}, hooks).launch()
        if hooks:
            for hook in hooks:
                hook(arguments)
            values = [arguments[name] for name in names]
        else:
            values = template.copy()
            for source, place in places:
                values[place] = passed[source]
        launcher(evaluate_grid(grid, arguments), values)
        return binary

    return replay


def libentry() -> Callable[[Any], LibEntry]:
    """Makes a decorated kernel cheap to launch again. Put it above every other decorator."""
    return LibEntry
