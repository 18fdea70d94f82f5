"""Imported only while Dynamo traces; see `calling.in_graph`."""

from typing import Any

import torch

import kgen


@torch.compiler.allow_in_graph
def call(function: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(kgen, function)(*args, **kwargs)
