"""The graphs that training needs: a forward pass that also gives its rows' statistics, and a backward pass."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from kgen.fusion.ir import gradient
from kgen.fusion.ir.evaluation import lacking_axes
from kgen.fusion.ir.graph import Graph, Input, fresh_name, parsed
from kgen.runtime.source import digest


class Backward(NamedTuple):
    graph: Graph
    of: dict[str, int]
    """For each input that has a gradient, its place among the outputs."""


class Training:
    def __init__(self, text: str, wanted: tuple[str, ...]) -> None:
        """`wanted` names the inputs that require a gradient."""
        self.graph = graph = parsed(text)
        self._wanted, active = wanted, gradient.differentiable(graph, wanted)
        self._backwards: dict[tuple[tuple[int, ...], bool], Backward] = {}
        self.seeds: dict[int, Input] = {}
        """The gradient of each output that has one, by that output's place."""
        self.repeats: dict[int, list[int]] = {}
        """The axes along which a kernel computes such an output again and again, and would count its gradient."""
        taken = [name for one in graph.inputs for name in (one.name, f"d{one.name}")]
        for place, output in enumerate(graph.outputs):
            if output.node in active:
                self.repeats[place] = repeats = [] if output.summed else lacking_axes(graph, output.axes)
                taken.append(name := fresh_name(f"d{output.name}", taken))
                self.seeds[place] = Input(name, torch.float32 if repeats else output.dtype, output.axes)

    @cached_property
    def _whole(self) -> Graph:
        return self._derived(tuple(self.seeds)).graph

    @cached_property
    def forward(self) -> Graph:
        statistics = gradient.statistics_for(self.graph, self._whole)
        return _as_own_case(replace(self.graph, outputs=(*self.graph.outputs, *statistics)))

    @cached_property
    def saved(self) -> set[str]:
        """The inputs that any backward pass may need. One that is differentiated again cannot use the statistics."""
        names = {one.name for one in self._whole.without_unused_inputs().inputs}
        needs_sizes = len(self.seeds) > 1  # which the gradient of an unused output would have given
        return {one.name for one in self.graph.inputs if one.name in names or needs_sizes}

    def backward(self, used: tuple[int, ...], with_statistics: bool = True) -> Backward:
        """For when the outputs at these places have gradients."""
        if (used, with_statistics) not in self._backwards:
            graph, of = self._derived(used)
            if with_statistics:
                graph = gradient.loading(graph, self.forward.outputs[len(self.graph.outputs) :])
            self._backwards[used, with_statistics] = Backward(_as_own_case(graph.without_unused_inputs()), of)
        return self._backwards[used, with_statistics]

    def _derived(self, used: Sequence[int]) -> Backward:
        seeds = {self.graph.outputs[place]: self.seeds[place] for place in used}
        graph, inputs = gradient.backward_of(self.graph, self._wanted, seeds)
        # The terms of a sum, as of a residual and what is added to it, share one gradient.
        kinds = [(one.node, one.dtype, one.axes) for one in graph.outputs]
        distinct = [*dict.fromkeys(kinds)]
        outputs = tuple(graph.outputs[kinds.index(kind)] for kind in distinct)
        return Backward(replace(graph, outputs=outputs), dict(zip(inputs, map(distinct.index, kinds), strict=True)))


def _as_own_case(graph: Graph) -> Graph:
    """Which gradients are wanted and given is part of the bucket."""
    names = [one.name for one in graph.ports]
    return replace(graph, case=f"case_{digest([graph.case, *names])[:6]}")


training_for = lru_cache(1024)(Training)
