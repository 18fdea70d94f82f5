"""What the decorators share."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakSet

import triton
from torch.compiler import is_dynamo_compiling

from kgen.autotune.tuner.candidates import Choose
from kgen.runtime.call import Arguments, Call
from kgen.runtime.compat import KERNEL_TYPES, TritonsAutotuner, never_compiled
from kgen.runtime.device import device_of, made_current

Launch = Callable[[Any, Arguments], Any]
"""Takes a grid and all the arguments."""
Chosen = tuple[Call, Sequence[Any] | None]
"""A call as it leaves the innermost layer, and each Autotuner's pick. None if the same call may end otherwise."""

# The steps of Triton's tuning. A tuner that has its own needs Triton's `run`, which calls them.
TRITONS_STEPS = ("_bench", "prune_configs", "check_disk_cache")

live_layers: WeakSet[Any] = WeakSet()


class Arrival(NamedTuple):
    """How a call reached a layer."""

    positional: int | None = None
    """How many arguments were passed by position. None counts all."""
    heuristics: tuple[Any, ...] = ()
    """The layers that it has been through."""
    evaluated: Arguments | None = None
    """What the heuristics above the first Autotuner have given for it already. One may count its calls."""

    def form(self, call: Call) -> Hashable:
        """Which arguments were passed by position, and which by name."""
        return self.positional, *list(call.given)[self.positional :]


class Layer:
    """A decorator over `@triton.jit`, over another layer, or over a library's own decorator.

    The outermost does the work of all. Where one below has a `run` of its own, each calls the next, as Triton's do.
    """

    outermost_only = False

    def __init__(self, fn: Any) -> None:
        decorator = type(self).__name__
        if isinstance(fn, Layer) and fn.outermost_only:
            if type(fn) is type(self):
                raise TypeError(f"@libentry() is applied twice to {fn.__name__}")
            raise TypeError(f"@libentry() must be the outermost decorator of {fn.__name__}, but {decorator} is over it")
        if not hasattr(fn, "run"):
            name = getattr(fn, "__name__", repr(fn))
            raise TypeError(f"{decorator} needs a Triton kernel, and {name} is a plain function: add @triton.jit below")
        self.fn = fn
        self._kernel: Any = innermost(fn)
        self.__name__: str = getattr(self._kernel, "__name__", decorator)
        self.arg_names: list[str] = getattr(fn, "arg_names", [])
        self._defaults: Arguments = {}
        if isinstance(self._kernel, KERNEL_TYPES):
            self.__doc__ = self._kernel.fn.__doc__
            self._defaults = Call.bind(self._kernel, None, (), {}).defaults

    def _link(self) -> None:
        """Ends a constructor. It finds the layers below, and starts with nothing remembered."""
        below = self.fn if isinstance(self.fn, Layer) else None
        self._layers: list[Layer] = [self, *(below._layers if below else ())]
        self._autotuners: list[Any] = [layer for layer in self._layers if isinstance(layer, TritonsAutotuner)]
        # What the `run` below each layer must be.
        self._runs: list[tuple[Layer, Any]] = [(self, MethodType(Layer.run, below)), *below._runs] if below else []
        live_layers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _REMEMBERED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link()

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if is_dynamo_compiling():
            return partial(self._trace, grid)
        if type(self).run is Layer.run and "run" not in self.__dict__:
            return partial(self._launch, grid)
        return partial(self.run, grid=grid, warmup=False)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"a kernel is launched with a grid: {self.__name__}[grid](...)")

    def run(self, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> Any:
        """With `warmup`, it tunes and compiles, and does not launch on these arguments."""
        if not warmup:
            return (self._trace if is_dynamo_compiling() else self._launch)(grid, *args, **kwargs)
        if not self._is_transparent():
            return self._pass_on("run", args, kwargs | {"grid": grid, "warmup": True})
        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            return self._choose(call, Arrival(len(args)))[0].compile()

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Compiles every config and times none. A dtype may stand for a positional tensor."""
        args = tuple(map(triton.MockTensor.wrap_dtype, args))
        if not self._is_transparent():
            return self._pass_on("warmup", args, kwargs | {"grid": grid})
        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            return self._compile(call, Arrival(len(args)))

    @never_compiled
    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_transparent():
            return self._pass_on("run", args, kwargs | {"grid": grid, "warmup": False})
        arguments = self._defaults.copy()
        arguments.update(zip(self.arg_names, args), **kwargs)  # noqa: B905 (a keyword would slow zip down)
        if launch := self._recall(arguments, (len(args), *kwargs)):
            return launch(grid, arguments)
        call = Call.bind(self._kernel, grid, args, kwargs)
        with made_current(device_of(call.given.values())):
            return self._choose(call, Arrival(len(args), (), arguments))[0].launch()

    def _is_transparent(self) -> bool:
        """Whether only kgen's layers lie between this one and the kernel. A library may wrap a `run` at any time."""
        for layer, run in self._runs:
            if layer.fn.run != run:
                return False
        for tuner in self._autotuners:
            if tuner._overrides_a_step or not tuner.__dict__.keys().isdisjoint(TRITONS_STEPS):
                return False
        return self._layers[-1].fn is self._kernel and isinstance(self._kernel, KERNEL_TYPES)

    def _pass_on(self, method: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Does this layer's part alone, and calls that method of the next."""
        return getattr(self.fn, method)(*args, **kwargs)

    def _trace(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What Dynamo follows, until it meets an Autotuner or a kernel, which it knows by their classes."""
        return self.fn[grid](*args, **kwargs)

    def _step(self, call: Call, choose: Choose) -> Call:
        """The call as it leaves this layer."""
        return call

    def _choose(self, call: Call, arrival: Arrival) -> Chosen:
        """The first Autotuner on the way chooses for itself and for all inside it."""
        return self.fn._choose(call, arrival) if isinstance(self.fn, Layer) else (call, ())

    def _compile(self, call: Call, arrival: Arrival) -> Any:
        return self.fn._compile(call, arrival) if isinstance(self.fn, Layer) else call.compile()

    def _recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        """Completes `arguments` from an earlier choice and returns its launch, or None with only heuristics run."""
        return self.fn._recall(arguments, form) if isinstance(self.fn, Layer) else None


# What `_link` makes, here and in the subclasses. A copy gets its own.
_REMEMBERED = {"_layers", "_autotuners", "_runs", "_selector", "_decisions", "_launches", "_replays", "_log"}


def innermost(kernel: Any) -> Any:
    """The `@triton.jit` function under any decorators. Anything else is its own innermost."""
    inner = kernel
    while not isinstance(inner, KERNEL_TYPES):
        if (inner := getattr(inner, "fn", None)) is None:
            return kernel
    return inner


def resolve(kernel: Any, call: Call, choose: Choose) -> Call:
    """Takes a call through all the layers, and asks `choose` at each Autotuner."""
    if isinstance(kernel, Layer) and kernel._layers[-1].fn is not call.kernel:
        raise TypeError(f"in an operator, {kernel.__name__} may have no decorators but those of kgen.autotune")
    for layer in kernel._layers if isinstance(kernel, Layer) else ():
        call = layer._step(call, choose)
    return call
