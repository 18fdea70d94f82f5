"""One call of a Triton kernel, on its way through the layers."""

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy

from kgen import modes
from kgen.autotune import compat
from kgen.autotune.compat import Grid, Launcher
from kgen.autotune.miscompiles import refuse_if_miscompiled
from kgen.autotune.source import with_helpers

Arguments = dict[str, Any]
Hook = Callable[[Arguments], None]

# The interpreter keeps the running program in globals.
_interpreter_lock = threading.RLock()


@dataclass(frozen=True)
class Call:
    kernel: Any
    """The `@triton.jit` function."""
    grid: Any
    given: Arguments
    """By the caller."""
    defaults: Arguments
    supplied: Arguments = field(default_factory=dict)
    """By the layers so far."""
    hooks: tuple[Hook, ...] = ()

    @classmethod
    def bind(cls, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Arguments) -> "Call":
        names = kernel.arg_names
        if len(args) > len(names):
            raise TypeError(f"{kernel.__name__} takes {len(names)} arguments, and was given {len(args)}")
        given = dict(zip(names, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise TypeError(f"{kernel.__name__} was given {', '.join(sorted(twice))} twice")
        return cls(kernel, grid, given | kwargs, _signature_defaults(kernel.fn))

    @property
    def arguments(self) -> Arguments:
        """Parameters and compile options such as `num_warps`, by name."""
        return self.defaults | self.given | self.supplied

    def compile(self) -> Any:
        """The compiled kernel, from Triton's caches if they have it. None in the interpreter."""
        return None if compat.INTERPRETING else self._run_compiled(None, self.arguments)

    def load(self) -> Launcher | None:
        """Compiles and loads for the current GPU, and raises if the kernel cannot run there."""
        if (binary := self.compile()) is None:
            return None
        refuse_if_miscompiled(binary)
        return Launcher(binary, flatten=True)

    def launch(self) -> Any:
        """Launches through Triton."""
        arguments = self.arguments
        for hook in self.hooks:
            hook(arguments)
        grid = evaluate_grid(self.grid, arguments)
        if not compat.INTERPRETING:
            return self._run_compiled(grid, arguments)
        with _interpreter_lock, numpy.errstate(all="ignore"):  # a GPU makes inf and NaN without remark
            return self.kernel.run(grid=grid, warmup=False, **arguments)

    def _run_compiled(self, grid: Grid | None, arguments: Arguments) -> Any:
        compat.settle_hash(self.kernel, with_helpers)
        if modes.current() != "strict":
            return compat.run_kernel(self.kernel, grid, arguments)
        with compat.instead_of_compiling(self._refuse_to_compile):
            return compat.run_kernel(self.kernel, grid, arguments)

    def _refuse_to_compile(self) -> None:
        raise modes.NotTunedError(
            f"{self.kernel.__name__} is not in Triton's cache as this call needs it, and the mode is strict: run "
            "`kgen warmup`, or for a kernel of your own, run this program once with KGEN_MODE=frozen"
        )

    def substitute(self, swap: Callable[[Any], Any]) -> "Call":
        """The same call with each value passed through `swap`, inside tuples and descriptors too."""
        return replace(self, given=_swap_all(self.given, swap), supplied=_swap_all(self.supplied, swap))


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


def _swap_all(arguments: Mapping[str, Any], swap: Callable[[Any], Any]) -> Arguments:
    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(visit, value))
        return compat.with_base(value, swap(value.base)) if compat.is_descriptor(value) else swap(value)

    return {name: visit(value) for name, value in arguments.items()}
