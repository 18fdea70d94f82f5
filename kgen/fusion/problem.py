"""Lays a graph's tensors out as rows, and says which bucket a call is in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kgen.autotune import Buffer, Problem
from kgen.fusion.codegen.kernels import Kernels, kernels_of
from kgen.fusion.ir.evaluation import shape_of, sizes_of, summed_axes
from kgen.fusion.ir.graph import Axes, Graph
from kgen.fusion.ir.nodes import REDUCTIONS
from kgen.primitives.tiles import UNIT_STRIDE, untag
from kgen.rows import problem as rows
from kgen.rows.layout import Layout, arrange
from kgen.strides import dense_strides

_LEADER = "the leader"

Strides = Mapping[int | None, int]
"""By axis."""


@dataclass(frozen=True, kw_only=True)
class FusedProblem(Problem):
    kernels: Kernels
    rows: Layout
    arguments: Mapping[str, Any]
    """The kernels', less those of the accumulated outputs."""
    axis_sizes: Sequence[int]
    spilled: Mapping[str, tuple[Buffer, Axes]]
    """For each summed output that is not accumulated, a workspace with all of its terms."""


def outputs_of(graph: Graph, values: Sequence[Any]) -> list[Buffer]:
    """The values are tensors or Buffers, whose sizes may be symbolic."""
    sizes, order = sizes_of(graph, values), _leading_strides(graph, values)
    return [_dense(one.axes, sizes, {} if one.contiguous else order, one.dtype) for one in graph.outputs]


def describe(name: str, graph: Graph, values: Sequence[Any]) -> FusedProblem:
    for one, value in zip(graph.inputs, values, strict=True):
        if one.axes is not None and value.dtype != one.dtype:
            raise TypeError(f"{name} was traced with {one.name} as {one.dtype}, not {value.dtype}")
    sizes, outputs = sizes_of(graph, values), outputs_of(graph, values)
    ports = zip(graph.ports, (*values, *outputs), strict=True)
    tensors = {one.name: (value, one.axes) for one, value in ports if one.axes is not None}
    summed = {one.name: axes for one in graph.outputs if (axes := summed_axes(graph, one))}
    layout = _arranged(graph, sizes, tensors, may_peel=not any(graph.spans_row(tensors[one][1]) for one in summed))

    def is_same_down_a_run(output: str) -> bool:
        run_strides = layout.operands[output].row_strides[len(layout.shape.batch) :]
        return graph.spans_row(tensors[output][1]) and not any(untag(plain(stride)) for stride in run_strides)

    accumulated, spilled = tuple(filter(is_same_down_a_run, summed)), {}
    for output in (one for one in summed if one not in accumulated):
        whole: Axes = tuple(axis for axis in range(graph.rank) if axis in (*tensors[output][1], *summed[output]))
        spilled[output] = _dense(whole, sizes, _leading_strides(graph, values), torch.float32), whole
    if spilled:
        layout = _arranged(graph, sizes, tensors | spilled, may_peel=not accumulated)

    peeled = next((one for one in tensors if layout.operands[one].PEELED.value), None)
    kernels = kernels_of(name.removeprefix("fuse."), graph, peeled, accumulated)
    arguments = {one.name: value for one, value in zip(graph.inputs, values, strict=True)}
    arguments |= {one: layout.operands[one]._replace(ptr=buffer) for one, (buffer, _) in (tensors | spilled).items()}
    buffers = {one: buffer for one, (buffer, _) in tensors.items()}
    dtype = buffers[_by_size(graph, tensors)[0]].dtype
    words = rows.layout_words(layout, buffers, dtype) + [f"{one} accumulated" for one in accumulated]
    problem = FusedProblem(
        dtype=dtype,
        sizes=rows.sizes_of(layout),
        layout=", ".join(filter(None, [*words, graph.case])),
        outputs=outputs,
        kernels=kernels,
        rows=layout,
        arguments={kernels.parameters[one]: value for one, value in arguments.items() if one not in accumulated},
        axis_sizes=sizes,
        spilled=spilled,
    )
    vars(problem).update(output_names=[one.name for one in graph.outputs])  # it is frozen, but still new
    return problem


def plain(stride: Any) -> Any:
    return stride.value if stride is UNIT_STRIDE else stride


def _by_size(graph: Graph, tensors: Mapping[str, tuple[Any, Axes]]) -> list[str]:
    """Those with the most axes first, and of those the floating ones."""

    def rank(name: str) -> tuple[bool, int, bool]:
        value, axes = tensors[name]
        return graph.spans_row(axes), len({*axes} - {None}), value.dtype.is_floating_point

    return sorted(tensors, key=rank, reverse=True)


def _leading_strides(graph: Graph, values: Sequence[Any]) -> Strides:
    tensors = {
        one.name: (value, one.axes) for one, value in zip(graph.inputs, values, strict=True) if one.axes is not None
    }
    value, axes = tensors[_by_size(graph, tensors)[0]]
    return dict(zip(axes, value.stride(), strict=True))


def _dense(axes: Axes, sizes: Sequence[int], like: Strides, dtype: torch.dtype) -> Buffer:
    """With its dimensions in memory in the order of these strides. One that has none keeps its place."""
    shape = shape_of(axes, sizes)
    own = [0 if axis is None or size <= 1 else like.get(axis, 0) for axis, size in zip(axes, shape, strict=True)]
    return Buffer(shape, dtype, strides=dense_strides(shape, own))


def _arranged(graph: Graph, sizes: Sequence[int], tensors: Mapping[str, tuple[Buffer, Axes]], may_peel: bool) -> Layout:
    def in_space(buffer: Buffer, axes: Axes) -> Buffer:
        strides = dict(zip(axes, buffer.stride(), strict=True))
        shape = tuple([size if axis in strides else 1 for axis, size in enumerate(sizes)])
        own = tuple([strides.get(axis, 0) for axis in range(graph.rank)])
        return Buffer(shape, buffer.dtype, strides=own, misalignment=buffer.misalignment)

    buffers = {name: in_space(*tensors[name]) for name in _by_size(graph, tensors)}
    buffers[_LEADER] = leader = next(iter(buffers.values()))  # `arrange` follows the first, and sorts by the last
    per_row = [name for name, (_, axes) in tensors.items() if not graph.spans_row(axes)]
    layout = arrange(sizes, graph.reduced, buffers, per_row, may_peel=may_peel)
    has_rows = len(graph.reduced) < graph.rank or any(node.op in (*REDUCTIONS, "gather") for node in graph.nodes)
    if has_rows or len(layout.shape.reduced) == 1:
        return layout
    # All is one row, but with gaps. Finding each element would take a division, so its innermost dimension is the row.
    innermost = min(
        graph.reduced, key=lambda axis: leader.stride(axis) if sizes[axis] > 1 and leader.stride(axis) else math.inf
    )
    return arrange(sizes, [innermost], buffers, per_row, may_peel=may_peel)
