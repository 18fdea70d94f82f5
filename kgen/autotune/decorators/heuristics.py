"""Heuristics: computes arguments from the others."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from kgen.autotune.decorators.call_log import CallLog
from kgen.autotune.decorators.layers import Arrival, Chosen, Launch, Layer
from kgen.autotune.tuner.candidates import Choose
from kgen.runtime import specialisation
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Arguments, Call, Relaunch
from kgen.runtime.compat import TritonsHeuristics


class Heuristics(Layer, TritonsHeuristics):
    """Computes arguments from the others."""

    def __init__(self, fn: Any, values: Mapping[str, Callable[[Arguments], Any]]) -> None:
        super().__init__(fn)
        for name, function in values.items():
            if not callable(function):
                raise TypeError(f"the heuristic for {name} must be a function of the arguments, not {function!r}")
        if isinstance(fn, Heuristics) and values and fn.values == dict(values):
            raise TypeError(f"the same @heuristics is applied twice to {self.__name__}")
        self.values: dict[str, Callable[[Arguments], Any]] = dict(values)
        self._link()

    def _link(self) -> None:
        super()._link()
        # These serve where this is the last layer, and no Autotuner above it has taken the call.
        self._launches: BoundedCache[Launch] = BoundedCache()
        self._loose: frozenset[str] = frozenset()
        self._log = CallLog()

    def _step(self, call: Call, choose: Choose | None = None) -> Call:
        arguments, supplied = call.arguments, dict(call.supplied)
        for name, function in self.values.items():
            arguments[name] = supplied[name] = function(arguments)
        return Call(call.kernel, call.grid, call.given, call.defaults, supplied, call.hooks)

    def _choose(self, call: Call, arrival: Arrival) -> Chosen:
        if arrival.evaluated is None:
            call = self._step(call)
        else:
            call = call._replace(supplied=call.supplied | {name: arrival.evaluated[name] for name in self.values})
        if isinstance(self.fn, Layer):
            return self.fn._choose(call, arrival._replace(heuristics=(*arrival.heuristics, self)))
        self._log.note_launch(self, call)
        self._loose = specialisation.run_time_names(call.kernel)
        self._launches.remember(self._launch_key(call.arguments, arrival.form(call)), Relaunch(call).launch)
        return call, ()

    def _compile(self, call: Call, arrival: Arrival) -> Any:
        return super()._compile(self._step(call), arrival)

    def _recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        self._supply(arguments)
        if len(self._layers) > 1:
            return self.fn._recall(arguments, form)
        return self._launches.get(self._launch_key(arguments, form))

    def _launch_key(self, arguments: Arguments, form: Hashable) -> Hashable:
        return form, specialisation.kinds(self._loose, arguments), *arguments

    def _supply(self, arguments: Arguments) -> None:
        for name, function in self.values.items():
            arguments[name] = function(arguments)

    def _pass_on(self, method: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = self._defaults.copy()
        arguments.update(zip(self.arg_names, args), **kwargs)  # noqa: B905
        for name, function in self.values.items():
            arguments[name] = kwargs[name] = function(arguments)
        return getattr(self.fn, method)(*args, **kwargs)

    def _trace(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = {**self._defaults, **{self.arg_names[place]: args[place] for place in range(len(args))}, **kwargs}
        for name, function in self.values.items():
            arguments[name] = kwargs[name] = function(arguments)
        return self.fn[grid](*args, **kwargs)


def heuristics(values: Mapping[str, Callable[[Arguments], Any]]) -> Callable[[Any], Heuristics]:
    """Supplies each named argument from a function of the arguments so far, as `triton.heuristics` does."""
    return lambda fn: Heuristics(fn, values)
