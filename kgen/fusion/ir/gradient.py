"""Derives the graph of a backward pass, by reverse-mode differentiation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from kgen.fusion.ir.graph import Graph, Input, Output, fresh_name
from kgen.fusion.ir.nodes import COLUMN, REDUCTIONS, Node, apply, argmax, compare, where
from kgen.fusion.ir.operations import OPERATIONS
from kgen.fusion.ir.rewriting import with_reciprocals


def differentiable(graph: Graph, wanted: Collection[str]) -> set[Node]:
    """The nodes from which a gradient flows to one of these inputs."""
    found = {one.node for one in graph.inputs if one.name in wanted}
    for node in graph.nodes:
        flows = node.op in ("sum", "max", "first_max", "gather") or (
            node.op in OPERATIONS and OPERATIONS[node.op].derivative
        )
        if flows and node.kind == "float" and found.intersection(node.args):
            found.add(node)
    return found


def backward_of(graph: Graph, wanted: Collection[str], seeds: Mapping[Output, Input]) -> tuple[Graph, list[str]]:
    """Also gives the inputs whose gradients are its outputs. `seeds` has the gradient of each output that was used.

    A value that rows share, such as a weight, gets a gradient in each of those rows. They are added only at the end.
    """
    active = differentiable(graph, wanted)
    by_element, by_row = defaultdict[Node, list[Node]](list), defaultdict[Node, list[Node]](list)
    for output, seed in seeds.items():
        (by_element if graph.spans_row(output.axes) else by_row)[output.node].append(seed.node)

    def total(node: Node) -> Node | None:
        parts = by_element[node]
        if parts and not graph.varies_in_row(node):
            parts = [apply("sum", reduce(Node.__add__, parts))]
        return reduce(Node.__add__, parts) if (parts := parts + by_row[node]) else None

    for node in reversed(graph.nodes):
        if node in active and node.args and (gradient := total(node)):
            is_by_element = node.op not in OPERATIONS or graph.varies_in_row(node)
            for arg, part in zip(node.args, _through(node, gradient), strict=True):
                if arg in active and part:
                    (by_element if is_by_element else by_row)[arg].append(part)

    found = {one: gradient for one in graph.inputs if one.name in wanted and (gradient := total(one.node))}
    outputs = [Output(f"d{one.name}", one.dtype, one.axes or (), node, summed=True) for one, node in found.items()]
    backward = replace(graph, inputs=(*graph.inputs, *seeds.values()), outputs=tuple(outputs))
    return with_reciprocals(backward), [one.name for one in found]


def _through(node: Node, gradient: Node) -> Iterable[Any]:
    if node.op == "sum":
        return [gradient]
    if node.op == "max":  # equal maxima share it
        is_top = apply("to_float", compare("eq", node.args[0], node), kind="float")
        return [is_top * (gradient / apply("sum", is_top))]
    if node.op == "first_max":
        return [where(compare("eq", COLUMN, argmax(node.args[0])), gradient, 0)]
    if node.op == "gather":
        return [where(compare("eq", COLUMN, node.args[1]), gradient, 0), None]
    derivative: Any = OPERATIONS[node.op].derivative
    parts = derivative(gradient, node, *node.args)
    return parts if isinstance(parts, tuple) else [parts, *[None] * (len(node.args) - 1)]


def statistics_for(graph: Graph, backward: Graph) -> list[Output]:
    """The reductions of the forward pass that the backward one should load, and not find again."""
    # A maximum whose place is wanted is found again: the tuner could not make up one that an element equals.
    sought = {arg for node in backward.nodes for arg in node.args if node.op == "eq"}
    own, needed, pending = {*graph.nodes} - sought, set[Node](), [output.node for output in backward.outputs]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += () if node in own and node.op in REDUCTIONS else node.args
    axes = tuple(axis for axis in range(graph.rank) if axis not in graph.reduced)
    taken, saved = [one.name for one in backward.ports + graph.ports], []
    for node in graph.nodes:
        if node in needed and node in own and node.op in REDUCTIONS:
            taken.append(name := fresh_name(graph.names.get(node, "row_sum" if node.op == "sum" else "row_max"), taken))
            saved.append(Output(name, torch.float32 if node.kind == "float" else torch.int64, axes, node))
    return saved


def loading(backward: Graph, statistics: Iterable[Output]) -> Graph:
    inputs = {one.node: Input(one.name, one.dtype, one.axes) for one in statistics}
    loaded = backward.rewritten(lambda old, node: inputs[old].node if old in inputs else node)
    return replace(loaded, inputs=(*loaded.inputs, *inputs.values()))
