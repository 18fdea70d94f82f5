"""One call of a Triton kernel, on its way through the layers."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import triton

from kgen.primitives.cluster import is_in_clusters
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache
from kgen.runtime.compat import Arguments, Grid
from kgen.runtime.compiler import run_kernel
from kgen.runtime.device import device_of, gpu_to_watch, made_current
from kgen.runtime.interpreter import interpret
from kgen.runtime.launcher import Launcher
from kgen.runtime.miscompiles import refuse_if_miscompiled
from kgen.runtime.signature import NoSignature
from kgen.runtime.specialisation import specialisation

Hook = Callable[[Arguments], None]


class Call(NamedTuple):
    kernel: Any
    """The `@triton.jit` function."""
    grid: Any
    given: Arguments
    """By the caller."""
    defaults: Arguments
    supplied: Arguments
    """By the layers so far."""
    hooks: tuple[Hook, ...] = ()

    @classmethod
    def bind(cls, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Arguments) -> "Call":
        if args:
            names = kernel.arg_names
            if len(args) > len(names):
                raise TypeError(f"{kernel.__name__} takes {len(names)} arguments, and was given {len(args)}")
            given = dict(zip(names, args, strict=False))
            if twice := given.keys() & kwargs.keys():
                raise TypeError(f"{kernel.__name__} was given {', '.join(sorted(twice))} twice")
            kwargs = given | kwargs
        return cls(kernel, grid, kwargs, _signature_defaults(kernel.fn), {})

    @property
    def arguments(self) -> Arguments:
        """Parameters and compile options such as `num_warps`, by name."""
        return {**self.defaults, **self.given, **self.supplied}

    def compile(self) -> Any:
        """The compiled kernel, from Triton's caches if they have it. None in the interpreter."""
        return None if compat.INTERPRETING else run_kernel(self.kernel, None, self.arguments)

    def load(self) -> Launcher | None:
        """Compiles and loads for the current GPU, and raises if the kernel cannot run there."""
        if compat.INTERPRETING:
            return None
        key = _key(self.kernel, arguments := self.arguments)
        if launcher := _recalled(key):
            refuse_if_miscompiled(launcher.binary)
            return launcher
        if (binary := run_kernel(self.kernel, None, arguments)) is None:
            return None
        refuse_if_miscompiled(binary)
        return _remembered(key, self.kernel, Launcher.of(binary))

    def launch(self) -> Any:
        """Returns the binary, as Triton does."""
        kernel, arguments = self.kernel, self.arguments
        for hook in self.hooks:
            hook(arguments)
        grid = evaluate_grid(self.grid, arguments)
        if compat.INTERPRETING:
            return interpret(kernel, grid, arguments)
        key = _key(kernel, arguments)
        if launcher := _recalled(key) or (self.load() if is_in_clusters(kernel) else None):
            launcher(grid, [arguments[name] for name in kernel.arg_names])
            return launcher.binary
        if (binary := run_kernel(kernel, grid, arguments)) is not None:
            _remembered(key, kernel, Launcher.of(binary))
        return binary

    def substitute(self, swap: Callable[[Any], Any]) -> "Call":
        """The same call with each value passed through `swap`, inside tuples and descriptors too."""
        return self._replace(given=swap_all(self.given, swap), supplied=swap_all(self.supplied, swap))


# Asking Triton for a binary that it has takes several times as long as launching it.
_launchers: BoundedCache[tuple[Launcher, list[tuple[dict[str, Any], str, Any]]]] = BoundedCache()


def _key(kernel: Any, arguments: Arguments, knobs: Any = triton.knobs) -> Hashable | None:
    """None if Triton must see each call. For AMD's GPUs it specialises on more than kgen knows of."""
    if compat.must_see_each_call(kernel) or compat.is_rocm():
        return None
    settings = compat.active_driver().get_current_device(), knobs.runtime.debug, knobs.compilation.instrumentation_mode
    try:
        return id(kernel), kernel.hash, settings, specialisation(kernel, arguments)
    except NoSignature:
        return None


def _recalled(key: Hashable | None) -> Launcher | None:
    launcher, constants = _launchers.get(key) or (None, ())
    for scope, name, value in constants:
        if scope.get(name) is not value:  # then Triton refuses to launch
            return None
    return launcher


def _remembered(key: Any, kernel: Any, launcher: Launcher) -> Launcher:
    if key is not None:
        constants = [(scope, name, scope.get(name)) for (name, _), (_, scope) in kernel.used_global_vals.items()]
        # The kernel has a hash by now. The binary refers to the kernel, whose id is therefore not used again.
        _launchers.remember((key[0], kernel.hash, *key[2:]), (launcher, constants))
    return launcher


class _Known(NamedTuple):
    """What a launch has shown. It is one value, so that another thread sees all of it or none."""

    learnt_under: tuple[Any, ...]
    launcher: Launcher | None
    values_of: Callable[[Any], Any]
    constants: list[tuple[dict[str, Any], str, Any]]


class Relaunch:
    """Launches calls that all have the specialisation of the one that it is made from, without looking at them."""

    def __init__(self, call: Call) -> None:
        self._kernel, self._hooks = call.kernel, call.hooks
        self._gpu = gpu_to_watch(device_of(call.arguments.values()))
        self._known = _Known((), None, itemgetter(0), [])

    def launch(self, grid: Any, arguments: Arguments, knobs: Any = triton.knobs) -> Any:
        kernel, (learnt_under, launcher, values_of, constants) = self._kernel, self._known
        settings = knobs.runtime.debug, knobs.compilation.instrumentation_mode
        if (
            launcher is not None
            and learnt_under == (kernel.hash, settings)
            and not compat.must_see_each_call(kernel)
            and (self._gpu is None or self._gpu == compat.current_device())
        ):
            for scope, name, value in constants:
                if scope.get(name) is not value:
                    break
            else:
                launcher(evaluate_grid(grid, arguments), values_of(arguments))
                return launcher.binary
        with made_current(device := device_of(arguments.values())):
            binary = Call(kernel, grid, arguments, {}, {}, self._hooks).launch()
            # A hook may change the arguments, and so the binary.
            if not (self._hooks or compat.INTERPRETING) and self._gpu in (None, device.index):
                self._learn(arguments, settings)
        return binary

    def _learn(self, arguments: Arguments, settings: Hashable) -> None:
        kernel, names = self._kernel, self._kernel.arg_names
        if found := _launchers.get(_key(kernel, arguments)):
            values_of = itemgetter(*names) if len(names) > 1 else lambda given: [given[name] for name in names]
            self._known = _Known((kernel.hash, settings), found[0], values_of, found[1])


def evaluate_grid(grid: Any, arguments: Arguments) -> Grid:
    sizes = grid(arguments) if callable(grid) else grid
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a grid has one to three sizes, not {sizes}")
    padded = [*sizes, 1, 1]
    return padded[0], padded[1], padded[2]


@cache
def _signature_defaults(function: Callable[..., Any]) -> Arguments:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def swap_all(arguments: Mapping[Any, Any], swap: Callable[[Any], Any]) -> dict[Any, Any]:
    return {name: _swapped(value, swap) for name, value in arguments.items()}


def _swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
    """As a closure that calls itself it would be a cycle, and keep a call's tensors until the next collection."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_swapped(one, swap) for one in value])
    return compat.changed_descriptor(value, base=swap(value.base)) if compat.is_descriptor(value) else swap(value)
