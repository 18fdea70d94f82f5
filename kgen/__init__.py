"""Triton kernels generated per dtype and tuned on your GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgen.ops import explain, log_softmax, logsumexp, softmax

__all__ = ["explain", "log_softmax", "logsumexp", "softmax"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `kgen cache` and `kgen generate` import neither torch nor Triton.
    if name not in __all__:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module("kgen.ops"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
