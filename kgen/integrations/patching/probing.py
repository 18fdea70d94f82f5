"""Compares a replacement with the original: on the CPU, in float32, with small random weights."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kgen.integrations.patching.methods import Left

TOLERANCE = 1e-3
LARGEST_WEIGHT = 1 << 16


@contextmanager
def probing() -> Iterator[None]:
    """It leaves the program's random numbers alone, and turns any error into a reason."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        # Activation checkpointing counts what is saved, and would not find these the second time.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Left:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise Left(cause if "kgen.fuse" in cause else f"kgen could not compare it: {cause}") from error


def drawn(*shape: int, scale: Any = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float32) * scale).requires_grad_()


def of_all_magnitudes(*shape: int) -> Tensor:
    """The small rows show an epsilon, and the large ones a cap."""
    return drawn(*shape, scale=torch.logspace(-3, 3, shape[-2], dtype=torch.float32)[:, None])


def twin_of(module: Any, *, with_children: bool = True) -> Any:
    """Its settings, with no hooks. Its small weights are drawn anew, since the real ones may be sharded or all ones."""
    if not isinstance(module, torch.nn.Module):
        return module

    def redrawn(tensor: Any) -> Any:
        if tensor is None or tensor.numel() > LARGEST_WEIGHT:
            return None
        return drawn(*tensor.shape) if tensor.is_floating_point() else tensor.to("cpu", copy=True)

    def own(value: Any) -> Any:
        """So that a `forward` which keeps statistics cannot change the module's."""
        if isinstance(value, Tensor):
            return redrawn(value)
        return copy.copy(value) if isinstance(value, list | dict | set | deque) else value

    twin = object.__new__(type(module))
    vars(twin).update({name: own(one) for name, one in vars(module).items()})
    vars(twin).update(vars(torch.nn.Module()), training=module.training)
    vars(twin).pop("forward", None)
    twin._parameters.update({name: redrawn(one) for name, one in module._parameters.items()})
    twin._buffers.update({name: redrawn(one) for name, one in module._buffers.items()})
    twin._modules.update({name: twin_of(one) if with_children else None for name, one in module._modules.items()})
    return twin


def agree(original: Callable[[], Any], replacement: Callable[[], Any], leaves: Sequence[Tensor]) -> bool:
    """In their results, row by row, and in the gradients of the `leaves`."""
    results = [[one for one in _listed(run()) if one is not None] for run in (original, replacement)]
    if [one.shape for one in results[0]] != [one.shape for one in results[1]]:
        return False
    seeds = [torch.randn_like(one) for one in results[0]]
    grads = [torch.autograd.grad(own, leaves, seeds, materialize_grads=True) for own in results]
    rows = zip(*([one.reshape(-1, *one.shape[-1:]) for one in own] for own in results), strict=True)
    wholes = zip(*([one.flatten() for one in own] for own in grads), strict=True)
    return all(_is_close(wanted, found) for wanted, found in (*rows, *wholes))


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _is_close(wanted: Tensor, found: Tensor) -> bool:
    return bool(((found - wanted).abs().amax(-1) <= TOLERANCE * wanted.abs().amax(-1) + 1e-12).all())
