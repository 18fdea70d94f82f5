"""Background work that a server's threads can still do after its main thread has returned."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def submit(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Future[T]:
    try:
        return pool.submit(function, *args)
    except RuntimeError:  # Python shuts every pool when the main thread ends
        done: Future[T] = Future()
        done.set_result(function(*args))
        return done
