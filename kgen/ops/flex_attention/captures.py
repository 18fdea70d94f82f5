"""The tensors and numbers that a user's functions capture, as arguments of an operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.autotune import Definition
from kgen.fusion.ir.nodes import constant
from kgen.fusion.scores.formula import Formula, parsed
from kgen.fusion.scores.tracing import ScoreFunctions

# An operator has a fixed number of arguments.
SLOTS = tuple(f"captured_{place}" for place in range(16))


def gathered(functions: ScoreFunctions, function: Any, query: Tensor) -> Any:
    """The function's formula as text, and its tensors, floats and integers. None if Dynamo cannot follow it."""
    if function is None:
        return None, (), (), ()
    if torch.compiler.is_dynamo_compiling():
        from kgen.fusion.scores._dynamo import traced_in_graph  # importing Dynamo takes a second

        if (found := traced_in_graph(functions, function, query)) is None:
            return None
    else:
        found = functions.traced(function, query)
    (text, _, tensors, floats), values = found
    return text, values[:tensors], values[tensors : tensors + floats], values[tensors + floats : -1]


class Closure(NamedTuple):
    formula: Formula
    tensors: tuple[Any, ...]
    floats: tuple[float, ...]
    integers: tuple[int, ...]

    @property
    def values(self) -> tuple[Any, ...]:
        return *self.tensors, *self.floats, *self.integers


class Slots(Definition):
    __annotations__ = dict.fromkeys(SLOTS, Tensor | None)

    @property
    def captured(self) -> tuple[Any, ...]:
        return tuple([tensor for name in SLOTS if (tensor := getattr(self, name)) is not None])

    def closures(self: Any) -> list[Closure | None]:
        """Of the score_mod and of the mask_mod."""
        rest, found = [self.captured, tuple(self.floats), tuple(self.integers)], list[Closure | None]()
        for text in self.score_mod, self.mask_mod:
            if text is None:
                found.append(None)
                continue
            formula = parsed(text)
            counts = len(formula.tensors), formula.floats, len(formula.numbers) - formula.floats
            found.append(Closure(formula, *(values[:count] for values, count in zip(rest, counts, strict=True))))
            rest = [values[count:] for values, count in zip(rest, counts, strict=True)]
        return found

    def differentiable(self) -> tuple[int, ...]:
        """The places of the tensors on which the score depends smoothly."""
        if (score := self.closures()[0]) is None:
            return ()
        loaded = {node.value for node in score.formula.gradients(constant(1)) if node.op == "load"}
        return tuple(place for place, one in enumerate(score.formula.tensors) if one.name in loaded)
