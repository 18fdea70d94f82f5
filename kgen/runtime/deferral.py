"""Puts off building Triton's launcher, for which Triton 3.6 runs the C compiler on each kernel's signature."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from kgen.runtime.compat import active_driver

_deferring: ContextVar[bool] = ContextVar("deferring", default=False)


@contextmanager
def deferring_tritons_launcher() -> Iterator[None]:
    """A binary that this thread loads in the block gets its launcher when that is first used."""
    driver = active_driver()
    if getattr(driver.launcher_cls, "func", None) is not _make_launcher:
        driver.launcher_cls = partial(_make_launcher, driver.launcher_cls)
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def _make_launcher(launcher_cls: Callable[..., Any], *args: Any) -> Any:
    return _Deferred(partial(launcher_cls, *args)) if _deferring.get() else launcher_cls(*args)


class _Deferred:
    def __init__(self, build: Callable[[], Any]) -> None:
        self._launcher = cache(build)

    def __call__(self, *args: Any) -> Any:
        return self._launcher()(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_launcher")(), name)
