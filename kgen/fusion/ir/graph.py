"""Graph: a traced function. It names axes and not sizes, so it serves every shape.

All of its tensors lie in one space of `rank` axes. Every reduction is along the `reduced` axes, which make a *row*.
An operator gets the graph as JSON, so records and exported programs hold all that is needed to run it again.
"""

import json
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch

from kgen.fusion.ir.nodes import COLUMN, REDUCTIONS, Node, constant, in_order, kind_of, rewritten
from kgen.fusion.ir.operations import OPERATIONS

FORMAT = 1
DTYPES = {
    name: getattr(torch, name)
    for name in ("float16", "bfloat16", "float32", "bool", "uint8", "int8", "int16", "int32", "int64")
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ARITIES = {name: operation.arity for name, operation in OPERATIONS.items()}
_ARITIES |= dict.fromkeys(REDUCTIONS, 1) | {"gather": 2, "constant": 0, "input": 0, "column": 0, "length": 0}

Axes = tuple[int | None, ...]
"""One for each dimension of a tensor. None is a dimension of size 1."""


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    axes: Axes | None
    """None for a number."""

    @property
    def node(self) -> Node:
        return Node("input", (), kind_of(self.dtype), self.name)


class Output(NamedTuple):
    name: str
    dtype: torch.dtype
    axes: Axes
    node: Node
    summed: bool = False
    """It is the sum of its node over the axes that it lacks, as a weight's gradient is."""
    contiguous: bool = False
    """Otherwise its order in memory is that of the largest input."""


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    rank: int
    reduced: tuple[int, ...]
    names: Mapping[Node, str] = field(default_factory=dict)
    """The user's variables."""
    case: str = ""
    """Tells apart the graphs that one function gives for different flags."""

    @property
    def ports(self) -> list[Input | Output]:
        return [*self.inputs, *self.outputs]

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(output.node for output in self.outputs)

    @cached_property
    def _by_element(self) -> dict[Node, bool]:
        return {one.node: self.spans_row(one.axes) for one in self.inputs} | {COLUMN: True}

    def spans_row(self, axes: Axes | None) -> bool:
        return axes is not None and (not self.reduced or any(axis in self.reduced for axis in axes))

    def varies_in_row(self, node: Node) -> bool:
        """Whether it has a value for each element, and not one for each row."""
        known = self._by_element
        for new in in_order([node], stop=known.__contains__):
            known[new] = new.op not in (*REDUCTIONS, "gather") and any(known[arg] for arg in new.args)
        return known[node]

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> "Graph":
        new = rewritten((output.node for output in self.outputs), rule)
        outputs = tuple(output._replace(node=new[output.node]) for output in self.outputs)
        return replace(
            self, outputs=outputs, names={new[node]: name for node, name in self.names.items() if node in new}
        )

    def without_unused_inputs(self) -> "Graph":
        """One that is unused stays if no other gives the size of an axis."""
        used = {*self.nodes}
        kept = {one for one in self.inputs if one.node in used}
        for one in self.inputs:
            if {*(one.axes or ())} - {None, *(axis for other in kept for axis in other.axes or ())}:
                kept.add(one)
        return replace(self, inputs=tuple(one for one in self.inputs if one in kept))

    @cached_property
    def text(self) -> str:
        place = {node: place for place, node in enumerate(self.nodes)}
        fields = {
            "format": FORMAT,
            "inputs": [[one.name, _NAMES[one.dtype], one.axes] for one in self.inputs],
            "nodes": written_nodes(self.nodes, self.names),
            "outputs": [[one.name, _NAMES[one.dtype], one.axes, place[one.node], *one[4:]] for one in self.outputs],
            "space": [self.rank, self.reduced, self.case],
        }
        return json.dumps(fields, separators=(",", ":"))


@lru_cache(1024)
def parsed(text: str) -> Graph:
    """The text may come from a file, and parts of it are printed into code, so each part is checked."""
    try:
        fields = json.loads(text)
        if fields["format"] != FORMAT:
            raise ValueError(f"its format is {fields['format']!r}, and this kgen reads {FORMAT}")
        rank, reduced, case = fields["space"]
        inputs = [
            Input(checked_name(name), DTYPES[dtype], None if axes is None else _axes(axes, rank))
            for name, dtype, axes in fields["inputs"]
        ]
        nodes, names = read_nodes(fields["nodes"], partial(read_node, inputs=inputs))
        outputs = [
            Output(checked_name(name), DTYPES[dtype], _axes(axes, rank), nodes[node], *map(bool, flags))
            for name, dtype, axes, node, *flags in fields["outputs"]
        ]
        return Graph(tuple(inputs), tuple(outputs), int(rank), _axes(reduced, rank), names, case and checked_name(case))
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a fused function's graph cannot be read: {error}") from None


def fresh_name(wanted: str, taken: Iterable[str]) -> str:
    name, count, used = wanted, 1, {*taken}
    while name in used or keyword.iskeyword(name):
        name = f"{wanted}_{(count := count + 1)}"
    return name


def is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isascii() and text.isidentifier()


def written_nodes(nodes: Sequence[Node], names: Mapping[Node, str]) -> list[Any]:
    place = {node: place for place, node in enumerate(nodes)}
    return [[one.op, [place[arg] for arg in one.args], one.kind, written(one.value), names.get(one)] for one in nodes]


def read_nodes(rows: Iterable[Any], read: Callable[..., Node]) -> tuple[list[Node], dict[Node, str]]:
    nodes, names = list[Node](), dict[Node, str]()
    for op, args, kind, value, name in rows:
        nodes.append(read(op, tuple(nodes[arg] for arg in args), kind, value))
        names |= {nodes[-1]: checked_name(name)} if name else {}
    return nodes, names


def written(value: Any) -> Any:
    return _NAMES[value] if isinstance(value, torch.dtype) else value


def read_node(op: str, args: tuple[Node, ...], kind: Any, value: Any, inputs: Sequence[Input]) -> Node:
    if len(args) != _ARITIES[op] or kind not in ("float", "int", "bool"):
        raise ValueError(f"a node of {op} is faulty")
    if op == "input":
        return {one.name: one.node for one in inputs}[value]
    return constant(value, kind) if op == "constant" else Node(op, args, kind, value and DTYPES[value])


def checked_name(text: Any) -> str:
    if not is_name(text):
        raise ValueError(f"{text!r} is no name")
    return text


def _axes(axes: Sequence[Any], rank: int) -> tuple[Any, ...]:
    if not all(axis is None or (type(axis) is int and 0 <= axis < rank) for axis in axes):
        raise ValueError(f"{axes} are no axes")
    return tuple(axes)
