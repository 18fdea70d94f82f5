"""Spares a model the wait at the start of its forward pass, where transformers looks for packed documents.

It reads the positions back from the GPU, even those that the model has just counted itself. The GPU then has nothing
queued, and a narrow model's layers cannot keep it busy.
"""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from kgen.integrations.patching.methods import Left, call, methods_of, tree_of


def are_counted_by(model: torch.nn.Module) -> bool:
    with suppress(Left, KeyError):
        return any(map(_is_count, ast.walk(tree_of(methods_of(type(model))["forward"]))))
    return False


def _is_count(node: ast.AST) -> bool:
    """`position_ids = torch.arange(length) + first`."""
    match node:
        case ast.Assign([ast.Name("position_ids")], ast.BinOp(ast.Call(function, [_], keywords), ast.Add())):
            return ast.unparse(function) == "torch.arange" and all(one.arg == "device" for one in keywords)
    return False


class Marker(ast.NodeTransformer):
    def __init__(self, helper: Callable[[Any], str]) -> None:
        self._helper = helper

    def visit_Assign(self, node: Any) -> Any:
        if _is_count(node):
            _install()
            node.value = ast.copy_location(call(self._helper(_counted), node.value.left, node.value.right), node.value)
        return node


def _counted(count: Tensor, first: Any) -> Tensor:
    positions = count + first
    if type(first) is int and not torch.compiler.is_compiling() and positions.dtype == torch.int64:
        vars(positions)["_kgen_counted"] = True
    return positions


def _counts_up(positions: Tensor) -> bool:
    """Whether it is a view of counted positions that keeps their steps, and nothing has been written to them since."""
    is_counted = hasattr(positions._base, "_kgen_counted") and positions.dtype == torch.int64
    return is_counted and not positions.is_inference() and positions._version == 0 and positions.stride(-1) == 1


@cache
def _install() -> None:
    if (find := getattr(masking_utils, "find_packed_sequence_indices", None)) is None:
        return

    @wraps(find)
    def find_unless_counted(position_ids: Tensor) -> Tensor | None:
        return None if not torch.compiler.is_compiling() and _counts_up(position_ids) else find(position_ids)

    masking_utils.find_packed_sequence_indices = find_unless_counted
