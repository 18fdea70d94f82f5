"""What a call may do when it finds no record."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

Mode = Literal["tune", "frozen", "strict"]
MODES: tuple[str, ...] = get_args(Mode)

epoch = 0
"""Part of every launch key. A guess lasts until it changes."""

_configured: str | None = None
_warming: ContextVar[bool] = ContextVar("warming", default=False)

side: ContextVar[str | None] = ContextVar("side", default=None)
"""Where this thread's torch calls go, "torch" or "kgen", whatever `kgen.enable` would choose."""


class NotTunedError(RuntimeError):
    """In strict mode, a call would have had to tune or compile."""


def configure(*, mode: Mode | None = None) -> None:
    """Changes the settings that are given, for every thread.

    Args:
        mode: Instead of `KGEN_MODE`. "tune" tunes on a miss, "frozen" guesses and logs it, and "strict" raises.
    """
    global _configured
    if mode is not None:
        _configured = _checked("mode", mode)
        forget_guesses()


def forget_guesses() -> None:
    global epoch
    epoch += 1


def current() -> str:
    """A mode, or "warming"."""
    if _warming.get():
        return "warming"
    return _configured or _checked("KGEN_MODE", os.environ.get("KGEN_MODE", "").strip().lower() or "tune")


@contextmanager
def warming() -> Iterator[None]:
    """This thread may compile whatever the mode, and neither times nor logs."""
    token = _warming.set(True)
    try:
        yield
    finally:
        _warming.reset(token)


@contextmanager
def taking(name: str) -> Iterator[None]:
    """Sets `side`."""
    token = side.set(name)
    try:
        yield
    finally:
        side.reset(token)


def _checked(name: str, mode: str) -> str:
    if mode not in MODES:
        raise ValueError(f"{name} must be one of {', '.join(MODES)}, not {mode!r}")
    return mode
