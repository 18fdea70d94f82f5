"""Rewrites a graph into one that gives the same values with fewer passes, or with cheaper instructions."""

from functools import reduce
from typing import NamedTuple

import torch

from kgen.fusion.ir.graph import Graph
from kgen.fusion.ir.nodes import COLUMN, Node, apply, constant, in_order
from kgen.fusion.ir.operations import OPERATIONS
from kgen.fusion.ir.passes import Passes, exponentiated, shifted

MOST_TERMS = 8
_WIDEST = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}


def optimised(graph: Graph) -> Graph:
    for step in (
        _with_gathers_loaded,
        _with_exact_quotients,
        _with_sums_expanded,
        with_reciprocals,
        _with_exact_products,
    ):
        graph = step(graph)
    return graph


def with_reciprocals(graph: Graph) -> Graph:
    """A row is multiplied by a reciprocal, which is found once. Arithmetic on constants is done here."""

    def rule(old: Node, node: Node) -> Node:
        if node.op == "div" and graph.varies_in_row(node.args[0]) and not graph.varies_in_row(node.args[1]):
            return node.args[0] * _folded(1 / node.args[1])
        return _folded(node)

    return graph.rewritten(rule)


def _folded(node: Node) -> Node:
    if node.op not in OPERATIONS or any(arg.op != "constant" for arg in node.args):
        return node
    args = [torch.tensor(arg.value, dtype=_WIDEST[arg.kind], device="cpu") for arg in node.args]
    extra = [torch.float64] if node.op == "to_float" else [node.value] if node.value else []
    return constant(OPERATIONS[node.op].torch(*args, *extra).item(), node.kind)


def _with_gathers_loaded(graph: Graph) -> Graph:
    """gather(f(x), index) becomes f(gather(x, index)), which loads one element and takes no pass."""

    def rule(old: Node, node: Node) -> Node:
        if node.op != "gather":
            return node
        values, index = node.args
        picked = {COLUMN: index}
        for one in in_order([values], stop=lambda one: one is COLUMN or not graph.varies_in_row(one)):
            args = tuple(picked.get(arg, arg) for arg in one.args)
            picked[one] = Node(one.op, args, one.kind, one.value) if args else Node("gather", (one, index), one.kind)
        return picked.get(values, values)

    return graph.rewritten(rule)


def _with_exact_quotients(graph: Graph) -> Graph:
    """Where a quotient is rounded or compared, its last bit counts: x / x must be 1."""
    steps = [node for node in graph.nodes if node.op in OPERATIONS and OPERATIONS[node.op].is_step]
    exact = {*in_order(steps, stop=lambda node: node.op not in OPERATIONS)}
    return graph.rewritten(lambda old, node: apply("div_rn", *node.args) if old in exact and old.op == "div" else node)


def _with_exact_products(graph: Graph) -> Graph:
    """With x = a * b, a fused multiply-add would make x - max(x) the product's rounding error where it must be 0."""
    exact = set()
    for node in graph.nodes:
        for term, other in (node.args, node.args[::-1]) if node.op in ("add", "sub") else ():
            while term.op in ("neg", "detach"):
                term = term.args[0]
            if term.op == "mul" and term.kind == "float" and graph.varies_in_row(term) and term in in_order([other]):
                exact.add(term)
    return graph.rewritten(lambda old, node: apply("mul_rn", *node.args) if old in exact else node)


class _Term(NamedTuple):
    coefficient: Node
    """The same for a whole row."""
    factors: tuple[Node, ...]


def _is_stable(terms: list[_Term], parted: list[list[_Term]]) -> bool:
    """sum(a) - sum(b) cancels where both are huge, as masked logits are. Not so if softmax(a) weighs them both."""
    if not any(shifted(factor) or exponentiated(factor) for term in terms for factor in term.factors):
        return False  # outside a softmax a coefficient may be infinite, and inf * sum(x) is not sum(inf * x)
    if len(parted) != 1:
        return not parted
    centred = {shifted(factor) for term in parted[0] for factor in term.factors} - {None}
    return any(all(scores in map(exponentiated, term.factors) for term in terms) for scores in centred)


def _with_sums_expanded(graph: Graph) -> Graph:
    """Takes a row's statistics out of a sum that waits for them, if that saves a pass. With d = x - max(x), entropy is

        -sum(exp(d) / s * (d - log s)) = -sum(exp(d) * d) / s + log s * sum(exp(d)) / s

    and each sum on the right merges as a softmax's does.
    """
    passes, parted = Passes(), list[list[_Term]]()

    def terms_of(node: Node, depth: int) -> list[_Term] | None:
        if not graph.varies_in_row(node):
            return [_Term(node, ())]
        if passes.depth(node) < depth or shifted(node) or exponentiated(node):
            return [_Term(constant(1), (node,))]
        if node.op == "neg":
            return terms_of(node.args[0] * -1, depth)
        if node.op == "div" and not graph.varies_in_row(node.args[1]):
            return terms_of(node.args[0] * (1 / node.args[1]), depth)
        if node.op not in ("add", "sub", "mul"):
            return None
        if not (left := terms_of(node.args[0], depth)) or not (right := terms_of(node.args[1], depth)):
            return None
        if node.op == "mul":
            found = [_Term(a.coefficient * b.coefficient, a.factors + b.factors) for a in left for b in right]
        elif any(shifted(factor) or exponentiated(factor) for term in left + right for factor in term.factors):
            found = left + [_Term(-term.coefficient, term.factors) if node.op == "sub" else term for term in right]
            parted.extend([found] * all(map(graph.varies_in_row, node.args)))
        else:
            return None  # sum(x - mean) would cancel far worse as sum(x) - n * mean
        return found if len(found) <= MOST_TERMS else None

    def rule(old: Node, node: Node) -> Node:
        if node.op == "exp" and (logits := node.args[0]).op == "sub" and shifted(logits.args[0]):
            if logits.args[1].op == "log":  # exp(log_softmax(x)) is softmax(x)
                return apply("exp", logits.args[0]) / logits.args[1].args[0]
            return node
        if node.op != "sum" or node.kind != "float" or not (depth := passes.depth(node.args[0])):
            return node
        coefficients: dict[Node, Node] = {}
        parted.clear()
        if not (terms := terms_of(node.args[0], depth)) or not _is_stable(terms, parted):
            return node
        for coefficient, factors in terms:
            total = apply("sum", reduce(Node.__mul__, factors, constant(1)))
            coefficients[total] = coefficients[total] + coefficient if total in coefficients else coefficient
        expanded = reduce(Node.__add__, (total * coefficient for total, coefficient in coefficients.items()))
        return expanded if passes.depth(expanded) < passes.depth(node) else node

    return graph.rewritten(rule)
