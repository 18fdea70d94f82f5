"""How the tuner checks a fused function: on which inputs, on which rows, and with what tolerance."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.tuner.accuracy import Expectation, errors_of
from kgen.fusion.ir.evaluation import evaluate, sizes_of, summed_axes
from kgen.fusion.ir.graph import Graph, parsed
from kgen.fusion.ir.nodes import REDUCTIONS, Node
from kgen.rows.corners import ELEMENTS_IN_A_CORNER
from kgen.strides import memory_of

ELEMENTS_AT_ONCE = 1 << 22
# Four steps of float32.
NOISE = 2**-21
ENOUGH_NUMBERS = 0.95
_EXACT = "input constant length neg abs where max first_max shift detach maximum minimum clamp_min clamp_max sign"
_EXACT += " floor ceil trunc round to_float to_half gather nan_if_infinite"

Filling = Callable[[Tensor], Tensor]
"""Turns a tensor of normal values, or of zeros if they are integers, into another kind of input. It works in place."""

_OF_FLOATS: list[Filling] = [
    lambda x: x,
    lambda x: x.abs_().add_(0.1),
    lambda x: x.sigmoid_().mul_(0.9).add_(0.05),
    lambda x: x.abs_().add_(1.5),
    lambda x: x.abs_().add_(0.1).neg_(),
    lambda x: x.mul_(0.01),
]


def _free_axes(graph: Graph) -> list[int]:
    """Those along which a piece of the inputs gives a piece of the outputs."""
    has_rows = any(node.op in (*REDUCTIONS, "gather", "column", "length") for node in graph.nodes)
    return [axis for axis in range(graph.rank) if not (has_rows and axis in graph.reduced)]


def _cut(ports: Sequence[Any], values: Sequence[Any], axis: int, start: int, length: int) -> list[Any]:
    pairs = zip(ports, values, strict=True)
    return [
        value.narrow(one.axes.index(axis), start, length) if axis in (one.axes or ()) else value for one, value in pairs
    ]


def _corner(graph: Graph, ports: Sequence[Any], values: Sequence[Any], last: bool) -> Sequence[Any]:
    """The first rows or the last, where the ragged tile is. The ports start with the graph's inputs."""
    sizes, free = sizes_of(graph, values[: len(graph.inputs)]), _free_axes(graph)
    room = ELEMENTS_IN_A_CORNER // max(1, math.prod(size for axis, size in enumerate(sizes) if axis not in free))
    for axis in reversed(free):
        length = min(sizes[axis], max(1, room))
        values, room = _cut(ports, values, axis, sizes[axis] - length if last else 0, length), room // max(1, length)
    return values


def sample(args: Sequence[Any], outputs: Sequence[Tensor]) -> Iterator[tuple[Sequence[Any], Sequence[Tensor]]]:
    """A sum over all rows is checked whole, and the other outputs in two corners."""
    graph, values = parsed(args[0]), args[1:]
    for is_summed in False, True:
        own = {
            one: out
            for one, out in zip(graph.outputs, outputs, strict=True)
            if bool(summed_axes(graph, one)) == is_summed
        }
        part = replace(graph, outputs=tuple(own))
        if own and (is_summed or math.prod(sizes_of(graph, values)) <= ELEMENTS_IN_A_CORNER):
            yield (part.text, *values), [*own.values()]
        elif own:
            for last in False, True:
                cut = _corner(part, (*graph.inputs, *own), (*values, *own.values()), last)
                yield (part.text, *cut[: len(values)]), cut[len(values) :]


