"""Traces a `score_mod` or a `mask_mod`.

A captured tensor starts as a load whose indices are its own axes. Elementwise maths carries those along, and indexing
puts the index in an axis's place. So `(a + b).exp()[i]` loads one element of each.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.fusion.ir.graph import is_name
from kgen.fusion.ir.nodes import Node, apply, constant, in_order, rewritten, where
from kgen.fusion.scores.formula import POSITIONS, SCORE, Formula, TensorInput, is_plain
from kgen.fusion.tracing.axes import Axis, Dims, must_be_units, roots
from kgen.fusion.tracing.errors import Refusal, unsupported
from kgen.fusion.tracing.program import Number, fixed
from kgen.fusion.tracing.symbols import Storage, Symbol, node_of, symbol
from kgen.fusion.tracing.tracer import Tracer, with_units_found
from kgen.fusion.tracing.traces import Traces

MOST_FUNCTIONS = 256


class ScoreTrace(NamedTuple):
    text: str
    read: Callable[..., tuple[Any, ...] | None]
    """From the function and `(query,)` to the captured tensors, then the numbers, and last the query."""
    tensors: int
    floats: int


class ScoreTracer(Tracer):
    def __init__(self, units: Any, role: str) -> None:
        super().__init__(units, is_builtin=False)
        self._role, self._axes = role, dict[Node, Axis]()

    def _arguments(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        self._name = getattr(getattr(function, "func", function), "__name__", "").strip("_")
        self._reader.read(args[0], "args[0]", "query")  # which gives the device
        nodes = (SCORE, *POSITIONS) if self._role == "score_mod" else POSITIONS
        return [symbol(self, node, (), torch.float32 if node is SCORE else torch.int64) for node in nodes], {}

    def _tensor(self, value: Tensor, variable: str, label: str) -> Symbol:
        tensor = super()._tensor(value, variable, label)
        indices = tuple(
            Node("axis", (), "int", axis.members[0]) if axis else constant(0, "int") for axis in tensor.dims
        )
        self._axes |= {index: axis for index, axis in zip(indices, tensor.dims, strict=True) if axis}
        tensor.memory.node = Node("load", indices, tensor.node.kind, tensor.node.value)
        return tensor

    def note_reduction(self, dims: Dims, axes: Sequence[Axis]) -> None:
        raise Refusal("it reduces a captured tensor; do that outside the function")

    def _apply(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name == "__getitem__":
            return self._indexed(*args)
        if name == "index" and len(args) == 2:  # torch.ops.aten.index
            return self._indexed(args[0], tuple(slice(None) if one is None else one for one in args[1]))
        if name in ("__rpow__", "pow") and len(args) == 2:
            base, exponent = args[::-1] if name == "__rpow__" else args
            if isinstance(exponent, Symbol) and exponent.node.kind == "int" and type(base) is int and base == 2:
                return _two_to_the(exponent)
        if shift := re.fullmatch("(?:__|bitwise_)(l|r)(?:eft_|ight_)?shift(?:__)?", name):
            if isinstance(args[1], Symbol) or args[0].declared.is_floating_point:
                raise Refusal("it shifts an integer by a number, and not by a tensor")
            return args[0] * 2 ** args[1] if shift[1] == "l" else args[0] // 2 ** args[1]
        return super()._apply(name, args, kwargs)

    def _indexed(self, tensor: Symbol, key: Any) -> Symbol:
        keys = [*key] if isinstance(key, tuple) else [key]
        if (spare := len(tensor.dims) - sum(one is not None and one is not ... for one in keys)) < 0:
            raise IndexError(f"too many indices for a tensor of {len(tensor.dims)} dimensions")
        remaining, dims, picked = [*tensor.dims], list[Axis | None](), dict[Axis, Node]()
        for one in keys:
            if one is None:
                dims.append(None)
            elif one is ...:
                dims += [remaining.pop(0) for _ in range(spare)]
            elif isinstance(one, slice) and one == slice(None):
                dims.append(remaining.pop(0))
            else:
                index, axis = self._index(one), remaining.pop(0)
                picked |= {axis.root: index} if axis else {}

        def rule(old: Node, node: Node) -> Node:
            return picked.get(self._axes[node].root, node) if node.op == "axis" else node

        memory = Storage(rewritten([tensor.node], rule)[tensor.node], is_writable=False)
        return symbol(self, memory, (*dims, *remaining), tensor.declared)

    def _index(self, key: Any) -> Node:
        if isinstance(key, Symbol):
            must_be_units(key.dims)
            is_integer = key.node.kind == "int" and key.declared != torch.uint8 and not roots(key.dims)
        else:
            is_integer = isinstance(key, int | Number) and not isinstance(key, bool | float)
        if not is_integer:
            raise Refusal("each index must be one integer, or `:`; slice outside the function")
        return node_of(self, key, "int")

    def _finished(self, result: Any) -> Any:
        is_score = self._role == "score_mod"
        if isinstance(result, Symbol):
            must_be_units(result.dims)
        if roots(result.dims) if isinstance(result, Symbol) else not isinstance(result, int | float):
            raise unsupported(f"returning {result!r}", f"a {self._role} returns one value", self._shapes[-1].line)
        if not is_score and not (result.declared == torch.bool if isinstance(result, Symbol) else type(result) is bool):
            raise TypeError(f"a mask_mod must return a boolean, not {getattr(result, 'declared', type(result))}")
        node = node_of(self, result if is_score else fixed(result), "float" if is_score else "bool")
        node = _poisoned(node) if is_score else node

        nodes = in_order([node])
        loaded = {one.value for one in nodes if one.op == "load"}
        tensors = {
            variable: TensorInput(name, one.declared, len(one.dims))
            for name, (_, variable, one) in self._tensors.items()
            if name in loaded
        }
        used = (pair for pair in self._numbers.items() if pair[1].node in nodes)
        numbers = dict(sorted(used, key=lambda pair: pair[1].node.kind))
        name = self._name if is_name(self._name) and self._name != "lambda" else self._role
        formula = Formula(name, (*tensors.values(),), (*numbers.values(),), node, self._names)
        self._reader.check_writes(returned := [*tensors, *numbers, "args[0]"])
        return ScoreTrace(formula.text, self._program.function(returned), len(tensors), formula.floats)


def _two_to_the(exponent: Any) -> Any:
    """As in ALiBi's slopes. Each bit of the exponent gives a factor."""
    power = ((exponent >= 0) & (exponent < 64)).long()
    for bit in range(6):
        power = torch.where(exponent & (1 << bit) != 0, power * 2 ** (1 << bit), power)
    return power.to(exponent.dtype)


