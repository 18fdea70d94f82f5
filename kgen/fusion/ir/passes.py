"""Decides in which pass over a row each reduction is found, and as part of which running statistic.

A reduction that needs another's result would take a later pass. But statistics that *merge* can be found together:
a maximum with the sums that are shifted by it, and a mean with the squares around it.
"""

from typing import NamedTuple

from kgen.fusion.ir.nodes import LENGTH, REDUCTIONS, Node, apply, constant, in_order


class Statistic(NamedTuple):
    """A running state of kgen.primitives, and what it folds."""

    module: str
    operands: tuple[Node | None, ...]


class Passes:
    def __init__(self) -> None:
        self._depths: dict[Node, int] = {}
        self._sources: dict[Node, tuple[Statistic, int]] = {}

    def depth(self, node: Node | None) -> int:
        """How many passes must end before the node is known."""
        if node is None:
            return 0
        for new in in_order([node], stop=self._depths.__contains__):
            depth = max((self._depths[arg] for arg in new.args), default=0)
            if new.op in REDUCTIONS:
                self._sources[new] = source = self._source_of(new, depth)
                depth = self.pass_of(source[0])
            self._depths[new] = depth
        return self._depths[node]

    def pass_of(self, statistic: Statistic) -> int:
        return 1 + max(map(self.depth, statistic.operands))

    def sources(self, nodes: list[Node]) -> dict[Node, tuple[Statistic, int]]:
        """Each reduction's statistic, and its place in that."""
        found = {node: self._sources[node] for node in nodes if node.op in REDUCTIONS and self.depth(node)}
        weighted = [statistic for statistic, _ in found.values() if statistic.module == "weighted_sums"]
        for node, (statistic, place) in found.items():
            # A weighted sum has the softmax's own statistics too, and with one state each exp is taken once.
            scores = statistic.operands[0]
            if statistic.module == "online_softmax" and (
                same := [one for one in weighted if one.operands[0] is scores]
            ):
                own = Statistic("weighted_sums", (scores, None, None))
                found[node] = next((one for one in same if one.operands[2] is None), own), 2 * place
        return found

    def _source_of(self, node: Node, depth: int) -> tuple[Statistic, int]:
        (terms,) = node.args
        if node.op != "sum":
            return Statistic("online_softmax" if node.op == "shift" else "maxima", (terms,)), 0
        merging = _as_moments(terms) or _as_weighted(terms)
        return merging if merging and self.pass_of(merging[0]) <= depth else (Statistic("sums", (terms,)), 0)


def shifted(node: Node) -> Node | None:
    """x, if the node is x - shift(x)."""
    return node.args[0] if node.op == "sub" and node.args[1] is apply("shift", node.args[0]) else None


def exponentiated(node: Node) -> Node | None:
    """x, if the node is exp(x - shift(x))."""
    return shifted(node.args[0]) if node.op == "exp" else None


def _as_moments(terms: Node) -> tuple[Statistic, int] | None:
    if terms.op != "mul" or terms.args[0] is not terms.args[1] or terms.args[0].op != "sub":
        return None
    values, centre = terms.args[0].args
    mean = apply("sum", values) / LENGTH
    return (Statistic("moments", (values,)), 2) if centre in (mean, apply("detach", mean)) else None


def _as_weighted(terms: Node) -> tuple[Statistic, int] | None:
    scores, centred, rest, factors = None, None, constant(1), [terms]
    while factors:
        factor = factors.pop()
        if factor.op == "mul" and factor.args[0] is not factor.args[1]:
            factors += factor.args[::-1]
        elif scores is None and exponentiated(factor):
            scores = exponentiated(factor)
        elif centred is None and shifted(factor):
            centred = shifted(factor)
        else:
            rest *= factor
    if centred is None and rest.equals(1):
        return None if scores is None else (Statistic("online_softmax", (scores,)), 1)
    statistic = Statistic("weighted_sums", (scores, centred, None if rest.equals(1) else rest))
    return (statistic, 3 if centred else 2) if scores or centred else None
