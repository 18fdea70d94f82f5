"""`enable`, `disable` and `report`."""

import importlib.util
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch

from kgen.integrations.overrides import OVERRIDES, Override
from kgen.integrations.routing import Route, Router
from kgen.ops.arguments import choice, flag
from kgen.runtime import compat

FUNCTIONS = {override.function: override.function for override in OVERRIDES}
FUNCTIONS["scaled_dot_product_attention"] = "attention"

F = TypeVar("F", bound=Callable[..., Any])


class Report(list[Route]):
    def __str__(self) -> str:
        lines = [
            f"{route.operator} -> {route.side}, {route.calls:,} call{'s' * (route.calls != 1)}: {route.reason}"
            + f"\n    {route.bucket}" * bool(route.bucket)
            for route in self
        ]
        return "\n".join(lines) or (compat.ROCM_REFUSAL if compat.is_rocm() else "kgen has seen no call")


class _Setting(NamedTuple):
    functions: frozenset[str]
    router: Router


@dataclass(eq=False)
class _Request:
    """One call of `enable`, or with no setting, of `disable`."""

    setting: _Setting | None
    thread: int
    is_block: bool = False
    can_end: bool = True
    """False once nothing is left that could use it as a block."""


class _Switch:
    """What is installed in the dispatcher, which all threads share. The latest request that has not ended holds."""

    def __init__(self) -> None:
        self.router = Router(force=False)
        self._requests: list[_Request] = []
        self._functions: frozenset[str] = frozenset()
        self._library: torch.library.Library | None = None
        self._lock = threading.Lock()

    def begin(self, request: _Request) -> None:
        with self._lock:
            requests = [*(other for other in self._requests if other is not request), request]
            # Of requests that stand for good, only the last in a row can ever hold again.
            pairs = zip(requests, requests[1:])  # noqa: B905, RUF007
            self._apply([*(one for one, later in pairs if one.can_end or later.can_end), request])

    def end(self, request: _Request) -> None:
        """What its own thread set within a block ends with it. Other threads' blocks go on."""
        with self._lock:
            if request in self._requests:
                at = self._requests.index(request)
                later = [one for one in self._requests[at + 1 :] if one.is_block or one.thread != request.thread]
                self._apply(self._requests[:at] + later)

    def _apply(self, requests: list[_Request]) -> None:
        self._requests, setting = requests, requests[-1].setting if requests else None
        if setting is not None:
            self.router = setting.router
        functions = frozenset() if setting is None else setting.functions
        if functions != self._functions:  # else leave the dispatcher alone: another thread may be inside it
            if self._library is not None:
                compat.unregister(self._library)
            self._functions, self._library = functions, self._install(functions)
            for override in OVERRIDES:
                compat.forget_dispatch(override.aten_op)

    def _install(self, functions: frozenset[str]) -> torch.library.Library | None:
        backend = "CPU" if compat.INTERPRETING else "CUDA"
        if not functions or compat.is_rocm() or (backend == "CUDA" and not torch.backends.cuda.is_built()):
            return None
        library = torch.library.Library("aten", "IMPL")
        for override in OVERRIDES:
            if override.function in functions:
                keys = [backend, f"Autograd{backend}"][: 1 + (override.composite is not None)]
                # Both are looked up first: a kernel for the backend changes what its autograd key resolves to.
                for key, torchs in [(key, torch.library.get_kernel(override.aten_op, key)) for key in keys]:
                    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                        library.impl(override.aten_op, self._kernel(override, torchs), key, with_keyset=True)
        return library

    def _kernel(self, override: Override, torchs: Any) -> Callable[..., Any]:
        @compat.never_compiled
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            result = self.router.try_kgen(override, args, kwargs)
            return torchs.call_boxed(keyset, *args, **kwargs) if result is None else result

        return kernel


_SWITCH = _Switch()


class Enabled(AbstractContextManager[None]):
    """What `enable` returns. kgen is on from the start, and this limits that to a block or to a function's calls."""

    def __init__(self, setting: _Setting) -> None:
        self._setting, self._request = setting, _Request(setting, threading.get_ident())
        weakref.finalize(self, setattr, self._request, "can_end", False)
        _SWITCH.begin(self._request)

    def __enter__(self) -> None:
        self._request.is_block = True
        _SWITCH.begin(self._request)

    def __exit__(self, *error: object) -> None:
        _SWITCH.end(self._request)

    def __call__(self, function: F) -> F:
        _SWITCH.end(self._request)
        if inspect.isclass(function) or inspect.isasyncgenfunction(function) or not callable(function):
            raise TypeError(f"@kgen.enable() decorates a function, a generator or a coroutine, not {function!r}")

        def call(*args: Any, **kwargs: Any) -> Any:
            with Enabled(self._setting):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with Enabled(self._setting):
                return (yield from function(*args, **kwargs))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with Enabled(self._setting):
                return await function(*args, **kwargs)

        is_generator, is_coroutine = inspect.isgeneratorfunction(function), inspect.iscoroutinefunction(function)
        return cast(F, wraps(function)(generate if is_generator else wait if is_coroutine else call))


def enable(only: Iterable[str] | None = None, *, force: bool = False) -> Enabled:
    """Sends torch's softmax, log_softmax, logsumexp, cross_entropy, rms_norm, layer_norm and attention to kgen.

    It takes effect at once, on every thread. As a context manager it ends with the block, and as a decorator it holds
    during each call. It also lets Hugging Face models take `attn_implementation="kgen"`.

    Args:
        only: Some of those names.
        force: Take every call that kgen supports. Otherwise a bucket on which torch measures faster stays with torch.
    """
    if callable(only):
        raise TypeError("as a decorator, it needs parentheses: @kgen.enable()")
    names = FUNCTIONS if only is None else [only] if isinstance(only, str) else only
    functions = frozenset(choice("each name in `only`", name, FUNCTIONS) for name in names)
    setting = _Setting(functions, Router(flag("force", force)))
    if "attention" in functions and importlib.util.find_spec("transformers"):
        from kgen.integrations import huggingface

        huggingface.register()
    return Enabled(setting)


def disable() -> None:
    """Gives torch its own kernels back."""
    _SWITCH.begin(_Request(None, threading.get_ident(), can_end=False))


def report() -> Sequence[Route]:
    """What went to kgen and what stayed with torch, and why, since the latest `enable`. Print it, or read its rows."""
    return Report(replace(route) for route in list(_SWITCH.router.routes.values()))
