"""Background threads, and how many may compile."""

import multiprocessing
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# How torchrun, Open MPI, MPICH and Slurm say how many ranks this machine has.
LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def compile_jobs() -> int:
    """This process's share of the cores, and at most `KGEN_COMPILE_JOBS`."""
    cores = os.sched_getaffinity(0)
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in LOCAL_RANKS)  # Slurm writes "8(x2)"
    ranks = next((int(count[0]) for count in counts if count), 1)
    shared = set(cores)
    with suppress(OSError):  # a launcher that binds each rank to its own cores has shared them out already
        shared |= os.sched_getaffinity(os.getppid())
    share = max(1, min(len(cores), len(shared) // ranks))
    cap = os.environ.get("KGEN_COMPILE_JOBS", "").strip() or str(share)
    if not cap.isdecimal() or int(cap) < 1:
        raise ValueError(f"KGEN_COMPILE_JOBS must be a whole number from 1, not {cap!r}")
    return min(share, int(cap))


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
