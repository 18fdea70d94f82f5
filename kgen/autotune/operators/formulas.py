"""Plans a new shape without running the operator's Python again.

A server sees a new length on almost every call. Describing it and walking a variant takes hundreds of Python calls,
which do little but arithmetic on sizes. So when calls differ only in their sizes, that work is traced once into a
*formula*: a function from sizes and strides to grids, kernel arguments and the shapes to allocate.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kgen.autotune.operators.layouts import kind_of
from kgen.autotune.operators.plan import Plan, assemble
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.candidates import Candidate, candidate_with
from kgen.runtime import compat
from kgen.runtime.buffer import Buffer
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Call, evaluate_grid
from kgen.runtime.device import made_current
from kgen.runtime.specialisation import kind_of_integer
from kgen.runtime.symbols import Symbol, Trace

MOST_TRACES = 8
"""For each family. A formula whose guards hold for one shape alone is wasted, and this bounds the waste."""


class Planned(NamedTuple):
    plan: Plan
    outputs: Sequence[Buffer]
    names: Sequence[str]
    """Of the outputs."""


class Formula:
    def __init__(self, task: OperatorTask, candidate: Candidate, sizes: Sequence[int]) -> None:
        """Plans the task again, on Symbols. Raises if that fails, or ends in other launches than the candidate's."""
        trace = Trace(sizes)
        traced = OperatorTask(task.operator, _with_sizes(task.args, trace.inputs), task.device)
        _require(traced.bucket == task.bucket and not traced.is_empty)
        if not task.operator.bucket_names_strides:
            _require(kind_of(traced.args) == kind_of(task.args))
        walk = traced.walk(candidate.variant)
        same: Any = walk and candidate_with(candidate.variant, walk, candidate.configs)

        printer = _Printer(trace, [*traced.args, *traced.problem.outputs], [*task.args, *task.problem.outputs])
        launches = [printer.launch(*pair) for pair in zip(same.calls, candidate.calls, strict=True)]
        allocations = [printer.allocation(buffer) for buffer in printer.buffers_from(len(task.args))]
        self._evaluate = trace.function(f"[{', '.join(allocations)}], [{', '.join(launches)}]")
        self._launchers: list[Any] = candidate.load()
        self._slots, self._names, self._device = printer.slots, task.problem.output_names, task.device

    def plan(self, sizes: Sequence[int]) -> Planned | None:
        if (found := self._evaluate(*sizes)) is None:
            return None
        buffers, launches = found
        with made_current(self._device):
            steps = [one.bind(*launch, self._slots) for one, launch in zip(self._launchers, launches)]  # noqa: B905
        count = len(self._names)
        return Planned(assemble(buffers, steps, count, self._device), buffers[:count], self._names)


@dataclass
class _Family:
    formulas: list[Formula] = field(default_factory=list)
    traces: int = 0


class Formulas:
    """One operator's, by family: see `kgen.runtime.signature.without_sizes`."""

    def __init__(self) -> None:
        self._families: BoundedCache[_Family] = BoundedCache()

    def plan(self, family: Hashable, sizes: Sequence[int]) -> Planned | None:
        for formula in known.formulas if (known := self._families.get(family)) else ():
            if planned := formula.plan(sizes):
                return planned
        return None

    def learn(self, family: Hashable, sizes: Sequence[int], task: OperatorTask, candidate: Candidate) -> None:
        """Not from a family's first shape, so that a program whose shapes are fixed pays nothing."""
        if (known := self._families.get(family)) is None:
            self._families.remember(family, _Family())
        elif known.traces < MOST_TRACES and _is_launched_from_c(candidate):
            known.traces += 1
            try:
                known.formulas.append(Formula(task, candidate, sizes))
            except Exception as error:  # an operator's code may insist on real integers in any way
                known.traces = MOST_TRACES
                logging.getLogger("kgen").info("%s plans each new shape in full: %r", task.operator.name, error)


