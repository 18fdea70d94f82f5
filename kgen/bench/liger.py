"""Liger's patches of transformers, which are process-wide, confined to a block."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

# A word in the name of each one's autograd node.
PARTS = {"rotary embedding": "Rope", "norms": "RMSNorm", "gated activation": "LUMul", "loss": "FusedLinearCrossEntropy"}


@contextmanager
def patches(model_class: Any) -> Iterator[None]:
    """All the default ones. A model must be built in such a block, and run in one."""
    functions = importlib.import_module("liger_kernel.transformers")
    apply = getattr(functions, f"apply_liger_kernel_to_{model_class.config_class.model_type}")
    module = importlib.import_module(model_class.__module__)
    names, forward = dict(vars(module)), model_class.forward
    try:
        apply()
        yield
    finally:
        vars(module).update(names)
        model_class.forward = forward


def parts_behind(loss: Tensor) -> set[str]:
    """Those of Liger's `PARTS` that ran, as the loss's autograd graph shows."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    names = " ".join(name for node in seen if "Liger" in (name := node.name()))
    return {part for part, word in PARTS.items() if word in names}
