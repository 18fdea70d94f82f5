"""Prints a formula as `@triton.jit` helpers, which the attention kernels call on their tiles."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgen.fusion.codegen.printer import TYPES, Printer, literal, variable_names
from kgen.fusion.ir.graph import fresh_name
from kgen.fusion.ir.nodes import Node, apply, compare, constant, in_order, where
from kgen.fusion.ir.operations import OPERATIONS
from kgen.fusion.scores.formula import GRADIENT, POSITIONS, SCORE, Formula
from kgen.fusion.scores.integers import Narrowing, Range, fits, range_of
from kgen.runtime.source import digest, imported
from kgen.templates.render import environment_for

TEMPLATE = Path(__file__).with_name("helpers.py.jinja")
SMALL = 1 << 20
_RESERVED = "tl triton maths captured narrowed float values target score grad b h q_idx kv_idx"


class Traits(NamedTuple):
    """What the code may assume of a call. Each is true of most calls, so that few differ in their code."""

    most_positions: int
    integers: tuple[Range, ...]
    have_dense_rows: tuple[bool, ...]
    are_large: tuple[bool, ...]
    """Of each tensor: its offsets need 64 bits."""
    wanted: tuple[bool, ...] = ()
    """Whether each tensor gets a gradient."""


def traits_of(formula: Formula, tensors: Sequence[Any], integers: Sequence[int], sizes: Sequence[int]) -> Traits:
    """`sizes` are those of the four positions."""
    divisors = {node.args[1] for node in formula.nodes if node.op in ("fmod", "quotient")}

    def bounds(node: Node, value: int) -> Range:
        if abs(value) > SMALL:
            return range_of(torch.int64)
        return 1 if node in divisors and value > 0 else -SMALL, SMALL

    def is_large(tensor: Any) -> bool:
        span = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return bool(max(span, tensor.numel()) >= 1 << 28)

    return Traits(
        2 * SMALL if max(sizes) <= SMALL else 1 << 29,  # with room for the padding of a tile
        tuple(bounds(one.node, value) for one, value in zip(formula.numbers[formula.floats :], integers, strict=True)),
        tuple(bool(tensor.shape and tensor.stride()[-1] == 1) for tensor in tensors),
        tuple(map(is_large, tensors)),
    )


class _Printer(Printer):
    def expression(self, node: Node) -> str:
        if node.op != "constant":
            return super().expression(node)
        is_narrow = node.kind == "int" and fits((node.value, node.value), range_of(torch.int32))
        return f"tl.cast({literal(node)}, {'tl.int32' if is_narrow else TYPES[node.kind]})"


class _Body(NamedTuple):
    lines: str
    results: list[str]


@dataclass(frozen=True)
class Helpers:
    formula: Formula
    traits: Traits

    @cached_property
    def source(self) -> str:
        return environment_for(TEMPLATE.parent).get_template(TEMPLATE.name).render(helpers=self)

    @cached_property
    def name(self) -> str:
        """Functions whose code differs get different names, and so different records and binaries."""
        return f"{self.formula.name}_{digest([self.source])[:12]}"

    @cached_property
    def functions(self) -> Any:
        """A module with `value`, and with `add_gradients` if any are wanted."""
        module = imported(self.source.replace("def NAME", f"def {self.name}"), "kgen_score")
        vars(module).update(value=vars(module)[self.name], add_gradients=vars(module).get(f"{self.name}_gradients"))
        return module

    # For the template.

    @cached_property
    def variables(self) -> dict[str, str]:
        """Of the captured tensors and numbers, by their names in the formula."""
        taken: dict[str, str] = {}
        for name in self.formula.captured:
            taken[name] = fresh_name(name, [*_RESERVED.split(), *taken.values()])
        return taken

    def value(self) -> _Body:
        """A mask's value. Or a score's, and then its derivative unless that is 1."""
        result = self.formula.result
        slope = self.formula.gradients(constant(1)).get(SCORE, constant(0))
        return self._body([result] if result.kind == "bool" or slope.equals(1) else [result, slope])

    def gradients(self) -> _Body:
        """Each result adds the gradient of one load."""
        places = {one.name: place for place, one in enumerate(self.formula.tensors) if self.traits.wanted[place]}
        found = self.formula.gradients(GRADIENT).items()
        adds = [Node("add_at", (grad, *load.args), "float", load.value) for load, grad in found if load.value in places]
        return self._body(adds)

    def _body(self, roots: Sequence[Node]) -> _Body:
        new = self._lowered(roots)
        roots, nodes = [new[root] for root in roots], in_order(new[root] for root in roots)
        wanted = {new[node]: name for node, name in self.formula.names.items() if node in new}
        loads = {node: f"{self.variables[node.value]}_value" for node in nodes if node.op == "load"}
        uses = [
            *roots,
            *(arg for node in nodes if node.op not in OPERATIONS for arg in node.args),
        ]
        names = variable_names(nodes, uses, loads | wanted, loads, [*_RESERVED.split(), *self.variables.values()])
        printer = _Printer(names, self._leaf)
        results = [printer.expression(root) for root in roots]
        return _Body(printer.take_lines(), results)

    def _lowered(self, roots: Collection[Node]) -> Mapping[Node, Node]:
        """A load, or an `add_at`, gets indices that are not negative, and last the check of its bounds."""
        formula, traits, new = self.formula, self.traits, dict[Node, Node]()
        integers = zip(formula.numbers[formula.floats :], traits.integers, strict=True)
        ranges: dict[Any, Range] = dict.fromkeys(POSITIONS, (0, traits.most_positions))
        ranges |= {one.node: bounds for one, bounds in integers} | dict(self._sizes())
        ranges |= {one.name: range_of(one.dtype) for one in formula.tensors if not one.dtype.is_floating_point}
        narrowing = Narrowing(ranges)
        rule = narrowing.rule

        def placed(node: Node, indices: Sequence[Node]) -> list[Node]:
            sizes = [Node("size", (), "int", (node.value, dim)) for dim in range(len(indices))]
            pairs = [
                (rule(where(rule(compare("lt", index, 0)), rule(index + size), index)), size)
                for index, size in zip(indices, sizes, strict=True)
            ]
            checks = [Node("within", pair, "bool") for pair in pairs] or [constant(True, "bool")]
            return [*(index for index, _ in pairs), reduce(lambda a, b: apply("and", a, b), checks)]

        for old in in_order(roots):
            op, args = old.op, tuple(new[arg] for arg in old.args)
            if op == "is_inside":
                new[old] = placed(old, args)[-1]
            elif op in ("load", "add_at"):
                first = op == "add_at"
                new[old] = Node(op, (*args[:first], *placed(old, args[first:])), old.kind, old.value)
            else:
                if op in ("div", "mul") and old.kind == "float" and old in formula.before_steps:
                    op += "_rn"
                new[old] = narrowing.floor_division(old, new) or rule(Node(op, args, old.kind, old.value))
        return new

    def _sizes(self) -> Iterator[tuple[Node, Range]]:
        for one, is_large in zip(self.formula.tensors, self.traits.are_large, strict=True):
            for dim in range(one.ndim):
                yield Node("size", (), "int", (one.name, dim)), (0, 1 << (62 if is_large else 28))

    def _leaf(self, node: Node, printer: Printer) -> str:
        args = [printer.expression(arg) for arg in node.args]
        match node.op:
            case "argument" | "input":
                return node.value if node.op == "argument" else self.variables[node.value]
            case "cast":
                return f"tl.cast({args[0]}, tl.{node.value})"
            case "unsigned":
                return f"maths.unsigned_{node.value}({args[0]}, {args[1]})"
            case "within":
                return f"captured.within({args[0]}, {args[1]})"
            case "size":
                return f"{self.variables[node.value[0]]}.sizes[{node.value[1]}]"
        place, tensor = [*self.variables].index(node.value), self.variables[node.value]
        if node.op == "add_at":
            return f"captured.add_at(target, {place}, {tensor}, {_tuple(args[1:-1])}, {args[-1]}, {args[0]})"
        return f"captured.load({tensor}, {_tuple(args[:-1])}, {args[-1]})"


def _tuple(texts: Sequence[str]) -> str:
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


@lru_cache(1024)
def helpers_of(formula: Formula, traits: Traits) -> Helpers:
    return Helpers(formula, traits)
