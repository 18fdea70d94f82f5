"""LibEntry: remembers what the layers decided, and launches the compiled kernel directly."""

from collections.abc import Callable, Sequence
from typing import Any

from kgen.autotune.decorators.call_log import CallLog
from kgen.autotune.decorators.decisions import Pick, take
from kgen.autotune.decorators.layers import Arrival, Chosen, Layer
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Call, evaluate_grid
from kgen.runtime.device import device_of, gpu_to_watch, made_current, tensors_in
from kgen.runtime.launcher import Launcher
from kgen.runtime.signature import NoSignature, signature

Replay = Callable[[Any, Sequence[Any]], Any]
"""Takes the grid, and the values of the arguments in the order that they were passed."""

TUNERS_ATTRIBUTES = ("configs", "best_config", "cache", "configs_timings", "do_bench")


class LibEntry(Layer):
    """The outermost layer. A call with a signature that it has seen skips the others."""

    outermost_only = True

    def __init__(self, fn: Any) -> None:
        super().__init__(fn)
        if not isinstance(fn, (Layer, *compat.KERNEL_TYPES)):
            whose = "Triton's " * type(fn).__module__.startswith("triton.")
            raise TypeError(f"LibEntry cannot wrap {whose}{type(fn).__name__}: use the decorators in kgen.autotune")
        self._link()

    def _link(self) -> None:
        super()._link()
        self._log = CallLog()
        self._replays: BoundedCache[tuple[Sequence[Pick], Replay]] = BoundedCache()

    def __getattr__(self, name: str) -> Any:
        if name not in TUNERS_ATTRIBUTES:
            raise AttributeError(f"'LibEntry' object has no attribute {name!r}")
        return getattr(self._outermost_autotuner(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TUNERS_ATTRIBUTES:
            setattr(self._outermost_autotuner(), name, value)
        else:
            super().__setattr__(name, value)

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
        if not self._is_transparent() or compat.must_see_each_call(self._kernel):
            return super()._launch(grid, *args, **kwargs)
        if (known := self._replays.get(key)) and take(known[0]):
            return known[1](grid, passed)

        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            call, picks = self._choose(call, Arrival(len(args)))
            binary = call.launch()
            if picks is not None and _is_replayable(call):
                self._replays.remember(key, (picks, _replay_of(call, binary)))
            return binary

    def _choose(self, call: Call, arrival: Arrival) -> Chosen:
        if not isinstance(self.fn, Layer):
            self._log.note_launch(self, call)
        return super()._choose(call, arrival)


def _holds_tensors(*values: Any) -> bool:
    return any(True for _ in tensors_in(values))


def _is_replayable(call: Call) -> bool:
    """A tensor that a layer supplied belongs to one call, and so may any object that is not a plain value."""
    try:
        signature(call.supplied.values())
    except NoSignature:
        return False
    return not _holds_tensors(*call.supplied.values())


def _replay_of(call: Call, binary: Any) -> Replay:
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
