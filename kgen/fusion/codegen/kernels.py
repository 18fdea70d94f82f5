"""Renders a graph into its kernels. The template has each schedule's loops, and a Body gives it the statements."""

import re
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from jinja2 import Template

from kgen.fusion.codegen.printer import TYPES, Printer, variable_names
from kgen.fusion.ir.evaluation import summed_axes
from kgen.fusion.ir.graph import Graph, Output, fresh_name
from kgen.fusion.ir.nodes import LENGTH, REDUCTIONS, Node, constant, in_order, where
from kgen.fusion.ir.passes import Passes, Statistic
from kgen.runtime.source import executed
from kgen.templates.render import environment_for

TEMPLATE = Path(__file__).with_name("kernels.py.jinja")
LIVE = Node("live", (), "bool")
_SLOTS = {"sums": 1, "maxima": 1, "online_softmax": 1, "moments": 2, "weighted_sums": 2}
_STATES = {"sums": "summed", "maxima": "largest", "online_softmax": "softmax", "moments": "spread"}
_STATES["weighted_sums"] = "weighted"
_PADDING = {"online_softmax": [-torch.inf], "maxima": [-torch.inf], "weighted_sums": [-torch.inf, -torch.inf, 0]}
_RESERVED = """
tl triton tiles slots maths narrowed float range rows tile ends shape board workspace part parts program index count
step seen missing patience groups waves group block blocks columns place ROWS TILE PARTS LANES RELOAD STAGES PDL
gdc_launch_dependents grid warmup debug num_warps num_stages num_ctas maxnreg stream device
""".split()


class Kernels:
    """Those of one graph, for one kind of layout."""

    def __init__(self, name: str, graph: Graph, peeled: bool, accumulated: tuple[str, ...]) -> None:
        """`accumulated` names the summed outputs that a program keeps in registers while it walks down its rows."""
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

        taken = [*_RESERVED, *_SLOTS]
        self.states = {one: _claimed(_STATES[one.module], taken) for one in statistics}
        self.parameters = {one.name: _claimed(f"{one.name}_ptr", taken) for one in self._tensors}
        self.totals = {one.name: _claimed(f"{one.name}_total", taken) for one in self.accumulated}
        self.names = self._variable_names(taken)
        self.parameters |= {one.name: self.names[one.node] for one in graph.inputs if one.axes is None}
        self.integers = [self.names[one.node] for one in graph.inputs if one.axes is None and one.node.kind == "int"]

    @property
    def _tensors(self) -> list[Any]:
        return [one for one in (*self.graph.inputs, *self.graph.outputs) if one.axes is not None]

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
        return 2 if self.kind_of(statistic) == "int" else _SLOTS[statistic.module]

    def kind_of(self, statistic: Statistic) -> str:
        return next(operand.kind for operand in statistic.operands if operand)

    def first_slot(self, number: int) -> int:
        """Of a pass. After the last pass, it is the number of slots."""
        return sum(self.slots_of(one) for one in self.states if self.passes.pass_of(one) < number)

    @property
    def leader(self) -> str:
        """The parameter by which rows are located."""
        ports = [one for one in self._tensors if self.graph.spans_row(one.axes) and one not in self.accumulated]
        return self.parameters[ports[0].name]

    @cached_property
    def source(self) -> str:
        text = _template().render(kernels=self, Body=Body)
        text = re.sub(r"\n +(?=\n)", "", text)  # where a Body had nothing to say
        modules = [name for name in ("maths", "slots", "tiles", *_SLOTS) if f"{name}." in text]
        return text.replace("PRIMITIVES", ", ".join(sorted(modules)), 1)

    @cached_property
    def module(self) -> ModuleType:
        return _module(self.source)

    def __getitem__(self, kernel: str) -> Any:
        return getattr(self.module, f"{self.name}_{kernel}")


