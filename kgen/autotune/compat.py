"""Every private name of Triton and torch that kgen uses, and every fact about their versions.

A private fast path is taken only on versions where it has run on a GPU.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import triton
from torch.autograd import forward_ad
from triton.runtime import driver, interpreter
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITFunction

from kgen.autotune.threads import submit

_C_LAUNCHER_HAS_RUN = triton.__version__.startswith("3.6.")
GLUON_HAS_RUN = triton.__version__.startswith("3.6.")
_RAW_ALLOCATOR_HAS_RUN = torch.__version__.startswith("2.11.")

INTERPRETING: bool = triton.knobs.runtime.interpret
INTERPRETED_PROCESSORS = 3
KERNEL_TYPES = (JITFunction, interpreter.InterpretedFunction)

# These are called on every launch, where torch's Python wrappers around them would show.
deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
below_autograd = torch._C._AutoDispatchBelowAutograd

ROCM_REFUSAL = "kgen's operators need an NVIDIA GPU, and this torch is built for AMD's ROCm"

F = TypeVar("F", bound=Callable[..., Any])
Grid = tuple[int, int, int]


def is_rocm() -> bool:
    return torch.version.hip is not None


def is_profiled(runtime: Any = triton.knobs.runtime) -> bool:
    """If so, launches must go through Triton. A profiler adds its hook to a chain, or assigns a plain function."""
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


def is_tracing() -> bool:
    """By `torch.jit.trace` or `make_fx`, neither of which would see a launch."""
    return torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def never_compiled(function: F) -> F:
    """After a graph break, Dynamo compiles each function that is called. This one and its callees are left alone.

    `torch.compiler.disable` would import Dynamo, which takes a second, and would add to the cost of every launch.
    """
    with suppress(AttributeError, TypeError):  # without these names a graph break is only slower
        frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unregister(library: torch.library.Library) -> None:
    """At once, and not when it is collected."""
    library._destroy()


def forget_dispatch(op: Any) -> None:
    """Tracing remembers which key had a kernel. If that is gone, a later trace would drop the op's gradient."""
    op._dispatch_cache.clear()


def is_batched(value: Any) -> bool:
    """As the gradients of `torch.autograd.grad(is_grads_batched=True)` are, or those under `torch.vmap`."""
    kinds = torch._C._functorch
    return isinstance(value, torch.Tensor) and (kinds.is_legacy_batchedtensor(value) or kinds.is_batchedtensor(value))


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def settle_hash(kernel: Any, with_helpers: Callable[[list[Any]], list[Any]]) -> None:
    """Gives a kernel the same hash in every process, so that it is found in Triton's disk cache.

    Triton 3.6 takes a helper's constexpr globals into its caller's hash only if that helper was hashed before.
    """
    if kernel.hash is None:
        for function in with_helpers([kernel]):
            _ = function.cache_key


# Triton 3.8 unloads a binary that nothing refers to, though a plan or a CUDA graph may still hold its handle.
_binaries: set[Any] = set()


def run_kernel(kernel: Any, grid: Grid | None, arguments: dict[str, Any]) -> Any:
    """Compiles if need be, launches if there is a grid, and returns the binary."""
    # Triton remembers its keys in a dict, where the constexprs 1, 1.0 and True are equal and so share a binary.
    types = [type(arguments.get(kernel.arg_names[index])) for index in kernel.constexprs]
    if vars(kernel).setdefault("_kgen_constexpr_types", types) != types:
        kernel._kgen_constexpr_types = types
        for _, keys, *_ in list(kernel.device_caches.values()):
            keys.clear()
    _binaries.add(binary := kernel.run(grid=grid, warmup=grid is None, **arguments))
    return binary


_instead_of_compiling: ContextVar[Callable[[], None] | None] = ContextVar("instead_of_compiling", default=None)


@contextmanager
def instead_of_compiling(refuse: Callable[[], None]) -> Iterator[None]:
    """Calls `refuse` when this thread finds a kernel in neither of Triton's caches."""
    _guard_compiler()
    token = _instead_of_compiling.set(refuse)
    try:
        yield
    finally:
        _instead_of_compiling.reset(token)


@cache
def _guard_compiler() -> None:
    """Triton's hooks come before its disk cache is asked, or after compiling. `make_ir` is the first step between."""
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    def guarded(make_ir: Callable[..., Any]) -> Callable[..., Any]:
        def refuse_or_make_ir(*args: Any, **kwargs: Any) -> Any:
            if refuse := _instead_of_compiling.get():
                refuse()
            return make_ir(*args, **kwargs)

        return refuse_or_make_ir

    for source in ASTSource, GluonASTSource:
        source.make_ir = guarded(source.make_ir)


