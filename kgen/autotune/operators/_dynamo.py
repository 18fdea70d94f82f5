"""Imported only while Dynamo traces; see graph.py."""

from typing import Any

import torch

from kgen.autotune.operators.recording import functions


@torch.compiler.allow_in_graph
def call(key: str, /, *args: Any, **kwargs: Any) -> Any:
    return functions[key](*args, **kwargs)
