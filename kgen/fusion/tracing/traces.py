"""Keeps a function's traces, and finds the one that holds for a call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgen.runtime import compat, compiler
from kgen.runtime.device import default_device, goes_to_torch

MOST_TRACES = 64


class Traces:
    def __init__(self, name: str, trace: Callable[..., Any]) -> None:
        self._name, self._trace, self._known = name, trace, list[Any]()

    @compat.never_compiled
    def holding(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any]]:
        """The trace, and what its program has read."""
        for known in self._known:
            try:
                if values := known.read(function, args, kwargs):
                    return known, values
            except Exception:  # what it reads is gone; if the function needs that too, tracing will say so
                pass
        if not goes_to_torch(default_device()):
            compiler.start_triton()
        new = self._trace(function, args, kwargs)
        if not (values := new.read(function, args, kwargs)):
            raise RuntimeError(f"{self._name} branches on something that changes from one moment to the next")
        self._known = [*self._known[1 - MOST_TRACES :], new]
        return new, values
