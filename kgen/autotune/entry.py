"""LibEntry: remembers what the layers decided, and launches the compiled kernel directly."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from triton import Config

from kgen.autotune import compat
from kgen.autotune.call import Call, evaluate_grid
from kgen.autotune.device import device_of, gpu_to_watch, made_current, tensors_in
from kgen.autotune.layers import Choose, Layer, Origin
from kgen.autotune.signature import NoSignature, remember, signature

Replay = Callable[[Any, Sequence[Any]], Any]
"""Takes the grid, and the values of the arguments in the order that they were passed."""


class LibEntry(Layer):
    """The outermost layer. A call with a signature that it has seen skips the others."""

    outermost_only = True

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        self._replays: dict[Hashable, Replay] = {}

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
            call, settled = self._choose(call, Origin(len(args)))
            configs = [(tuner, tuner.best_config) for tuner in self._autotuners]
            binary = call.launch()
            if settled and _is_replayable(call):
                remember(self._replays, key, _replay_of(call, binary, configs))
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
    fixed = call.arguments | {name: None for _, name in live}
    launch, watched = None if binary is None else compat.Launcher(binary), gpu_to_watch(device)

    def with_names(grid: Any, passed: Sequence[Any]) -> Any:
        for tuner, config in configs:
            tuner.best_config = config
        arguments = fixed | {name: passed[source] for source, name in live}
        if launch is None or (watched is not None and watched != compat.current_gpu()):
            with made_current(device if live else device_of(())):
                return Call(kernel, grid, arguments, {}, {}, hooks).launch()
        for hook in hooks:
            hook(arguments)
        launch(evaluate_grid(grid, arguments), [arguments[name] for name in names])
        return binary

    if launch is None or hooks:
        return with_names

    template = [1, 1, 1, "stream", *launch.handles, *(fixed[name] for name in names)]
    first = len(template) - len(names)
    # An address spares the launcher a query to the driver, which a tensor on the host needs: it may not be pinned.
    places = [
        (source, first + names.index(name), isinstance(call.given[name], torch.Tensor) and call.given[name].is_cuda)
        for source, name in live
    ]
    run, stream, is_profiled = launch.run, launch.stream, compat.is_profiled

    def replay(grid: Any, passed: Sequence[Any]) -> Any:
        if is_profiled() or (watched is not None and watched != compat.current_gpu()):
            return with_names(grid, passed)
        for tuner, config in configs:
            tuner.best_config = config
        if callable(grid):
            arguments = fixed.copy()
            for source, name in live:
                arguments[name] = passed[source]
            grid = grid(arguments)
        values = template.copy()
        if len(grid) == 1:
            values[0] = grid[0]
        else:
            values[:3] = evaluate_grid(grid, fixed)
        values[3] = stream()
        for source, place, by_address in places:
            values[place] = passed[source].data_ptr() if by_address else passed[source]
        run(*values)
        return binary

    return replay


def libentry() -> Callable[[Any], LibEntry]:
    """Makes a decorated kernel cheap to launch again. Put it above every other decorator."""
    return LibEntry
