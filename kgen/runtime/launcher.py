"""The one launch path. A binary is launched from C, or by Triton if it needs something that only Triton does."""

import itertools
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from triton.runtime.errors import OutOfResources

from kgen import modes
from kgen.primitives.cluster import LARGEST_CLUSTER, is_in_clusters
from kgen.runtime.compat import INTERPRETING, Grid, active_driver, is_profiled
from kgen.runtime.deferral import deferring_tritons_launcher
from kgen.runtime.signature import describe_tensors_with
from kgen.runtime.specialisation import find_kinds_with

Step = Callable[[Sequence[Any]], object]
"""Works on the slots of a call: its arguments, then its outputs, then its workspaces."""

# launcher.c's codes, by Triton's types.
_NUMBERS = {"fp32": "f", "fp64": "d", "i1": "1", "u1": "1"}
_NUMBERS |= {f"{sign}{8 * size}": str(size) for sign in "iu" for size in (1, 2, 4, 8)}
_BYTES = {"*": 8, "f": 4, "d": 8, "1": 1, "2": 2, "4": 4, "8": 8}
_PTX_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[\n]*(?:\[(\d+)\])?")
# Triton gives every kernel two last pointers, to scratch memory.
_SCRATCH_POINTERS = 2
_MOST_PARAMETERS, _MOST_BYTES = 256, 2048

_building = threading.Lock()


class Launcher:
    """A binary, loaded on the current GPU. `values` has one for every parameter of the kernel, constexprs too."""

    def __init__(self, binary: Any) -> None:
        make_native = _native_kernel(binary)
        # A warm-up leaves nothing to build later, even for a profiler, which needs Triton's launcher.
        with deferring_tritons_launcher() if make_native and modes.current() != "warming" else nullcontext():
            binary._init_handles()  # `binary.run` alone would take a failed load for done
        if isinstance(binary.run, partial):
            binary.run()  # Triton's stub, which raises what went wrong
        self.binary = binary
        self._native: Any = make_native(binary.function) if make_native else None
        self._in_clusters = is_in_clusters(binary.src.fn)
        if self._in_clusters:
            largest = self._native.use_clusters() if self._native else 1
            if largest < LARGEST_CLUSTER:  # as on a slice of a GPU
                raise OutOfResources(LARGEST_CLUSTER, largest, "programs in a cluster")

    @classmethod
    def of(cls, binary: Any) -> "Launcher":
        with vars(binary).setdefault("_kgen_loading", threading.Lock()):
            if "_kgen_launcher" not in vars(binary):
                binary._kgen_launcher = cls(binary)
        return binary._kgen_launcher

    @property
    def is_native(self) -> bool:
        return self._native is not None and (self._in_clusters or not is_profiled())

    def __call__(self, grid: Grid, values: Sequence[Any]) -> None:
        if self._native is None or (is_profiled() and not self._in_clusters):
            self.binary[grid](*values)
        else:
            self._native.bind(grid, values, None)(())

    def bind(self, grid: Grid, values: Sequence[Any], slots: dict[Any, int]) -> Step | None:
        """Packs the values once, and `slots` numbers those that stand for tensors. None if Triton must launch it."""
        return self._native.bind(grid, values, slots) if self.is_native else None


def planned(allocators: Sequence[Callable[[], Any]], steps: Sequence[Step], outputs: int) -> Callable[..., Any]:
    """A function of a call's arguments that allocates, runs the steps, and gives one output or a tuple of them."""
    module = None if INTERPRETING else c_module()
    return partial(module.run_plan if module else _run_plan, tuple(allocators), tuple(steps), outputs)


def _run_plan(allocators: Sequence[Callable[[], Any]], steps: Sequence[Step], outputs: int, args: Sequence[Any]) -> Any:
    slots = (*args, *(allocate() for allocate in allocators))
    for step in steps:
        step(slots)
    return slots[len(args)] if outputs == 1 else slots[len(args) : len(args) + outputs]


def c_module() -> ModuleType | None:
    with _building:
        return _build()


@cache
def _build() -> ModuleType | None:
    """Once for each cache folder of Triton's, with the compiler that Triton uses."""
    from triton.backends.nvidia import driver as nvidia
    from triton.runtime.build import compile_module_from_src

    if not isinstance(active_driver(), nvidia.CudaDriver):
        return None
    try:
        source = Path(__file__).with_suffix(".c").read_text()
        module = compile_module_from_src(source, "kgen_launcher", include_dirs=nvidia.include_dirs, libraries=["dl"])
    except Exception as error:
        message = f"kgen cannot build its launcher, so calls take more host time: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    describe_tensors_with(module)
    find_kinds_with(module)
    return module


def _native_kernel(binary: Any) -> Callable[[int], Any] | None:
    """Makes launcher.c's kernel from the loaded function. None if only Triton can launch the binary."""
    metadata = binary.metadata
    needs = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "instrumentation_mode")
    if metadata.num_ctas != 1 or metadata.shared > 228 << 10 or any(getattr(metadata, need, None) for need in needs):
        return None
    if (module := c_module()) is None:
        return None
    sizes: list[int] = []
    try:
        types = _types(
            tuple(binary.src.signature.values()), iter(getattr(metadata, "tensordesc_meta", ()) or ()), sizes
        )
    except LookupError:
        return None
    # The PTX has the last word, so a Triton that passes parameters in another way is left to launch them itself.
    entry = binary.asm.get("ptx", "").partition(f".entry {binary.name}(")[2].partition(")")[0]
    declared = [int(bits) // 8 * int(count or 1) for bits, count in _PTX_PARAMETER.findall(entry)]
    if (
        declared != [*sizes, *[8] * _SCRATCH_POINTERS]
        or len(declared) > _MOST_PARAMETERS
        or sum(declared) > _MOST_BYTES
    ):
        return None
    device = active_driver().get_current_device()
    stream = partial(active_driver().get_current_stream, device)
    threads, pdl = 32 * metadata.num_warps, metadata.launch_pdl
    return lambda function: module.Kernel(
        function, device, threads, metadata.shared, pdl, types, _SCRATCH_POINTERS, stream
    )


def _types(kind: Any, descriptors: Iterator[Any], sizes: list[int]) -> Any:
    """Triton's type as launcher.c takes it, or a LookupError. The bytes of each parameter are added to `sizes`."""
    if isinstance(kind, tuple):
        return tuple([_types(element, descriptors, sizes) for element in kind])
    if kind == "constexpr":
        return None
    if not kind.startswith("tensordesc<"):
        code = "*" if kind.startswith("*") else _NUMBERS[kind]
        sizes.append(_BYTES[code])
        return code
    if not (tma := next(descriptors, None)) or tma["fp4_padded"]:
        raise LookupError(kind)
    rank = len(tma["block_size"])
    sizes += itertools.chain([128], [4] * rank, [8] * rank)
    return _encoder(tma)


def _encoder(tma: Any) -> Callable[[Any], Any]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.8 has one more parameter
    return lambda descriptor: (descriptor.base, make_tensordesc_arg(descriptor, tma, *unused))
