"""The statements of one kernel, which the template places in its loops."""

from functools import partial

import torch

from kgen.fusion.codegen.kernels import Kernels
from kgen.fusion.codegen.printer import TYPES, Printer
from kgen.fusion.ir.evaluation import summed_axes
from kgen.fusion.ir.graph import Output
from kgen.fusion.ir.nodes import REDUCTIONS, Node
from kgen.fusion.ir.passes import Statistic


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
        """Enters it, and starts its loads at once. Weights come from cache, and wait until they are needed."""
        self.enter(tile, eviction)
        return self._define(self._on(tile), self._tiled_inputs())

    def prefetch(self, parts: int | str) -> str:
        sources = [self._kernels.parameters[node.value] for node in self._tiled_inputs()]
        return "\n".join(f"tiles.prefetch({source}, shape, {parts}, ROWS, TILE, AHEAD)" for source in sources)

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

    def letter(self, number: int) -> str:
        """All the slots of a pass, as a cluster swaps them."""
        return " + ".join(f"slots.pack({self._kernels.states[one]})" for one in self._kernels.statistics_of(number))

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
                value = self._stored(output, printer)
                printer.lines.append(f"tiles.store({kernels.parameters[output.name]}, {tile}, {value})")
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

    def _tiled_inputs(self) -> list[Node]:
        return [node for node in self._kernels.nodes if self._load_of(node) == "tile"]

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
        policy = f', "{self._eviction}"' * bool(self._eviction and tile != "ends")
        return f"tiles.load({source}, {tile}, {padding}{policy}){widened}"
