"""`enable`, `disable` and `report`."""

import importlib.util
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import torch

from kgen.autotune import compat
from kgen.integrations.overrides import OVERRIDES
from kgen.integrations.routing import Route, Router
from kgen.ops.arguments import choice, flag

FUNCTIONS = {override.function: override.function for override in OVERRIDES}
FUNCTIONS["scaled_dot_product_attention"] = "attention"


class Report(list[Route]):
    def __str__(self) -> str:
        lines = [
            f"{route.operator} -> {route.side}, {route.calls:,} call{'s' * (route.calls != 1)}: {route.reason}"
            + f"\n    {route.bucket}" * bool(route.bucket)
            for route in self
        ]
        return "\n".join(lines) or "kgen has seen no call"


class _Setting(NamedTuple):
    functions: frozenset[str]
    router: Router


class _Switch:
    """What is installed in the dispatcher, which all threads share."""

    def __init__(self) -> None:
        self.last = Router(force=False)
        self._setting: _Setting | None = None
        self._library: torch.library.Library | None = None
        self._lock = threading.Lock()

    def set(self, setting: _Setting | None) -> _Setting | None:
        """Returns the setting before."""
        with self._lock:
            if self._library is not None:
                compat.unregister(self._library)
            before, self._setting, self._library = self._setting, setting, None
            if setting is not None:
                self.last, self._library = setting.router, _installed(setting)
            for override in OVERRIDES:
                compat.forget_dispatch(override.aten_op)
            return before


class _Restorer(AbstractContextManager[None]):
    def __init__(self, before: _Setting | None) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        _SWITCH.set(self._before)


_SWITCH = _Switch()


def enable(only: Iterable[str] | None = None, *, force: bool = False) -> AbstractContextManager[None]:
    """Sends torch's softmax, log_softmax, logsumexp, cross_entropy, rms_norm and attention to kgen, on every thread.

    It takes effect at once. As a context manager it ends with the block. It also lets Hugging Face models take
    `attn_implementation="kgen"`.

    Args:
        only: Some of those names.
        force: Take every call that kgen supports. Otherwise a bucket on which torch measures faster stays with torch.
    """
    names = FUNCTIONS if only is None else [only] if isinstance(only, str) else only
    functions = frozenset(choice("each name in `only`", name, FUNCTIONS) for name in names)
    setting = _Setting(functions, Router(flag("force", force)))
    if "attention" in functions and importlib.util.find_spec("transformers"):
        from kgen.integrations import huggingface

        huggingface.register()
    return _Restorer(_SWITCH.set(setting))


def disable() -> None:
    """Gives torch its own kernels back."""
    _SWITCH.set(None)


def report() -> Sequence[Route]:
    """What went to kgen and what stayed with torch, and why, since the latest `enable`. Print it, or read its rows."""
    return Report(replace(route) for route in list(_SWITCH.last.routes.values()))


def _installed(setting: _Setting) -> torch.library.Library:
    library, backend = torch.library.Library("aten", "IMPL"), "CPU" if compat.INTERPRETING else "CUDA"
    if backend == "CUDA" and not torch.backends.cuda.is_built():
        return library
    for override in OVERRIDES:
        if override.function in setting.functions:
            keys = [backend, f"Autograd{backend}"][: 1 + (override.composite is not None)]
            # Both are looked up first: a kernel for the backend changes what its autograd key resolves to.
            for key, torchs in [(key, torch.library.get_kernel(override.aten_op, key)) for key in keys]:
                with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                    library.impl(override.aten_op, setting.router.kernel(override, torchs), key, with_keyset=True)
    return library
