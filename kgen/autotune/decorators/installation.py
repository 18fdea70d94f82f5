"""Puts kgen's decorators where libraries look for Triton's."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import triton
from triton import Config

from kgen.autotune.decorators.autotuner import Autotuner, autotune
from kgen.autotune.decorators.heuristics import heuristics
from kgen.runtime.compat import TritonsAutotuner
from kgen.runtime.compiler import start_hashing

_replaced: dict[tuple[ModuleType, str], Any] = {}


def install() -> None:
    """Makes `triton.autotune`, `triton.heuristics` and Triton's `Autotuner` kgen's.

    Call it before you import a library: a kernel keeps the decorators that it was defined with.
    """
    if _replaced:
        return
    start_hashing()  # while the library is imported
    ours = {"autotune": autotune, "heuristics": heuristics, "Autotuner": _stand_in()}
    for module in triton, triton.runtime, triton.runtime.autotuner:
        for name in ours.keys() & vars(module).keys():
            _replaced[module, name] = getattr(module, name)
            setattr(module, name, ours[name])


def uninstall() -> None:
    """Undoes `install`, for the kernels that are defined from now on."""
    while _replaced:
        (module, name), theirs = _replaced.popitem()
        setattr(module, name, theirs)


class _StandIn(type):
    """torch knows a tuned kernel by Triton's class, so the stand-in claims the instances of that too."""

    def __instancecheck__(cls, value: Any) -> bool:
        return super().__instancecheck__(value) or (cls.__base__ is Autotuner and isinstance(value, TritonsAutotuner))


def _stand_in() -> type:
    """A new class each time, since libraries patch it."""

    class InstalledAutotuner(Autotuner, metaclass=_StandIn):
        """kgen's Autotuner with the constructor of Triton's."""

        _is_lenient = True

        def __init__(
            self,
            fn: Any,
            arg_names: Sequence[str],
            configs: Sequence[Config],
            key: Sequence[str],
            reset_to_zero: Sequence[str] | None,
            restore_value: Sequence[str] | None,
            pre_hook: Callable[..., Any] | None = None,
            post_hook: Callable[..., Any] | None = None,
            prune_configs_by: Mapping[str, Any] | None = None,
            warmup: float | None = None,
            rep: float | None = None,
            use_cuda_graph: bool = False,
            do_bench: Callable[..., Any] | None = None,
            cache_results: bool = False,
        ) -> None:
            hooks = reset_to_zero, restore_value, pre_hook, post_hook
            super().__init__(fn, configs, key, prune_configs_by, *hooks, do_bench=do_bench)
            self.arg_names = list(arg_names)
            self.num_warmups, self.num_reps, self.use_cuda_graph = warmup, rep, use_cuda_graph
            self.cache_results |= bool(cache_results)

    return InstalledAutotuner
