"""Small facts about torch, Triton and transformers that take their private names, or differ between versions."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
import triton
from torch.autograd import forward_ad
from triton.runtime import driver, interpreter
from triton.runtime.jit import JITFunction

INTERPRETING: bool = triton.knobs.runtime.interpret
KERNEL_TYPES = (JITFunction, interpreter.InterpretedFunction)
# As they were before `kgen.autotune.install()`.
TritonsAutotuner, TritonsHeuristics = triton.runtime.Autotuner, triton.runtime.Heuristics
ROCM_REFUSAL = "kgen's operators need an NVIDIA GPU, and this torch is built for AMD's ROCm"

# These are called on every launch, where torch's Python wrappers around them would show.
deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
jit_tracing: Callable[[], bool] = torch._C._is_tracing
below_autograd = torch._C._AutoDispatchBelowAutograd

F = TypeVar("F", bound=Callable[..., Any])
Grid = tuple[int, int, int]
Arguments = dict[str, Any]

_driver_lock = threading.Lock()


def active_driver() -> Any:
    """Triton makes it on first use, and two threads that did so together would each get types of their own."""
    if driver._active is None:
        with _driver_lock:
            return driver.active
    return driver._active


_benchmarker: ContextVar[Any] = ContextVar("benchmarker", default=None)


@contextmanager
def lent_benchmarker(benchmarker: Callable[..., Any]) -> Iterator[None]:
    """In the block, this thread gets it from the driver's `get_benchmarker()`."""
    if "get_benchmarker" not in vars(active := active_driver()):
        tritons = active.get_benchmarker
        active.get_benchmarker = lambda: _benchmarker.get() or tritons()
    token = _benchmarker.set(benchmarker)
    try:
        yield
    finally:
        _benchmarker.reset(token)


def must_see_each_call(kernel: Any) -> bool:
    """Whether a program has given this `@triton.jit` function a hook, or a `run` of its own."""
    kind = type(kernel)
    is_overridden = kind not in KERNEL_TYPES and kind.run is not JITFunction.run
    return bool(kernel.pre_run_hooks) or "run" in kernel.__dict__ or is_overridden


def is_rocm() -> bool:
    return torch.version.hip is not None


def is_profiled(runtime: Any = triton.knobs.runtime) -> bool:
    """If so, launches must go through Triton. A profiler adds its hook to a chain, or assigns a plain function."""
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    try:
        return bool(enter.calls or leave.calls)
    except AttributeError:
        return any(getattr(hook, "calls", hook) for hook in (enter, leave))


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


def constant_to_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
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


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, less the Python around it, which serves only `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def current_device() -> int:
    return torch._C._cuda_getDevice()


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """To be called with `device` current."""
    if device.type == "cuda":
        # Inductor's allocator, which skips the dispatcher.
        return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def is_descriptor(value: Any) -> bool:
    """A TMA descriptor made on the host, of Triton's class or of Gluon's."""
    return type(value).__name__ == "TensorDescriptor"


def changed_descriptor(descriptor: Any, **fields: Any) -> Any:
    """A copy with these fields changed, without the constructor's checks."""
    copied = object.__new__(type(descriptor))
    copied.__dict__ = descriptor.__dict__ | fields
    return copied


def size_hint(number: Any) -> Any:
    """What a number that a compiler keeps symbolic is in the call that it traces."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


_AUTOCAST_AS = {
    "cross_entropy": "nll_loss",
    "linalg_norm": "norm",
    "normalize": "norm",
    "softmin": "softmax",
    "square": "pow",
}


def autocast_widens(function: str, device: str) -> bool:
    """Whether autocast runs this torch function in float32, if it is no matrix product."""
    function = _AUTOCAST_AS.get(function, function)
    if function in ("addcmul", "addcdiv", "atan2"):  # autocast only makes their arguments alike
        return False
    overloads = getattr(torch.ops.aten, function).overloads() if hasattr(torch.ops.aten, function) else ()
    names = [f"aten::{function}.{overload}".removesuffix(".default") for overload in overloads]
    key = f"Autocast{device.upper()}"
    return any(
        torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        for name in names
    )


def outside_of_modes() -> AbstractContextManager[Any]:
    """Torch calls in the block are seen by no compiler, profiler or fake tensor mode."""
    return torch.utils._python_dispatch._disable_current_modes()


def function_mode_stack() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    """Leaves a TorchFunctionMode for the block, as torch does while the mode handles a call."""
    with (
        torch.overrides._pop_mode_temporarily()
        if torch.overrides._get_current_function_mode() is mode
        else nullcontext()
    ):
        yield


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """For a model's `forward` or `generate`, by the name that this version of transformers has for it."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}
