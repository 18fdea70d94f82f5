"""Asks Triton for a kernel's binary."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from triton.runtime import driver
from triton.runtime.cache import triton_key

from kgen import modes
from kgen.runtime import launcher
from kgen.runtime.compat import INTERPRETING, Arguments, Grid, active_driver
from kgen.runtime.source import with_helpers
from kgen.runtime.threads import submit

# Triton 3.8 unloads a binary that nothing refers to, though a plan or a CUDA graph may still hold its handle.
_binaries: set[Any] = set()
_starting, _hashing = threading.Lock(), threading.Lock()
os.register_at_fork(before=_hashing.acquire, after_in_parent=_hashing.release, after_in_child=_hashing.release)


def run_kernel(kernel: Any, grid: Grid | None, arguments: Arguments) -> Any:
    """Compiles if need be and the mode allows it, launches if there is a grid, and returns the binary."""
    active_driver()
    _settle_hash(kernel)
    # Triton remembers its keys in a dict, where the constexprs 1, 1.0 and True are equal and so share a binary.
    types = [type(arguments.get(kernel.arg_names[index])) for index in kernel.constexprs]
    if vars(kernel).setdefault("_kgen_constexpr_types", types) != types:
        kernel._kgen_constexpr_types = types
        for _, keys, *_ in list(kernel.device_caches.values()):
            keys.clear()
    if modes.current() == "strict":
        with _instead_of_compiling(partial(_refuse_to_compile, kernel)):
            binary = kernel.run(grid=grid, warmup=grid is None, **arguments)
    else:
        binary = kernel.run(grid=grid, warmup=grid is None, **arguments)
    _binaries.add(binary)
    return binary


def _settle_hash(kernel: Any) -> None:
    """Gives a kernel the same hash in every process, so that it is found in Triton's disk cache.

    Triton 3.6 takes a helper's constexpr globals into its caller's hash only if that helper was hashed before.
    """
    if kernel.hash is None:
        for function in with_helpers([kernel]):
            _ = function.cache_key


def _refuse_to_compile(kernel: Any) -> None:
    raise modes.NotTunedError(
        f"{kernel.__name__} is not in Triton's cache as this call needs it, and the mode is strict: run "
        "`kgen warmup`, with --import for a decorated kernel, or run this program once with KGEN_MODE=frozen"
    )


_refusal: ContextVar[Callable[[], None] | None] = ContextVar("refusal", default=None)


@contextmanager
def _instead_of_compiling(refuse: Callable[[], None]) -> Iterator[None]:
    """Calls `refuse` when this thread finds a kernel in neither of Triton's caches."""
    _guard_compiler()
    token = _refusal.set(refuse)
    try:
        yield
    finally:
        _refusal.reset(token)


@cache
def _guard_compiler() -> None:
    """Triton's hooks come before its disk cache is asked, or after compiling. `make_ir` is the first step between."""
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    def guarded(make_ir: Callable[..., Any]) -> Callable[..., Any]:
        def refuse_or_make_ir(*args: Any, **kwargs: Any) -> Any:
            if refuse := _refusal.get():
                refuse()
            return make_ir(*args, **kwargs)

        return refuse_or_make_ir

    for source in ASTSource, GluonASTSource:
        source.make_ir = guarded(source.make_ir)


@cache
def start_hashing() -> None:
    """The part of `start_triton` that touches no GPU, so that a process may still fork or choose its devices."""
    if not INTERPRETING:
        threading.Thread(target=_hash_triton, name="kgen-start", daemon=True).start()


def _hash_triton() -> None:
    with _hashing:  # a second caller waits, and does not start over
        triton_key()


def start_triton() -> list[Future[Any]]:
    """A first launch hashes Triton's library and builds two C modules. This does so in the background, and once."""
    with _starting:
        return _start()


@cache
def _start() -> list[Future[Any]]:
    pool = ThreadPoolExecutor(3, "kgen-start")
    steps = [] if INTERPRETING else [submit(pool, step) for step in (_hash_triton, active_driver, launcher.c_module)]
    pool.shutdown(wait=False)
    return steps


def wait_for_triton() -> None:
    wait(start_triton())  # a step that failed will fail again, where it is needed


class CompileOnlyDriver:
    """Lets Triton compile for `target` in a process that never touches a GPU."""

    def __init__(self, target: Any) -> None:
        self.target, self.utils = target, self

    def activate(self) -> None:
        driver.set_active(self)

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"multiprocessor_count": 1}  # it sizes grids, and no binary depends on it
