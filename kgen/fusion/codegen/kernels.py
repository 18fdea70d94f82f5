"""What the kernels of one graph have in common: their passes, statistics, parameters and variables."""

import re
from functools import lru_cache
from typing import Any

import torch

from kgen.fusion.codegen.printer import variable_names
from kgen.fusion.ir.graph import Graph, fresh_name
from kgen.fusion.ir.nodes import LENGTH, REDUCTIONS, Node, constant, in_order, where
from kgen.fusion.ir.passes import Passes, Statistic

LIVE = Node("live", (), "bool")
SLOTS = {"sums": 1, "maxima": 1, "online_softmax": 1, "moments": 2, "weighted_sums": 2}
_STATES = {"sums": "summed", "maxima": "largest", "online_softmax": "softmax", "moments": "spread"}
_STATES["weighted_sums"] = "weighted"
_PADDING = {"online_softmax": [-torch.inf], "maxima": [-torch.inf], "weighted_sums": [-torch.inf, -torch.inf, 0]}
# The template's own names, and Triton's options.
_RESERVED = """tl triton tiles slots cluster maths narrowed float range rows tile ends shape board workspace part parts
program index count step seen missing patience groups waves group block blocks columns place ROWS TILE PARTS LANES
RELOAD STAGES AHEAD PDL gdc_launch_dependents grid warmup debug num_warps num_stages num_ctas maxnreg stream device self
kernel"""


class Kernels:
    """Those of one graph, for one kind of layout."""

    def __init__(self, name: str, graph: Graph, peeled: str | None, accumulated: tuple[str, ...]) -> None:
        """`peeled` names a tensor whose rows are, if any.

        `accumulated` names the summed outputs that a program keeps in registers while it walks down its rows.
        """
        self.name, self.graph, self.peeled = re.sub(r"\W", "_", name, flags=re.ASCII), graph, peeled
        self.accumulated = [one for one in graph.outputs if one.name in accumulated]
        self.by_element = [one for one in graph.outputs if graph.spans_row(one.axes)]
        self.by_row = [one for one in graph.outputs if not graph.spans_row(one.axes)]
        self.passes = Passes()
        self.sources = self.passes.sources(graph.nodes)
        statistics = sorted(dict.fromkeys(one for one, _ in self.sources.values()), key=self.passes.pass_of)
        self.reducing_passes = max(map(self.passes.pass_of, statistics), default=0)
        self.writing_pass = max((self.passes.depth(one.node) + 1 for one in self.by_element), default=0)
        """The first in which every result for each element is known, or 0 if there is none."""
        self.reads = max(self.reducing_passes, self.writing_pass)

        self.padding: dict[Node, float] = {}
        """What these nodes are past a row's end. A softmax that pads its scores so can use their exps again."""
        self.operands = {one: [self._padded(one, place) for place in range(len(one.operands))] for one in statistics}
        self.roots = [node for nodes in self.operands.values() for node in nodes if node]
        self.roots += [one.node for one in graph.outputs]
        self.nodes = self._printed_nodes()

        taken = [*_RESERVED.split(), *SLOTS]
        self.states = {one: _claimed(_STATES[one.module], taken) for one in statistics}
        self.parameters = {one.name: _claimed(f"{one.name}_ptr", taken) for one in self._tensors}
        self.totals = {one.name: _claimed(f"{one.name}_total", taken) for one in self.accumulated}
        self.names = self._variable_names(taken)
        self.parameters |= {one.name: self.names[one.node] for one in graph.inputs if one.axes is None}
        self.integers = [self.names[one.node] for one in graph.inputs if one.axes is None and one.node.kind == "int"]

    @property
    def _tensors(self) -> list[Any]:
        return [one for one in self.graph.ports if one.axes is not None]

    def _padded(self, statistic: Statistic, place: int) -> Node | None:
        if (operand := statistic.operands[place]) is None:
            return None
        padding = _PADDING.get(statistic.module, [0])[place]
        if operand.kind != "float":
            padding = max(padding, -(2**63))
        is_loaded = operand.op == "input" and self.load_of(operand) == "tile"
        is_scores = padding == -torch.inf and operand.args and self.varies(operand)
        if (
            operand.kind == "float"
            and (is_loaded or is_scores)
            and self.padding.setdefault(operand, padding) == padding
        ):
            return operand
        return where(LIVE, operand, constant(padding, operand.kind))

    def _printed_nodes(self) -> list[Node]:
        """A reduction is read from its statistic, and a gather from memory, so neither needs its first argument."""
        needed, pending = set[Node](), [*self.roots]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += node.args[1:] if node.op in (*REDUCTIONS, "gather") else node.args
        return [node for node in in_order(self.roots) if node in needed]

    def _variable_names(self, taken: list[str]) -> dict[Node, str]:
        graph = self.graph
        must = {node for node in self.nodes if node.op in ("input", "gather", "length", *REDUCTIONS)} | {*self.padding}
        must |= {
            arg for node in self.nodes if self.varies(node) for arg in node.args if arg.args and not self.varies(arg)
        }
        wanted = {one.node: one.name for one in graph.outputs if one.node.op not in ("constant", "column")}
        wanted |= {**graph.names, LENGTH: "n"} | {one.node: one.name for one in graph.inputs}
        return variable_names(self.nodes, self.roots, wanted, must, taken, ("", "_ends"))

    def varies(self, node: Node) -> bool:
        return (node.op == "where" and node.args[0] is LIVE) or node is LIVE or self.graph.varies_in_row(node)

    def load_of(self, node: Node) -> str:
        """An input is a "number", or has a value for each "row", for each "column", or for all of a "tile"."""
        graph = self.graph
        axes = next(one.axes for one in graph.inputs if one.name == node.value)
        if axes is None or not graph.spans_row(axes):
            return "number" if axes is None else "row"
        is_same_in_all_rows = graph.rank > len(graph.reduced) and {*axes} <= {None, *graph.reduced}
        return "column" if is_same_in_all_rows else "tile"

    def statistics_of(self, number: int) -> list[Statistic]:
        return [one for one in self.states if self.passes.pass_of(one) == number]

    def slots_of(self, statistic: Statistic) -> int:
        return 2 if self.kind_of(statistic) == "int" else SLOTS[statistic.module]

    def kind_of(self, statistic: Statistic) -> str:
        return next(operand.kind for operand in statistic.operands if operand)

    def first_slot(self, number: int) -> int:
        """Of a pass. After the last pass, it is the number of slots."""
        return sum(self.slots_of(one) for one in self.states if self.passes.pass_of(one) < number)

    @property
    def leader(self) -> str:
        """The parameter by which rows are located."""
        ports = [one for one in self._tensors if self.graph.spans_row(one.axes) and one not in self.accumulated]
        return self.parameters[self.peeled or ports[0].name]


def _claimed(wanted: str, taken: list[str]) -> str:
    taken.append(name := fresh_name(wanted, taken))
    return name


kernels_of = lru_cache(1024)(Kernels)
