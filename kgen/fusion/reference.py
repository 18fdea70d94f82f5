"""A graph in torch: the reference, which also serves CPU tensors and empty ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.fusion.ir.evaluation import evaluate
from kgen.fusion.ir.graph import parsed
from kgen.fusion.problem import outputs_of
from kgen.runtime.device import device_of


def evaluated(text: str, *values: Any) -> list[Tensor]:
    graph = parsed(text)
    with torch.autocast(device_of(values).type.replace("meta", "cpu"), enabled=False):
        return [out.to(one.dtype) for one, out in zip(graph.outputs, evaluate(graph, values), strict=True)]


def allocated(text: str, *values: Any) -> list[Tensor]:
    first = next(value for value in values if isinstance(value, Tensor))
    return [
        first.new_empty_strided(one.shape, one.stride(), dtype=one.dtype) for one in outputs_of(parsed(text), values)
    ]


def in_torch(*args: Any) -> Any:
    return packed([out.copy_(value) for out, value in zip(allocated(*args), evaluated(*args), strict=True)])


def packed(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