class _Printer:
    """Prints traced values as expressions. It reads the real ones beside them, and they must agree."""

    def __init__(self, trace: Trace, traced: Sequence[Any], real: Sequence[Any]) -> None:
        self._trace, self._count = trace, len(real)
        self._real = {one: other for one, other in zip(traced, real, strict=True) if type(one) is Buffer}
        self.slots = {buffer: slot for slot, buffer in enumerate(real) if type(buffer) is Buffer}

    def launch(self, traced: Call, real: Call) -> str:
        kernel, ours, theirs = real.kernel, traced.arguments, real.arguments
        _require(traced.kernel is kernel and ours.keys() == theirs.keys())
        run_time = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
        texts = {
            name: self._argument(ours[name], value) if name in run_time else self._constant(ours[name], value)
            for name, value in theirs.items()
        }
        grid = self._numbers(evaluate_grid(traced.grid, ours), evaluate_grid(real.grid, theirs))
        return f"({grid}, [{', '.join(texts[name] for name in kernel.arg_names)}])"

    def buffers_from(self, slot: int) -> list[Buffer]:
        return [traced for traced, real in self._real.items() if self.slots[real] >= slot]

    def allocation(self, traced: Buffer) -> str:
        real = self._real[traced]
        shape, strides = self._numbers(traced.shape, real.shape), self._numbers(traced.stride(), real.stride())
        dtype, zeroed = self._constant(traced.dtype, real.dtype), self._constant(traced.zeroed, real.zeroed)
        return f"{self._trace.name_of(Buffer)}({shape}, {dtype}, strides={strides}, zeroed={zeroed})"

    def _argument(self, traced: Any, real: Any) -> str:
        if type(traced) is Symbol:
            if type(real) is int:
                kind_of_integer(traced)  # for its guards, which keep the launch on this binary
            return self._number(traced, real)
        if isinstance(traced, tuple):
            return _tuple([self._argument(*pair) for pair in zip(traced, real, strict=True)])
        if type(traced) is Buffer:
            if traced not in self._real:  # a workspace
                self._real[traced], self.slots[real] = real, self._count
                self._count += 1
            _require(self._real[traced] is real)
            return self._trace.name_of(real)  # which from now on stands only for its slot
        if compat.is_descriptor(traced):
            self._argument(traced.base, real.base)
            self._constant(*(vars(one) | dict.fromkeys(("base", "shape", "strides")) for one in (traced, real)))
            shape, strides = self._numbers(traced.shape, real.shape), self._numbers(traced.strides, real.strides)
            copy, model = self._trace.name_of(compat.changed_descriptor), self._trace.name_of(real)
            return f"{copy}({model}, shape={shape}, strides={strides})"
        return self._constant(traced, real)

    def _numbers(self, traced: Sequence[Any], real: Sequence[Any]) -> str:
        return _tuple([self._number(*pair) for pair in zip(traced, real, strict=True)])

    def _number(self, traced: Any, real: Any) -> str:
        value = traced.value if type(traced) is Symbol else traced
        _require(type(value) is type(real) and value == real)
        return self._trace.name_of(traced)

    def _constant(self, traced: Any, real: Any) -> str:
        _require(traced is real or traced == real)  # which guards any Symbol inside
        return self._trace.name_of(real)


def _with_sizes(args: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    remaining = iter(sizes)

    def take(count: int) -> tuple[Any, ...]:
        return tuple([next(remaining) for _ in range(count)])

    return [replace(one, shape=take(one.ndim), strides=take(one.ndim)) if type(one) is Buffer else one for one in args]


def _is_launched_from_c(candidate: Candidate) -> bool:
    pairs = zip(candidate.calls, candidate.load(), strict=True)
    return all(launcher is not None and launcher.is_native and not call.hooks for call, launcher in pairs)


def _tuple(expressions: Sequence[str]) -> str:
    return f"({''.join(f'{expression}, ' for expression in expressions)})"


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError("it plans differently on traced sizes")