def _poisoned(score: Node) -> Node:
    """A float from outside its tensor is NaN. An integer cannot be, so the score is."""
    loads = (one for one in in_order([score]) if one.op == "load" and one.kind != "float")
    checks = [Node("is_inside", one.args, "bool", one.value) for one in loads if not all(map(is_plain, one.args))]
    return where(reduce(lambda a, b: apply("and", a, b), checks), score, nan) if checks else score


class ScoreFunctions:
    """The traces of all functions in one role. Closures of the same code share theirs."""

    def __init__(self, role: str) -> None:
        self.role, self._traces = role, dict[Any, Traces]()

    def traced(self, function: Any, query: Tensor) -> tuple[ScoreTrace, Sequence[Any]]:
        inner = getattr(function, "func", function)
        if (traces := self._traces.get(code := getattr(inner, "__code__", type(inner)))) is None:
            if len(self._traces) >= MOST_FUNCTIONS:
                self._traces.clear()
            traces = self._traces[code] = Traces(self.role, self._trace)
        return traces.holding(function, (query,), {})

    def _trace(self, *call: Any) -> ScoreTrace:
        try:
            return with_units_found(lambda units: ScoreTracer(units, self.role).run(*call))
        except (NotImplementedError, ValueError, IndexError, RuntimeError) as error:
            if not str(error).startswith("kgen.fuse "):
                raise
            raise type(error)(str(error).replace("kgen.fuse", f"kgen.flex_attention's {self.role}", 1)) from None


SCORE_MODS, MASK_MODS = ScoreFunctions("score_mod"), ScoreFunctions("mask_mod")
