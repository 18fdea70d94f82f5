"""What the decorators share, and the simplest of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from triton import Config

from kgen.autotune.call import Arguments, Call
from kgen.autotune.compat import KERNEL_TYPES
from kgen.autotune.device import device_of, made_current

Choose = Callable[[Sequence[Config]], Config]
"""Answers an Autotuner's question: which of these configs?"""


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

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self._launch, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"a kernel is launched with a grid: {self.__name__}[grid](...)")

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            return self._resolve(call, None)[0].launch()

    @abstractmethod
    def _resolve(self, call: Call, choose: Choose | None) -> tuple[Call, bool]:
        """The call as it leaves the innermost layer, and whether the same call would always end so.

        With no `choose`, the first Autotuner on the way answers for itself and for all inside it.
        """


def innermost(kernel: Any) -> Any:
    return kernel._kernel if isinstance(kernel, Layer) else kernel


def resolve(kernel: Any, call: Call, choose: Choose | None) -> tuple[Call, bool]:
    return kernel._resolve(call, choose) if isinstance(kernel, Layer) else (call, True)


class Heuristics(Layer):
    """Computes arguments from the others."""

    def __init__(self, fn: Any, values: Mapping[str, Callable[[Arguments], Any]]) -> None:
        super().__init__(fn)
        for name, function in values.items():
            if not callable(function):
                raise TypeError(f"the heuristic for {name} must be a function of the arguments, not {function!r}")
        if isinstance(fn, Heuristics) and fn.values == dict(values):
            raise TypeError(f"the same @heuristics is applied twice to {self.__name__}")
        self.values: dict[str, Callable[[Arguments], Any]] = dict(values)

    def _resolve(self, call: Call, choose: Choose | None) -> tuple[Call, bool]:
        arguments, supplied = call.arguments, dict(call.supplied)
        for name, function in self.values.items():
            arguments[name] = supplied[name] = function(arguments)
        return resolve(self.fn, replace(call, supplied=supplied), choose)


def heuristics(values: Mapping[str, Callable[[Arguments], Any]]) -> Callable[[Any], Heuristics]:
    """Supplies each named argument from a function of the arguments so far, as `triton.heuristics` does."""
    return lambda fn: Heuristics(fn, values)