class Body:
    """The statements of one kernel. It remembers which values that kernel has so far."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._rows = kernels, Printer(kernels.names, self._leaf)
        self._tiles: dict[str, Printer] = {}
        self._eviction = ""

    def numbers(self) -> str:
        return self._define(self._rows, [node for node in self._kernels.nodes if self._load_of(node) == "number"])

    def columns(self) -> str:
        """Loads weights ahead of a loop over rows."""
        ahead = self._rows.nested(leaf=partial(self._leaf, tile="columns"))
        text = self._define(ahead, [node for node in self._kernels.nodes if self._load_of(node) == "column"])
        self._rows.defined |= ahead.defined
        return text

    def after(self, number: int) -> str:
        """What each row has once this pass is over."""
        kernels = self._kernels
        known = [node for node in kernels.nodes if node in kernels.names and not kernels.varies(node)]
        return self._define(self._rows, [node for node in known if kernels.passes.depth(node) == number])

    def enter(self, tile: str, eviction: str = "") -> str:
        """From here on the variable `tile` is a new one, of which nothing is loaded."""
        suffix, self._eviction = "_ends" * (tile == "ends"), eviction
        padded = f'tl.where({tile}.live, {{}}, -float("inf"))'
        wrappers = {node: padded for node in self._kernels.padding if node.args}
        self._tiles[tile] = Printer(self._kernels.names, partial(self._leaf, tile=tile), suffix, wrappers)
        return ""

    def load(self, tile: str, eviction: str = "") -> str:
        """Enters it, and starts its loads at once. Weights come from cache, and until needed would only hold registers."""
        self.enter(tile, eviction)
        inputs = [node for node in self._kernels.nodes if self._load_of(node) == "tile"]
        return self._define(self._on(tile), inputs)

    def initial(self, number: int) -> str:
        kernels = self._kernels
        return "\n".join(
            f"{kernels.states[one]} = {one.module}.initial(ROWS, {TYPES[kernels.kind_of(one)]})"
            for one in kernels.statistics_of(number)
        )

    def fold(self, number: int, tile: str, first: bool = False, in_branch: bool = False) -> str:
        """Takes a tile into the pass's statistics, or if it is the `first`, starts them."""
        kernels, printer = self._kernels, self._on(tile, in_branch)
        for one in kernels.statistics_of(number):
            args = [printer.expression(node) if node else "None" for node in kernels.operands[one]]
            args += [tile] * (one.module in ("moments", "weighted_sums"))
            state = kernels.states[one]
            printer.lines.append(f"{state} = {one.module}.fold({'None' if first else state}, {', '.join(args)})")
        return printer.take_lines()

    def publish(self, number: int, part: str) -> str:
        kernels = self._kernels
        return "\n".join(
            f"slots.publish(board, {kernels.first_slot(number) + offset}, {part}, {kernels.states[one]})"
            for one, offset in self._offsets(number)
        )

    def slots(self, number: int) -> str:
        """The first, and how many."""
        first = self._kernels.first_slot(number)
        return f"{first}, {self._kernels.first_slot(number + 1) - first}"

    def combine(self, number: int, lanes: str) -> str:
        """The statistics of whole rows, from the slots that were `seen`."""
        kernels, lines = self._kernels, []
        for one, offset in self._offsets(number):
            parts = f"slots.{'floats' if kernels.kind_of(one) == 'float' else 'integers'}"
            parts += f"(seen, {offset}, {kernels.slots_of(one)})"
            lines.append(f"{kernels.states[one]} = {one.module}.combine({parts}, slots.filled(board, {lanes}))")
        return "\n".join(lines)

    def write(self, tile: str, in_branch: bool = False) -> str:
        kernels, printer = self._kernels, self._on(tile, in_branch)
        for output in kernels.by_element:
            if output in kernels.accumulated:
                value = printer.expression(output.node)
                printer.lines.append(f"{kernels.totals[output.name]} += tl.where(rows.live, {value}, 0.0)")
            else:
                place = f"tiles.pointers({kernels.parameters[output.name]}, {tile})"
                value = self._stored(output, printer)
                printer.lines.append(f'tl.store({place}, {value}, {tile}.live, eviction_policy="evict_first")')
        return printer.take_lines()

    def write_rows(self) -> str:
        printer = self._rows.nested()
        for output in self._kernels.by_row:
            place = f"tiles.row_pointers({self._kernels.parameters[output.name]}, rows)"
            value = self._stored(output, printer)
            printer.lines.append(f"tl.store({place}, {value}, rows.live)")
        return printer.take_lines()

    def _stored(self, output: Output, printer: Printer) -> str:
        value = printer.expression(output.node)
        is_narrowed = output.dtype in (torch.float16, torch.bfloat16) and not summed_axes(self._kernels.graph, output)
        return f"narrowed({value}, {str(output.dtype).replace('torch', 'tl')})" if is_narrowed else value

    def _offsets(self, number: int) -> list[tuple[Statistic, int]]:
        own = self._kernels.statistics_of(number)
        return [(one, sum(map(self._kernels.slots_of, own[:place]))) for place, one in enumerate(own)]

    def _on(self, tile: str, in_branch: bool = False) -> Printer:
        (printer := self._tiles[tile]).defined.update(self._rows.defined)
        return printer.nested() if in_branch else printer

    def _define(self, printer: Printer, nodes: list[Node]) -> str:
        for node in nodes:
            printer.expression(node)
        return printer.take_lines()

    def _load_of(self, node: Node) -> str | None:
        return self._kernels.load_of(node) if node.op == "input" else None

    def _leaf(self, node: Node, printer: Printer, tile: str = "") -> str:
        kernels = self._kernels
        if node.op in REDUCTIONS:
            statistic, place = kernels.sources[node]
            return f"{kernels.states[statistic]}[{place}]"
        if node.op in ("live", "column", "length"):
            length = "tiles.untag(shape.n).to(tl.float32)"
            return {"live": f"{tile}.live", "column": f"tiles.columns_of({tile})", "length": length}[node.op]
        widened = "" if node.kind == "bool" else f".to({TYPES[node.kind]})"
        if node.op == "gather":
            index = printer.expression(node.args[1])
            return f"tiles.gather({kernels.parameters[node.args[0].value]}, rows, shape, {index}){widened}"
        source, how = kernels.parameters[node.value], kernels.load_of(node)
        if how == "number":
            return f"tl.cast({source}, {TYPES[node.kind]})"
        if how == "row":
            return f"tl.load(tiles.row_pointers({source}, rows), rows.live, 0){widened}"
        if how == "column":
            return f"tl.load(tiles.column_pointers({source}, {tile}), {tile}.in_row, 0){widened}"
        padding = '-float("inf")' if kernels.padding.get(node) else "0"
        policy = f', eviction_policy="{self._eviction}"' * bool(self._eviction and tile != "ends")
        return f"tl.load(tiles.pointers({source}, {tile}), {tile}.live, {padding}{policy}){widened}"


def _claimed(wanted: str, taken: list[str]) -> str:
    taken.append(name := fresh_name(wanted, taken))
    return name


kernels_of = lru_cache(1024)(Kernels)


@cache
def _module(source: str) -> ModuleType:
    """Graphs of different ranks often have the same kernels, and then share their binaries."""
    return executed(source, "kgen_fused")


@cache
def _template() -> Template:
    return environment_for(TEMPLATE.parent).get_template(TEMPLATE.name)
