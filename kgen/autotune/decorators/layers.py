"""What the decorators share, and the simplest of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import triton
from torch.compiler import is_dynamo_compiling

from kgen.autotune.tuner.candidates import Choose
from kgen.runtime.call import Arguments, Call
from kgen.runtime.compat import KERNEL_TYPES, never_compiled
from kgen.runtime.device import device_of, made_current

Launch = Callable[[Any, Arguments], Any]
"""Takes a grid and all the arguments."""


class Arrival(NamedTuple):
    """How a call reached a layer."""

    positional: int | None = None
    """How many arguments were passed by position. None counts all."""
    heuristics: tuple["Heuristics", ...] = ()
    """The layers that it has been through."""


class Layer(ABC):
    """A decorator over `@triton.jit` or over another layer."""

    outermost_only = False

    def __init__(self, fn: Any) -> None:
        decorator = type(self).__name__
        if isinstance(fn, Layer) and fn.outermost_only:
            if type(fn) is type(self):
                raise TypeError(f"@libentry() is applied twice to {fn.__name__}")
            raise TypeError(f"@libentry() must be the outermost decorator of {fn.__name__}, but {decorator} is over it")
        if not isinstance(fn, (Layer, *KERNEL_TYPES)):
            if type(fn).__module__.startswith("triton."):
                raise TypeError(f"{decorator} cannot wrap Triton's {type(fn).__name__}: use the one in kgen.autotune")
            name = getattr(fn, "__name__", repr(fn))
            raise TypeError(f"{decorator} needs a Triton kernel, and {name} is a plain function: add @triton.jit below")
        self.fn = fn
        self._kernel: Any = innermost(fn)
        self.__name__: str = self._kernel.__name__
        self.__doc__ = self._kernel.fn.__doc__
        self.arg_names: list[str] = self._kernel.arg_names
        self._defaults = Call.bind(self._kernel, None, (), {}).defaults
        self._layers: list[Layer] = [self, *(fn._layers if isinstance(fn, Layer) else ())]
        self._autotuners: list[Any] = [layer for layer in self._layers if isinstance(layer, triton.runtime.Autotuner)]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._trace if is_dynamo_compiling() else self._launch, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"a kernel is launched with a grid: {self.__name__}[grid](...)")

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """With `warmup`, it tunes and compiles, and does not launch on these arguments."""
        if not warmup:
            return self[grid](*args, **kwargs)
        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            return self._choose(call, Arrival(len(args)))[0].compile()

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Compiles every config and times none. A dtype may stand for a positional tensor."""
        call = Call.bind(self._kernel, grid, tuple(map(triton.MockTensor.wrap_dtype, args)), kwargs)
        with made_current(device_of(call.given.values())):
            return self._compile(call, Arrival(len(args)))

    @never_compiled
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._autotuners:
            arguments = self._defaults.copy()
            arguments.update(zip(self.arg_names, args), **kwargs)  # noqa: B905 (a keyword would slow zip down)
            if launch := self._recall(arguments, (len(args), *kwargs)):
                return launch(grid, arguments)
        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            return self._choose(call, Arrival(len(args)))[0].launch()

    def _trace(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What Dynamo follows, until it meets an Autotuner or a kernel, which it knows by their classes."""
        return self.fn[grid](*args, **kwargs)

    @abstractmethod
    def _step(self, call: Call, choose: Choose) -> Call:
        """The call as it leaves this layer."""

    def _choose(self, call: Call, arrival: Arrival) -> tuple[Call, bool]:
        """The call as it leaves the innermost layer, and whether the same call would always end so.

        The first Autotuner on the way chooses for itself and for all inside it.
        """
        return self.fn._choose(call, arrival) if isinstance(self.fn, Layer) else (call, True)

    def _compile(self, call: Call, arrival: Arrival) -> Any:
        return self.fn._compile(call, arrival) if isinstance(self.fn, Layer) else call.compile()

    def _recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        """Completes `arguments` from an earlier choice and returns its launch, or None if there is none.

        `form` tells which arguments were passed by position and which by name.
        """
        return self.fn._recall(arguments, form)


def innermost(kernel: Any) -> Any:
    return kernel._kernel if isinstance(kernel, Layer) else kernel


def resolve(kernel: Any, call: Call, choose: Choose) -> Call:
    """Takes a call through all the layers, and asks `choose` at each Autotuner."""
    for layer in kernel._layers if isinstance(kernel, Layer) else ():
        call = layer._step(call, choose)
    return call


class Heuristics(Layer, triton.runtime.Heuristics):
    """Computes arguments from the others."""

    def __init__(self, fn: Any, values: Mapping[str, Callable[[Arguments], Any]]) -> None:
        super().__init__(fn)
        for name, function in values.items():
            if not callable(function):
                raise TypeError(f"the heuristic for {name} must be a function of the arguments, not {function!r}")
        if isinstance(fn, Heuristics) and fn.values == dict(values):
            raise TypeError(f"the same @heuristics is applied twice to {self.__name__}")
        self.values: dict[str, Callable[[Arguments], Any]] = dict(values)

    def _step(self, call: Call, choose: Choose | None = None) -> Call:
        arguments, supplied = call.arguments, dict(call.supplied)
        for name, function in self.values.items():
            arguments[name] = supplied[name] = function(arguments)
        return Call(call.kernel, call.grid, call.given, call.defaults, supplied, call.hooks)

    def _choose(self, call: Call, arrival: Arrival) -> tuple[Call, bool]:
        return super()._choose(self._step(call), Arrival(arrival.positional, (*arrival.heuristics, self)))

    def _compile(self, call: Call, arrival: Arrival) -> Any:
        return super()._compile(self._step(call), arrival)

    def _recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        self._supply(arguments)
        return self.fn._recall(arguments, form)

    def _supply(self, arguments: Arguments) -> None:
        for name, function in self.values.items():
            arguments[name] = function(arguments)

    def _trace(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = {**self._defaults, **{self.arg_names[place]: args[place] for place in range(len(args))}, **kwargs}
        for name, function in self.values.items():
            arguments[name] = kwargs[name] = function(arguments)
        return self.fn[grid](*args, **kwargs)


def heuristics(values: Mapping[str, Callable[[Arguments], Any]]) -> Callable[[Any], Heuristics]:
    """Supplies each named argument from a function of the arguments so far, as `triton.heuristics` does."""
    return lambda fn: Heuristics(fn, values)
