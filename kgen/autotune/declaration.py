"""The parts that an operator is declared with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from kgen.autotune.buffer import Buffer
from kgen.dtypes import short_name


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What one call asks for. Subclass it to carry what the variants need to launch."""

    dtype: torch.dtype
    sizes: Mapping[str, int]
    """The sizes that change the winner. Each is rounded up to a power of two."""
    outputs: Sequence[Buffer]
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
    """Decorated kernels, or a function that gives them for a problem."""
    launch: Callable[..., None]
    """`launch(problem, *kernels)` launches them as `kernel[grid](...)`, on the problem's Buffers.

    It runs when a signature is first seen, and its launches are replayed after that. Each returns its arguments,
    with those that the layers supplied, for the next to use. A Buffer that is no input or output is a workspace.
    """
    _: KW_ONLY
    supports: Callable[[Any], bool] = lambda problem: True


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
