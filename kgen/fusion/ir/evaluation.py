"""Computes a graph in torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kgen.fusion.ir.graph import Axes, Graph, Output
from kgen.fusion.ir.nodes import Node
from kgen.fusion.ir.operations import OPERATIONS


def sizes_of(graph: Graph, values: Sequence[Any]) -> list[int]:
    """Of the axes. The values are tensors or Buffers, and numbers."""
    sizes: dict[int | None, int] = {None: 1}
    for one, value in zip(graph.inputs, values, strict=True):
        for axis, size in () if one.axes is None else zip(one.axes, value.shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                raise ValueError(f"{one.name}, of shape {list(value.shape)}, does not fit the other tensors")
    return [sizes[axis] for axis in range(graph.rank)]


def shape_of(axes: Axes, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple([1 if axis is None else sizes[axis] for axis in axes])


def evaluate(
    graph: Graph,
    values: Sequence[Any],
    floats: torch.dtype = torch.float32,
    watch: Callable[[Node, Tensor], Tensor] = lambda node, value: value,
) -> list[Tensor]:
    """The outputs, with floats left in `floats`. `watch` sees each node's value, and may change it."""
    sizes, dims = sizes_of(graph, values), graph.reduced
    device = next(value.device for value in values if isinstance(value, Tensor))
    dtypes = {"float": floats, "int": torch.int64, "bool": torch.bool}
    row = [size if axis in dims else 1 for axis, size in enumerate(sizes)]
    given = {one.name: (one.axes, value) for one, value in zip(graph.inputs, values, strict=True)}

    def number(value: float, node: Node) -> Tensor:
        wide = torch.float64 if node.kind == "float" else dtypes[node.kind]
        return torch.full([1] * graph.rank, value, dtype=wide, device=device).to(dtypes[node.kind])

    def whole_rows(tensor: Tensor) -> Tensor:
        return tensor.expand([sizes[axis] if axis in dims else size for axis, size in enumerate(tensor.shape)])

    def compute(node: Node, *args: Tensor) -> Tensor:
        match node.op:
            case "input":
                axes, value = given[node.value]
                return number(value, node) if axes is None else _in_space(value, axes, graph.rank).to(dtypes[node.kind])
            case "constant" | "length":
                return number(math.prod(row) if node.op == "length" else node.value, node)
            case "column":
                return torch.arange(math.prod(row), device=device).view(row)
            case "sum":
                return whole_rows(args[0]).sum(dims, keepdim=True)
            case "max" | "first_max":
                return whole_rows(args[0]).amax(dims, keepdim=True)
            case "shift":
                scores = whole_rows(args[0].detach())
                return scores.amax(dims, keepdim=True).nan_to_num() if math.prod(row) else scores.sum(dims, True)
            case "gather":
                rows = [1 if axis in dims else size for axis, size in enumerate(sizes)]
                return args[0].expand(sizes).gather(dims[0], args[1].expand(rows))
        extra = [floats] if node.op == "to_float" else [node.value] if node.value else []
        return OPERATIONS[node.op].torch(*args, *extra)

    known: dict[Node, Tensor] = {}
    last_use = {arg: node for node in graph.nodes for arg in node.args} | {one.node: None for one in graph.outputs}
    for node in graph.nodes:
        known[node] = watch(node, compute(node, *(known[arg] for arg in node.args)))
        for arg in {arg for arg in node.args if last_use[arg] is node}:
            del known[arg]
    return [_as_output(graph, output, known[output.node], sizes) for output in graph.outputs]


def _in_space(tensor: Tensor, axes: Axes, rank: int) -> Tensor:
    own = sorted((axis, dim) for dim, axis in enumerate(axes) if axis is not None)
    order = [dim for _, dim in own] + [dim for dim, axis in enumerate(axes) if axis is None]
    return tensor.permute(order).reshape(
        [tensor.shape[axes.index(axis)] if axis in axes else 1 for axis in range(rank)]
    )


def _as_output(graph: Graph, output: Output, value: Tensor, sizes: Sequence[int]) -> Tensor:
    lacking = summed_axes(graph, output)
    value = value.expand([size if axis in (*output.axes, *lacking) else 1 for axis, size in enumerate(sizes)])
    value = value.sum(lacking, keepdim=True) if lacking else value
    order = [axis for axis in output.axes if axis is not None]
    order += [axis for axis in range(graph.rank) if axis not in order]
    return value.permute(order).reshape(shape_of(output.axes, sizes))


def lacking_axes(graph: Graph, axes: Axes) -> list[int]:
    """Those along which a tensor stays the same, while a kernel has a value for each element or for each row."""
    skipped = (*axes, *(() if graph.spans_row(axes) else graph.reduced))
    return [axis for axis in range(graph.rank) if axis not in skipped]


def summed_axes(graph: Graph, output: Output) -> list[int]:
    return lacking_axes(graph, output.axes) if output.summed else []
