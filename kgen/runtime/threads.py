"""Background threads."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def submit(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Future[T]:
    """Also for a server's threads, after its main thread has returned."""
    try:
        return pool.submit(function, *args)
    except RuntimeError:  # Python shuts every pool when the main thread ends
        done: Future[T] = Future()
        done.set_result(function(*args))
        return done


def end_with_parent() -> None:
    """For a child process. A parent that is killed cannot stop it, and it may be stuck, holding a GPU."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
