"""The table of torch's functions that can be traced. Each entry has torch's own parameter names."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""By a name that serves `torch.NAME`, the method, and those of `torch.nn.functional`, `special` and `linalg`."""


def traces(*names: str) -> Callable[[F], F]:
    """By default under the function's own name, less a leading underscore."""

    def register(function: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names or [function.__name__.removeprefix("_")], function))
        return function

    return register
