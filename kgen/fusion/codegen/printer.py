"""Prints nodes as Triton statements. It knows nothing of rows or tiles: its user says how each leaf is spelled."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from kgen.fusion.ir.graph import fresh_name
from kgen.fusion.ir.nodes import Node
from kgen.fusion.ir.operations import OPERATIONS

TYPES = {"float": "tl.float32", "int": "tl.int64", "bool": "tl.int1"}
MOST_STEPS_IN_A_LINE = 5
_FLOAT32 = torch.finfo(torch.float32)
_TAKE_LITERALS = ("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "where", "clamp_min", "clamp_max")
_NOUNS = {
    "add": "total",
    "sub": "difference",
    "mul": "product",
    "mul_rn": "product",
    "div": "quotient",
    "div_rn": "quotient",
}
_NOUNS |= {"where": "chosen", "to_half": "rounded", "nan_if_infinite": "row_sum", "sum": "row_sum", "length": "n"}
_NOUNS |= dict.fromkeys(["max", "first_max", "shift"], "row_max") | {"gather": "picked", "neg": "negated"}


def variable_names(
    nodes: Sequence[Node],
    roots: Iterable[Node],
    wanted: Mapping[Node, str],
    must: Collection[Node],
    taken: Iterable[str],
    suffixes: Sequence[str] = ("",),
) -> dict[Node, str]:
    """Of the nodes that get a variable: those that `must`, are `wanted`, are used twice or would make a long line.

    The nodes come after their arguments. Each name is free with each of the suffixes.
    """
    uses = Counter([*roots, *(arg for node in nodes if node.op in OPERATIONS for arg in node.args)])
    steps, named = dict[Node, int](), []
    for node in nodes:
        steps[node] = node.op in OPERATIONS and 1 + sum(steps[arg] for arg in node.args)
        if node in must or (steps[node] and (node in wanted or uses[node] > 1 or steps[node] >= MOST_STEPS_IN_A_LINE)):
            named.append(node)
            steps[node] = 0
    names, used = {}, {name.removesuffix(suffix) for name in taken for suffix in suffixes}
    for node in sorted(named, key=lambda node: (node.op != "input", node not in wanted)):
        noun = "is_set" if node.kind == "bool" else _NOUNS.get(node.op, f"{node.op}_value")
        names[node] = name = fresh_name(wanted.get(node, noun), used)
        used |= {form for suffix in suffixes for form in (name + suffix, name.removesuffix(suffix))}
    return names


@dataclass
class Printer:
    names: Mapping[Node, str]
    leaf: Callable[[Node, "Printer"], str]
    """Spells a node that is no elementwise operation and no constant, such as an input."""
    suffix: str = ""
    wrappers: Mapping[Node, str] = field(default_factory=dict)
    """Formats that go around some nodes' expressions."""
    defined: dict[Node, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)

    def nested(self, **changes: object) -> "Printer":
        """For a block that sees what is defined so far, and whose own variables end with it."""
        return replace(self, defined=dict(self.defined), lines=[], **changes)  # type: ignore[arg-type]

    def expression(self, node: Node) -> str:
        """The statements that it needs are added to `lines`."""
        if node in self.defined:
            return self.defined[node]
        if node.op == "constant":
            return f"tl.full([], {literal(node)}, {TYPES[node.kind]})"
        if node.op in OPERATIONS:
            args = [f"({self._argument(node, arg)})" for arg in node.args]
            dtype = str(node.value).removeprefix("torch.")
            text = ast.unparse(ast.parse(OPERATIONS[node.op].triton.format(*args, dtype=dtype))).replace("'", '"')
        else:
            text = self.leaf(node, self)
        text = self.wrappers.get(node, "{}").format(text)
        if node not in self.names:
            return text
        self.defined[node] = name = self.names[node] + self.suffix
        self.lines.append(f"{name} = {text}")
        return name

    def take_lines(self) -> str:
        text, self.lines = "\n".join(self.lines), []
        return text

    def _argument(self, user: Node, arg: Node) -> str:
        """Triton gives a literal the type of its neighbour, if it has one and the literal fits."""
        if arg.op == "constant" and user.op in _TAKE_LITERALS and arg.kind != "bool":
            has_neighbour = arg.kind == "float" or any(one.kind == "int" and one.op != "constant" for one in user.args)
            if has_neighbour and not 0 < abs(arg.value) < _FLOAT32.tiny:
                return literal(arg)
        return self.expression(arg)


def literal(node: Node) -> str:
    if node.kind != "float" or abs(node.value) <= _FLOAT32.max:
        return repr(node.value)
    return 'float("nan")' if math.isnan(node.value) else f'{"-" * (node.value < 0)}float("inf")'
