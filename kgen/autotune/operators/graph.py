"""Lets Dynamo put a call into its graph whole. What traces that graph later finds the operator's torch.library op."""

from collections.abc import Callable
from typing import Any

import torch

from kgen.runtime.compat import KERNEL_TYPES


def in_graph(key: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    # From torch 2.14, Dynamo refuses to ask whether a tensor is a Generator.
    others = [value for value in (*args, *kwargs.values()) if not isinstance(value, torch.Tensor)]
    if any(isinstance(value, (torch.Generator, *KERNEL_TYPES)) for value in others):
        return torch.compiler.disable(function)(*args, **kwargs)  # no graph can hold one
    from kgen.autotune.operators._dynamo import call  # importing Dynamo takes a second

    return call(key, *args, **kwargs)
