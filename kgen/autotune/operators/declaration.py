"""The parts that an operator is declared with."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.tuner.accuracy import Expectation
from kgen.dtypes import short_name
from kgen.runtime.buffer import Buffer


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What one call asks for. Subclass it to carry what the variants need to launch."""

    dtype: torch.dtype
    sizes: Mapping[str, int]
    """The sizes that change the winner. Each is rounded up to a power of two."""
    outputs: Sequence[Buffer] = ()
    """A Definition may leave them out, and its variants still find them here."""
    output_names: Sequence[str] = field(default=(), init=False, repr=False)
    layout: str = ""
    """All else that changes the kernel or the winner. It is compared exactly."""

    def bucket(self, size: str) -> int:
        """The named size, rounded. Configs should depend on this, since a winner serves its whole bucket."""
        return 1 << max(self.sizes[size] - 1, 0).bit_length()


@dataclass(frozen=True)
class Variant:
    """One algorithm for an operator."""

    name: str
    kernels: Sequence[Any] | Callable[[Any], Sequence[Any]]
    """Decorated kernels and any torch functions to call between them, or a function that gives them for a problem."""
    launch: Callable[..., None]
    """`launch(problem, *kernels)` launches them as `kernel[grid](...)`, on the problem's Buffers.

    It runs when a signature is first seen, and its launches are replayed after that. Each returns its arguments,
    with those that the layers supplied, for the next to use. A Buffer that is no input or output is a workspace.
    A torch function is called without a grid, and writes into Buffers: `matmul(a, b, out=workspace)`.
    """
    _: KW_ONLY
    supports: Callable[[Any], bool] = lambda problem: True
    renamed: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The new name of each config key that had another, so that old records still serve as hints."""


@dataclass(frozen=True)
class Workload:
    """An input for `kgen tune` and `kgen bench`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int = -1
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments for the operator's `arguments`."""

    def __str__(self) -> str:
        options = {"dim": self.dim, **self.options} if self.dim != -1 else self.options
        words = [name if value is True else f"{name}={value}".replace(" ", "") for name, value in options.items()]
        return " ".join([short_name(self.dtype), "x".join(map(str, self.shape)), *words])


Part = tuple[Sequence[Any], Sequence[Tensor]]
"""Arguments small enough for the reference, and the pieces of the outputs that they should give."""


class Declaration:
    """What the tuner knows of an operator. Its functions take the call's arguments by position."""

    name: str
    describe: Callable[..., Problem]
    variants: Sequence[Variant]
    reference: Callable[..., Any]
    workloads: Sequence[Workload]
    arguments: Callable[..., Sequence[Any]]
    sample: Callable[[Sequence[Any], Sequence[Tensor]], Iterable[Part]]
    condition: Callable[..., object]
    verify: Callable[[Sequence[Any], Sequence[Tensor]], str | None]
    min_capability: tuple[int, int]

    # Only a Definition can set the rest.
    written: Sequence[int] = ()
    """The places of the arguments that it writes to."""
    edge_cases: Sequence[Workload] = ()
    compile_options: Mapping[str, Any] = {}
    nvidia_only = False
    bucket_names_strides = False
    takes_traced_sizes = False
    """Whether new shapes may be planned by formulas: see formulas.py."""
    takes_code = False
    """Its first argument says what it computes, so one bucket may have records of several kernels."""

    def code_of(self, problem: Any) -> Hashable:
        """See `Task.code`."""
        return None

    def stand_in(self, args: Sequence[Any]) -> Sequence[Any]:
        return args

    def is_empty(self, args: Sequence[Any], problem: Problem) -> bool:
        return not any(map(Buffer.numel, problem.outputs))

    def expectation(self, part: Sequence[Any]) -> Expectation:
        return Expectation(self.reference, part)

    def completed(self, stored: Sequence[Any]) -> Sequence[Any]:
        """Stored arguments, with those that the operator has gained since."""
        return stored

    def option_names(self) -> Sequence[str] | None:
        """What a workload may set. None if `arguments` takes any and passes them on."""
        return keyword_names(self.arguments)


def keyword_names(function: Callable[..., Any]) -> Sequence[str] | None:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return None if any(one.kind is one.VAR_KEYWORD for one in parameters) else [one.name for one in parameters]
