"""Formula: a traced `score_mod` or `mask_mod`. It gives one value from scalars, and from elements of captured tensors.

Beside the elementwise operations it has these nodes:

    argument    the score, or one of the four positions
    input       a captured number
    load        an element of a captured tensor, with an argument for each index. Outside the tensor it is NaN, or 0
    is_inside   whether such a load lies inside its tensor
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple

import torch

from kgen.fusion.ir import graph
from kgen.fusion.ir.graph import DTYPES, Input
from kgen.fusion.ir.nodes import Node, in_order, kind_of
from kgen.fusion.ir.operations import OPERATIONS

FORMAT = 1
SCORE = Node("argument", (), "float", "score")
GRADIENT = Node("argument", (), "float", "grad")
"""The result's, in the nodes that `gradients` derives."""
POSITIONS = tuple(Node("argument", (), "int", name) for name in ("b", "h", "q_idx", "kv_idx"))
_ARGUMENTS = {node.value: node for node in (SCORE, *POSITIONS)}


class TensorInput(NamedTuple):
    name: str
    dtype: torch.dtype
    ndim: int


@dataclass(frozen=True, eq=False)
class Formula:
    name: str
    tensors: tuple[TensorInput, ...]
    numbers: tuple[Input, ...]
    """The floats, and then the integers."""
    result: Node
    names: Mapping[Node, str] = field(default_factory=dict)
    """The user's variables."""

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order([self.result])

    @cached_property
    def captured(self) -> list[str]:
        """The names of the tensors, and then of the numbers."""
        return [one.name for one in self.tensors] + [one.name for one in self.numbers]

    @cached_property
    def floats(self) -> int:
        return sum(one.dtype.is_floating_point for one in self.numbers)

    @cached_property
    def before_steps(self) -> set[Node]:
        """The nodes whose last bit counts, since they are rounded or compared."""
        return {*in_order(node for node in self.nodes if node.op in OPERATIONS and OPERATIONS[node.op].is_step)}

    def gradients(self, seed: Node) -> dict[Node, Node]:
        """Of the score and of each load that has one, given the result's."""
        parts, found = defaultdict[Node, list[Node]](list, {self.result: [seed]}), {}
        for node in reversed(self.nodes):
            if node.kind != "float" or not parts[node]:
                continue
            total = reduce(Node.__add__, parts[node])
            if node is SCORE or node.op == "load":
                found[node] = total
            elif derivative := node.op in OPERATIONS and OPERATIONS[node.op].derivative:
                shares = derivative(total, node, *node.args)
                for arg, share in zip(node.args, shares if isinstance(shares, tuple) else [shares], strict=False):
                    parts[arg] += [share] * (share is not None)
        return found

    def plain_indices(self) -> Iterator[tuple[str, int, Node]]:
        """The indices whose values the host knows, each with its tensor and its dimension."""
        for load in (node for node in self.nodes if node.op == "load"):
            yield from ((load.value, dim, index) for dim, index in enumerate(load.args) if is_plain(index))

    @cached_property
    def text(self) -> str:
        fields = {
            "format": FORMAT,
            "name": self.name,
            "tensors": [[one.name, graph.written(one.dtype), one.ndim] for one in self.tensors],
            "numbers": [[one.name, graph.written(one.dtype)] for one in self.numbers],
            "nodes": graph.written_nodes(self.nodes, self.names),
        }
        return json.dumps(fields, separators=(",", ":"))


def is_plain(index: Node) -> bool:
    return index.op in ("argument", "constant", "input")


@lru_cache(1024)
def parsed(text: str) -> Formula:
    """The text may come from a file, and parts of it are printed into code, so each part is checked."""
    try:
        fields, named = json.loads(text), graph.checked_name
        if fields["format"] != FORMAT:
            raise ValueError(f"its format is {fields['format']!r}, and this kgen reads {FORMAT}")
        tensors = {name: TensorInput(named(name), DTYPES[dtype], int(ndim)) for name, dtype, ndim in fields["tensors"]}
        numbers = tuple(Input(named(name), DTYPES[dtype], None) for name, dtype in fields["numbers"])

        def read(op: str, args: tuple[Node, ...], kind: Any, value: Any) -> Node:
            if op in ("load", "is_inside") and len(args) == tensors[value].ndim:
                return Node(op, args, kind_of(tensors[value].dtype) if op == "load" else "bool", value)
            if op in (*OPERATIONS, "constant", "input"):
                return graph.read_node(op, args, kind, value, numbers)
            return {"argument": _ARGUMENTS}[op][value]

        nodes, names = graph.read_nodes(fields["nodes"], read)
        return Formula(named(fields["name"]), tuple(tensors.values()), numbers, nodes[-1], names)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a score or mask function's formula cannot be read: {error}") from None
