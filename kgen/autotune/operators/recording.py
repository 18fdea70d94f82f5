"""What wrappers and operators share: notes of the calls that a wrapper makes, and keys by which a graph calls them."""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakValueDictionary


class Noted(NamedTuple):
    prepared: Any
    args: Sequence[Any]
    result: Any


class Reached(BaseException):
    """Ends a dry run at its first operator call. It is no Exception, which a wrapper might catch."""

    def __init__(self, operator: Any, arguments: Sequence[Any]) -> None:
        self.operator, self.arguments = operator, arguments


DRY: list[Noted] = []
current: ContextVar[list[Noted] | None] = ContextVar("recording", default=None)
"""Where to note calls, or DRY to make none."""


def is_dry() -> bool:
    return current.get() is DRY


functions: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()
_numbers = itertools.count()


def key_for(name: str, function: Callable[..., Any]) -> str:
    """Dynamo's graph can hold this key, but not the function."""
    functions[key := f"{name} {next(_numbers)}"] = function
    return key