def _in_pieces(graph: Graph, values: Sequence[Any], compute: Callable[[Sequence[Any]], list[Tensor]]) -> list[Tensor]:
    sizes = sizes_of(graph, values)
    axis = max(_free_axes(graph), key=sizes.__getitem__, default=None)
    if axis is None or sizes[axis] < 2 or math.prod(sizes) <= ELEMENTS_AT_ONCE:
        return compute(values)
    spans = (0, sizes[axis] // 2), (sizes[axis] // 2, sizes[axis] - sizes[axis] // 2)
    halves = [_in_pieces(graph, _cut(graph.inputs, values, axis, *span), compute) for span in spans]
    return [
        torch.cat(pair, one.axes.index(axis))
        if axis in one.axes
        else pair[0] + pair[1]
        if axis in summed_axes(graph, one)
        else pair[0]
        for one, *pair in zip(graph.outputs, *halves, strict=True)
    ]


class FusedExpectation(Expectation):
    """The graph in float64, with only its casts to half types kept.

    A user's maths may cancel, or round a value that lies on an edge, where any two right answers differ by much. So
    beside float32's own error, the tolerance has that of runs in which every step is off by a few last bits.
    """

    def __init__(self, text: str, *values: Any) -> None:
        graph = parsed(text)
        generator = torch.Generator(next(value.device for value in values if isinstance(value, Tensor)))

        def noisy(amount: float, node: Node, value: Tensor) -> Tensor:
            if not amount or node.kind != "float" or node.op in _EXACT.split():
                return value
            signs = torch.randint(2, value.shape, generator=generator, device=value.device, dtype=torch.bool)
            return value * torch.where(signs, 1 + amount, 1 - amount)

        def run(floats: torch.dtype, amount: float = 0) -> list[Tensor]:
            generator.manual_seed(0)
            return _in_pieces(graph, values, partial(evaluate, graph, floats=floats, watch=partial(noisy, amount)))

        natives = [value.to(one.dtype).double() for value, one in zip(run(torch.float32), graph.outputs, strict=True)]
        pairs = zip(natives, run(torch.float64), strict=True)
        self._exact = [exact.double().where(native.isfinite(), native) for native, exact in pairs]
        self._dtypes = [one.dtype if one.dtype.is_floating_point else torch.float64 for one in graph.outputs]
        self._torch_errors = [
            torch.stack([errors_of(value.where(value.isfinite(), exact), exact) for value in found]).amax(0)
            for exact, *found in zip(
                self._exact, natives, run(torch.float64, NOISE), run(torch.float64, -NOISE), strict=True
            )
        ]

    def fault(self, outputs: Sequence[Tensor], slack: float = 1) -> str | None:
        return super().fault([output.double() for output in outputs], slack)


def condition(text: str, *values: Any) -> None:
    """Looks for inputs on which the indices are valid and the results are numbers, since NaN would check nothing."""
    graph = parsed(text)
    corner = _corner(graph, graph.inputs, values, last=False)
    integers = [node.value for node in graph.nodes if node.op == "constant" and node.kind == "int"]
    integers += [value for value in values if type(value) is int]
    options: dict[int, list[Filling]] = {}
    for place, one in enumerate(graph.inputs):
        if one.axes is not None and one.dtype.is_floating_point:  # a row's statistic is mostly a sum of squares or exps
            options[place] = _OF_FLOATS if graph.spans_row(one.axes) else _OF_FLOATS[1:] + _OF_FLOATS[:1]
        elif one.axes is not None and one.dtype != torch.bool:
            fitting = [abs(number) for number in (1, 0, 2, *integers) if abs(number) <= torch.iinfo(one.dtype).max]
            options[place] = [partial(Tensor.fill_, value=number) for number in dict.fromkeys(fitting)]

    def score(chosen: dict[int, Filling]) -> float:
        return _share_of_numbers(
            graph, [chosen[at](one.clone()) if at in chosen else one for at, one in enumerate(corner)]
        )

    best = {place: own[0] for place, own in options.items()}
    changes = [{place: filling for place in options if filling in options[place]} for filling in _OF_FLOATS[1:]]
    changes += [{place: filling} for place, own in options.items() for filling in own] * 2
    share = score(best)
    for change in changes:
        if share < ENOUGH_NUMBERS and (other := score(best | change)) > share:
            best, share = best | change, other
    if share < 0:
        raise ValueError("kgen cannot make up valid indices to tune this function on: pass the indices themselves in")
    if share < 0.1:
        message = "a fused function is infinite or NaN on every kind of input that kgen tried, so its check is weak"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    for place, filling in best.items():
        filling(memory_of(values[place]))


def _share_of_numbers(graph: Graph, values: Sequence[Any]) -> float:
    """Of the output that has fewest. It is -1 if an index is out of range, which on a GPU would end the process."""
    indices = {node.args[1] for node in graph.nodes if node.op == "gather"}
    sizes, faults = sizes_of(graph, values), []

    def made_valid(node: Node, value: Tensor) -> Tensor:
        if node not in indices:
            return value
        valid = value.clamp(0, sizes[graph.reduced[0]] - 1)
        faults.append(not valid.equal(value))
        return valid

    outputs = evaluate(graph, values, watch=made_valid)
    shares = [(out.isfinite().float() + out.isinf() / 2).mean().item() for out in outputs if out.numel()]
    return -1 if any(faults) else min(shares, default=1)
