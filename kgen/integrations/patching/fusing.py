"""Runs a region with `kgen.fuse`, which traces the children's own `forward`."""

import random
import re
from collections.abc import Callable, Sized
from functools import cache
from typing import Any

import torch
from torch.compiler import is_compiling

from kgen.fusion.fused import fuse
from kgen.fusion.reference import evaluated
from kgen.fusion.tracing.tracer import trace
from kgen.integrations.patching.methods import Left, is_intercepted
from kgen.integrations.patching.probing import agree, of_all_magnitudes, probing, twin_of
from kgen.integrations.patching.regions import Region
from kgen.runtime import compat

_ACTIVATIONS = "transformers.activations", "torch.nn.modules.activation"


def part_of(name: str, child: Any) -> str:
    """What a module's attribute looks like, or "". Whether it can be fused shows when it is compared."""
    is_module = isinstance(child, torch.nn.Module)
    if not callable(child) or isinstance(child, torch.jit.ScriptModule):
        return ""
    if is_module and any(one.ndim > 1 and one.shape[0] > 1 for one in child.parameters()):
        return ""
    if is_module and "norm" in type(child).__name__.lower():
        return "norm"
    is_activation = type(child).__module__ in _ACTIVATIONS or re.search(r"(^|_)act(ivation)?(_|\d|$)", name)
    return "activation" if is_activation and not isinstance(child, torch.nn.Identity | torch.nn.Dropout) else ""


def is_left_to_torch() -> bool:
    """A compiler fuses the plain code itself, and kgen's kernels refuse torch's other transforms."""
    return is_compiling() or compat.in_func_transform() or compat.in_forward_mode_ad() or torch.jit.is_tracing()


def _plain(source: str) -> Callable[..., Any]:
    """The source has only names that `regions` made up."""
    exec(source, scope := {"__name__": "patched"})
    return scope["region"]  # type: ignore[return-value]


@cache
def runner(name: str, source: str, children: int) -> Callable[..., Any]:
    plain = _plain(source)
    fused, refused = fuse(plain, name=re.sub(r"\W", "_", f"patch_{name}", flags=re.ASCII)), set[Any]()

    def run(*args: Any) -> Any:
        if is_left_to_torch() or (refused and _kinds(args) in refused):
            return plain(*args)
        for child in args[:children]:
            if isinstance(child, torch.nn.Module) and is_intercepted(child):
                return plain(*args)
        try:
            return fused(*args)
        except (NotImplementedError, TypeError, ValueError):  # such as float64, or a child that has been replaced
            refused.add(_kinds(args))
        return plain(*args)

    return run


def _kinds(args: Any) -> tuple[Any, ...]:
    return tuple([(type(one), one.dtype, one.ndim, one.device) if torch.is_tensor(one) else _kind(one) for one in args])


def _kind(value: Any) -> Any:
    """A child that is refused must not take others of its class with it."""
    return id(value) if callable(value) else type(value)


def _state(modules: list[torch.nn.Module]) -> Any:
    values = [value for module in modules for one in module.modules() for value in vars(one).values()]
    return random.getstate(), [
        (value, len(value) if isinstance(value, Sized) else 0) for value in values if not torch.is_tensor(value)
    ]


def compare(region: Region, module: torch.nn.Module) -> None:
    """The traced maths against the region itself. The tuner then holds each kernel to those maths."""
    with probing():
        children = [twin_of(getattr(module, name)) for name in region.children]
        modules = [one for one in children if isinstance(one, torch.nn.Module)]
        weights = [weight for one in modules for weight in one.parameters()]
        widths = [one.shape[-1] for one in weights if one.numel() > 1]
        widths += [size for one in modules for size in getattr(one, "normalized_shape", ())[-1:]]
        operands = [of_all_magnitudes(2, 7, next(iter(widths), 48)) for _ in range(region.operands)]
        plain, args = _plain(region.source), (*children, *operands)
        before = _state(modules)
        plain(*args)
        if _state(modules) != before:
            raise Left("it changes its attributes or draws random numbers, which a kernel would not")
        traced: Any = trace(plain, args, {})

        def fused() -> Any:
            return evaluated(traced.graph.text, *traced.read(plain, args, {}))

        if not agree(lambda: plain(*args), fused, [*operands, *weights]):
            raise Left("kgen.fuse gives other results than its forward")