class Launcher:
    """A compiled kernel, loaded on the current GPU. It is run as `run(*grid, stream(), *handles, *arrange(values))`.

    `values` has one for every parameter, constexprs too, and a pointer may be a tensor or an address.
    `flatten` is for those who arrange once and run often: Triton 3.6's C launcher takes a microsecond to unpack tuples.
    """

    def __init__(self, binary: Any, *, flatten: bool = False) -> None:
        self.binary, self._types = binary, tuple(binary.src.signature.values())
        self._flat = flatten and _C_LAUNCHER_HAS_RUN and any(isinstance(kind, tuple) for kind in self._types)
        if self._flat:
            binary = _with_flat_launcher(binary)
        # `binary.run` alone would take another thread's half-done load for done, and a failed one too.
        binary._init_handles()
        run, active = binary.run, driver.active
        if isinstance(run, partial):
            run()  # Triton's stub, which raises what went wrong
        flags: tuple[Any, ...] = ()
        if _C_LAUNCHER_HAS_RUN and hasattr(run, "launch") and not (run.global_scratch_size or run.profile_scratch_size):
            run, flags = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)
        self.run = run
        self.stream = partial(active.get_current_stream, active.get_current_device())
        self.handles = (binary.function, *flags, binary.packed_metadata, None, None, None)

    def arrange(self, values: Sequence[Any]) -> Sequence[Any]:
        return _run_time_leaves(self._types, values) if self._flat else values

    def __call__(self, grid: Grid, values: Sequence[Any]) -> None:
        if is_profiled():
            self.binary[grid](*values)
        else:
            self.run(*grid, self.stream(), *self.handles, *self.arrange(values))


def _run_time_leaves(types: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    leaves = []
    for kind, value in zip(types, values, strict=True):
        if type(kind) is not str:
            leaves += _run_time_leaves(kind, value)
        elif kind != "constexpr":
            leaves.append(value)
    return leaves


def _with_flat_launcher(binary: Any) -> Any:
    """The same machine code, whose parameters are these leaves anyway, under a signature that has no tuples."""
    if not hasattr(binary, "_kgen_flat"):
        types, flat = tuple(binary.src.signature.values()), copy.copy(binary)
        flat.src = SimpleNamespace(signature=dict(enumerate(_run_time_leaves(types, types))))
        flat.module = flat.function = flat._run = None
        binary._kgen_flat = flat
    return binary._kgen_flat


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """To be called with `device` current."""
    if _RAW_ALLOCATOR_HAS_RUN and device.type == "cuda":
        # Inductor's allocator, which skips the dispatcher.
        return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


@cache
def start_triton() -> list[Future[Any]]:
    """Triton's first use hashes its library and builds a C module. This does both in the background, and once."""
    pool = ThreadPoolExecutor(2, "kgen-start")
    steps = [] if INTERPRETING else [submit(pool, triton_key), submit(pool, lambda: driver.active)]
    pool.shutdown(wait=False)
    return steps


def wait_for_triton() -> None:
    wait(start_triton())  # a step that failed will fail again, where it is needed


def current_target() -> Any:
    return driver.active.get_current_target()


def capability() -> int:
    """Of the current GPU, as is `processor_count`: 90 for an H100."""
    return 0 if INTERPRETING else _chip(driver.active, driver.active.get_current_device())[0]


def processor_count() -> int:
    return INTERPRETED_PROCESSORS if INTERPRETING else _chip(driver.active, driver.active.get_current_device())[1]


@cache
def _chip(active: Any, index: int) -> tuple[int, int]:
    return active.get_current_target().arch, active.utils.get_device_properties(index)["multiprocessor_count"]


def is_descriptor(value: Any) -> bool:
    """A TMA descriptor made on the host, of Triton's class or of Gluon's."""
    return type(value).__name__ == "TensorDescriptor"


def with_base(descriptor: Any, base: Any) -> Any:
    """A copy for another tensor of the same layout, without the constructor's checks."""
    copied = object.__new__(type(descriptor))
    copied.__dict__ = descriptor.__dict__ | {"base": base}
    return copied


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


def _mend_interpreter_loops() -> None:
    """Triton 3.6's interpreter takes `int()` of a one-element array for a loop's bound, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _mend_interpreter_conditions() -> None:
    """The interpreter gives a scalar comparison its operands' type. Broadcast, that is a mask which 3.9 refuses."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_bools(builder: Any, kind: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, triton.language.int1)
        return splat(builder, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_keeping_bools


if INTERPRETING:
    _mend_interpreter_conditions()
    if triton.__version__.startswith(("3.6.", "3.7.")):
        _mend_interpreter_loops()
