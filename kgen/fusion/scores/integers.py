"""Makes a formula's integer maths cheap. torch's is in 64 bits, and an attention kernel has few steps to spare.

Each integer gets a *range* that holds all its values. It is computed in 32 bits if that fits, and a comparison that
the ranges decide is dropped. That removes what `//`, `%` and an index do for negative values, where there are none.
"""

from collections.abc import Mapping
from itertools import product

import torch

from kgen.fusion.ir.nodes import Node, apply, constant

Range = tuple[int, int]
"""The lowest value, and the highest."""

_EXACT_IN_FLOAT32 = (-(2**23), 2**23)
_AS_LESS = {"lt": (0, 1, 0), "le": (0, 1, 1), "gt": (1, 0, 0), "ge": (1, 0, 1)}


def range_of(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def cast(node: Node, dtype: str) -> Node:
    """To one of Triton's integer types."""
    return Node("cast", (node,), "int", dtype)


class Narrowing:
    def __init__(self, leaves: Mapping[Node | str, Range]) -> None:
        """`leaves` has the ranges of arguments and numbers, and of each tensor's values by its name."""
        self._ranges = dict(leaves)

    def is_wide(self, node: Node) -> bool:
        return not fits(self.range(node), range_of(torch.int32))

    def range(self, node: Node) -> Range:
        if node.op == "constant":
            return int(node.value), int(node.value)
        return (0, 1) if node.kind == "bool" else self._ranges[node.value if node.op == "load" else node]

    def rule(self, node: Node) -> Node:
        """The node's arguments have been through it. An integer is then an int64 only if it `is_wide`."""
        if node in self._ranges or not node.args or node.op in ("load", "cast"):
            return node
        if simpler := self._simpler(node):
            return simpler
        if node.kind != "int":
            is_wide = any(arg.kind == "int" and self.is_wide(arg) for arg in node.args)
            return self._widened(node) if is_wide else node
        bounds = self._bounds(node)
        bounds = bounds if fits(bounds, range_of(torch.int64)) else range_of(torch.int64)
        is_wide = not fits(bounds, range_of(torch.int32))
        if node.op == "to_int":
            node = cast(node.args[0], str(node.value).removeprefix("torch.")) if self._wraps(node) else node.args[0]
            if node.op != "cast" or node.value not in ("int32", "int64") or (node.value == "int64") != is_wide:
                node = cast(node, "int64" if is_wide else "int32")
        elif is_wide or any(arg.kind == "int" and self.is_wide(arg) for arg in node.args):
            node = self._widened(node) if is_wide else cast(self._widened(node), "int32")
        elif node.op in ("quotient", "fmod") and self._are_natural(node):
            node = apply("unsigned", *node.args, value="quotient" if node.op == "quotient" else "remainder")
        self._ranges[node] = bounds
        return node

    def _wraps(self, to_int: Node) -> bool:
        return to_int.args[0].kind == "float" or not fits(self.range(to_int.args[0]), range_of(to_int.value))

    def _are_natural(self, division: Node) -> bool:
        return division.kind == "int" and self.range(division.args[0])[0] >= 0 and self.range(division.args[1])[0] > 0

    def _widened(self, node: Node) -> Node:
        args = (cast(arg, "int64") if arg.kind == "int" and not self.is_wide(arg) else arg for arg in node.args)
        return Node(node.op, tuple(args), node.kind, node.value)

    def _simpler(self, node: Node) -> Node | None:
        op, (first, *rest) = node.op, node.args
        if op == "where" and first.op == "constant":
            return rest[not first.value]
        if op in ("and", "or") and node.kind == "bool":
            for one, other in (node.args, node.args[::-1]):
                if one.op == "constant":
                    return other if one.value == (op == "and") else one
        if op in _AS_LESS and first.kind == "int":
            left, right, slack = _AS_LESS[op]
            (low, high), (least, most) = self.range(node.args[left]), self.range(node.args[right])
            if high < least + slack or low >= most + slack:
                return constant(high < least + slack, "bool")
        if op == "to_int" and first.kind == "int" and not self._wraps(node):
            return first
        # A row's position minus a column's: converting each costs less than converting every difference.
        if op == "to_float" and first.op in ("add", "sub"):  # noqa: SIM102
            if all(arg.op != "cast" and fits(self.range(arg), _EXACT_IN_FLOAT32) for arg in first.args):
                return apply(first.op, *(self.rule(apply("to_float", arg, kind="float")) for arg in first.args))
        return None

    def floor_division(self, old: Node, new: Mapping[Node, Node]) -> Node | None:
        """The tracer writes a // b as (a - a % b) / b. If neither is negative, one division does."""
        if old.op == "quotient" and old.args[0].op == "sub":
            (whole, rest), divisor = old.args[0].args, old.args[1]
            is_rest = rest.op == "where" and rest.args[2] is apply("fmod", whole, divisor) is rest.args[1].args[0]
            if is_rest and self._are_natural(node := apply("quotient", new[whole], new[divisor])):
                return self.rule(node)
        return None

    def _bounds(self, node: Node) -> Range:
        if node.op == "to_int":
            return range_of(node.value) if self._wraps(node) else self.range(node.args[0])
        ranges = [self.range(arg) for arg in node.args[node.op == "where" :]]
        (low, high), (least, most) = ranges[0], ranges[-1]
        largest = max(-low, high)
        match node.op:
            case "add":
                return low + least, high + most
            case "sub":
                return low - most, high - least
            case "mul":
                return min(products := [a * b for a, b in product(*ranges)]), max(products)
            case "neg":
                return -high, -low
            case "abs":
                return 0, largest
            case "sign":
                return -(low < 0), int(high > 0)
            case "maximum" | "clamp_min":
                return max(low, least), max(high, most)
            case "minimum" | "clamp_max":
                return min(low, least), min(high, most)
            case "where":
                return min(low, least), max(high, most)
            case "quotient":
                return (0, high // least) if self._are_natural(node) else (-largest, largest)
            case "fmod":
                largest = min(largest, max(-least, most, 1) - 1)
                return -largest * (low < 0), largest
        bits = max(largest, -least, most).bit_length()  # the bitwise operations
        return (0 if min(low, least) >= 0 and node.op != "not" else -(2**bits)), 2**bits - 1
