"""Computes a formula in torch."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kgen.fusion.ir.nodes import Node
from kgen.fusion.ir.operations import OPERATIONS
from kgen.fusion.scores.formula import POSITIONS, SCORE, Formula


class Evaluation:
    def __init__(self, formula: Formula, captured: Sequence[Any], positions: Sequence[Tensor], score: Tensor) -> None:
        """`captured` has the tensors and then the numbers. Floats take the dtype of `score`."""
        self._formula, self._score = formula, score
        self._captured = dict(zip(formula.captured, captured, strict=True))
        self.known: dict[Node, Tensor] = {SCORE: score, **dict(zip(POSITIONS, positions, strict=True))}

    def __getitem__(self, node: Node) -> Tensor:
        if node not in self.known:
            self.known[node] = self._computed(node, *(self[arg] for arg in node.args)).to(self._dtype_of(node))
        return self.known[node]

    def place(self, load: Node) -> tuple[Tensor, Tensor]:
        """The element's number in its flattened tensor, and whether it lies inside. If not, the number is 0."""
        number, checks = self._score.new_zeros((), dtype=torch.int64), [self._score.new_ones((), dtype=torch.bool)]
        for index, size in zip(map(self.__getitem__, load.args), self._captured[load.value].shape, strict=True):
            number = number * size + index.where(index >= 0, index + size)
            checks.append((index >= -size) & (index < size))
        is_inside = reduce(torch.logical_and, checks)
        return number.where(is_inside, 0), is_inside

    def _dtype_of(self, node: Node) -> torch.dtype:
        if node.kind != "float":
            return torch.int64 if node.kind == "int" else torch.bool
        # In float64 a bucket's edge would fall elsewhere than the user's own float32 puts it.
        return torch.float32 if node in self._formula.before_steps else self._score.dtype

    def _computed(self, node: Node, *args: Tensor) -> Tensor:
        match node.op:
            case "constant" | "input":
                value = node.value if node.op == "constant" else self._captured[node.value]
                wide = torch.float64 if node.kind == "float" else self._dtype_of(node)
                return self._score.new_full([1] * self._score.ndim, value, dtype=wide)
            case "is_inside":
                return self.place(node)[1]
            case "load":
                (number, is_inside), tensor = self.place(node), self._captured[node.value]
                values = tensor.to(self._dtype_of(node)).flatten() if tensor.numel() else self._score.new_zeros(1)
                return values[number[None]][0].masked_fill(~is_inside, math.nan if node.kind == "float" else 0)
        extra = [self._dtype_of(node)] if node.op == "to_float" else [node.value] if node.value else []
        return OPERATIONS[node.op].torch(*args, *extra)
