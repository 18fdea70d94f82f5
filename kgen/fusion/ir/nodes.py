"""Node: one value of a traced function. It has no shape, so it stands for a tile and for a row's statistic alike."""

from collections.abc import Callable, Iterable
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch

Kind = Literal["float", "int", "bool"]
"""Floats are computed in float32, and integers in int64."""

REDUCTIONS = ("sum", "max", "first_max", "shift")
"""The last three differ in their gradient. Equal maxima share that of `max`, and the first gets that of `first_max`.
`shift` has none: it is what a softmax subtracts, and is always finite."""

_nodes: WeakValueDictionary[tuple[Any, ...], "Node"] = WeakValueDictionary()


class Node:
    """Equal expressions are the same object, so nothing is computed twice."""

    op: str
    args: tuple["Node", ...]
    kind: Kind
    value: Any
    """A constant's number, an input's name, or the dtype of a cast."""

    def __new__(cls, op: str, args: tuple["Node", ...], kind: Kind, value: Any = None) -> "Node":
        node = super().__new__(cls)
        node.op, node.args, node.kind, node.value = op, args, kind, value
        return _nodes.setdefault((op, args, kind, repr(value)), node)

    def __add__(self, other: "Node | float") -> "Node":
        return self._with("add", other)

    def __sub__(self, other: "Node | float") -> "Node":
        return self._with("sub", other)

    def __rsub__(self, other: float) -> "Node":
        return constant(other, self.kind) - self

    def __mul__(self, other: "Node | float") -> "Node":
        return self._with("mul", other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return self._with("div", other)

    def __rtruediv__(self, other: float) -> "Node":
        return constant(other) / self

    def __neg__(self) -> "Node":
        return self.args[0] if self.op == "neg" else apply("neg", self)

    def _with(self, op: str, other: "Node | float") -> "Node":
        return apply(op, self, other if isinstance(other, Node) else constant(other, self.kind))

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number


def constant(number: float, kind: Kind = "float") -> Node:
    return Node("constant", (), kind, {"float": float, "int": int, "bool": bool}[kind](number))


def apply(op: str, *args: Node, kind: Kind | None = None, value: Any = None) -> Node:
    """The result is of its last argument's kind, unless one is given."""
    if op == "mul" and args[0].equals(1):
        return args[1]
    if op in ("mul", "div") and args[1].equals(1):
        return args[0]
    return Node(op, args, kind or args[-1].kind, value)


def compare(op: str, left: Node, right: Node | float) -> Node:
    return apply(op, left, right if isinstance(right, Node) else constant(right, left.kind), kind="bool")


def where(condition: Node, chosen: Node | float, other: Node | float) -> Node:
    return apply("where", condition, *(one if isinstance(one, Node) else constant(one) for one in (chosen, other)))


COLUMN = Node("column", (), "int")
"""An element's index in its row."""
LENGTH = Node("length", (), "float")
"""The number of elements in a row."""


def argmax(values: Node) -> Node:
    """The column of the first maximum. NaN counts as the largest."""
    is_top = apply("or", compare("eq", values, apply("first_max", values)), compare("ne", values, values))
    return -apply("max", where(is_top, -COLUMN, constant(-(2**62), "int")))


def kind_of(dtype: torch.dtype) -> Kind:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and all that they depend on, each after its arguments. It leaves out those at which it stops."""
    ordered: dict[Node, None] = {}
    pending = [*roots][::-1]
    while pending:
        if (node := pending[-1]) in ordered or stop(node):
            pending.pop()
        elif waiting := [arg for arg in node.args if arg not in ordered and not stop(arg)]:
            pending += waiting[::-1]
        else:
            ordered[pending.pop()] = None
    return [*ordered]


def rewritten(roots: Iterable[Node], rule: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """What each node becomes. The rule gets the old node, and a copy whose arguments are already rewritten."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        new[node] = rule(node, Node(node.op, tuple(new[arg] for arg in node.args), node.kind, node.value))
    return new
