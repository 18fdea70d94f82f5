"""Wherever a formula's guards hold, it gives what planning in full gives. Nothing is compiled here."""

import math
import random
from fractions import Fraction

import pytest
import torch

from kgen.autotune import Buffer
from kgen.autotune.operators.formulas import Formula
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.plan import TorchStep, _Slots
from kgen.autotune.operators.registry import operators
from kgen.autotune.tuner.candidates import Candidate, candidate_with
from kgen.runtime import compat
from kgen.runtime.call import evaluate_grid
from kgen.runtime.specialisation import specialisation
from kgen.runtime.symbols import Trace


def sizes_of(task):
    return [size for one in task.args if isinstance(one, Buffer) for size in (*one.shape, *one.stride())]


def plain(value, slots):
    if compat.is_descriptor(value):
        return plain([*vars(value).values()], slots)
    if isinstance(value, tuple | list):
        return [plain(element, slots) for element in value]
    return f"slot {slots[value]}" if isinstance(value, Buffer) else value


def described(buffers):
    return [(one.shape, one.stride(), one.dtype, one.zeroed) for one in buffers]


def in_full(task, candidate):
    slots = _Slots([*task.args, *task.problem.outputs])
    for call in candidate.calls:
        plain([*call.arguments.values()], slots)
    launches = [
        (evaluate_grid(call.grid, call.arguments), [call.arguments[name] for name in call.kernel.arg_names])
        for call in candidate.calls
    ]
    return described([*task.problem.outputs, *slots.workspaces]), plain(launches, slots)


def binaries(candidate):
    return [(call.kernel, specialisation(call.kernel, call.arguments)) for call in candidate.calls]


def neighbours(task, rng):
    lengths = sorted({size for one in task.args if isinstance(one, Buffer) for size in one.shape if size > 1})
    for size in lengths:
        for step in (1, -8, 16 * rng.randint(-3, 3), rng.randint(-40, 40)):
            if other := task._resized({size: max(1, size + step)}):
                yield other


@pytest.mark.parametrize("name", operators())
def test_a_formula_agrees_with_planning_in_full(name, monkeypatch):
    monkeypatch.setattr(Candidate, "load", lambda self: [])
    operator, rng, served, offered = operators()[name], random.Random(0), set(), set()
    for workload in [*operator.edge_cases, *rng.sample(operator.workloads, min(6, len(operator.workloads)))]:
        task = Job(operator, workload).task(torch.device("cpu"))
        others = list(neighbours(task, rng))
        for candidate in {one.variant: one for one in task.candidates}.values():
            if any(isinstance(call, TorchStep) for call in candidate.calls):
                continue  # only what is launched from C gets a formula
            formula = Formula(task, candidate, sizes_of(task))
            offered.add(candidate.variant)
            assert formula._evaluate(*sizes_of(task))
            for other in others:
                if found := formula._evaluate(*sizes_of(other)):
                    same = candidate_with(candidate.variant, other.walk(candidate.variant), candidate.configs)
                    assert (described(found[0]), plain(found[1], formula._slots)) == in_full(other, same)
                    assert binaries(same) == binaries(candidate)
                    served.add(candidate.variant)
    assert served == offered


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n + 1 if isinstance(n, int) and n % 64 else n,
        lambda n: -(-n // 7) + min(n, 650) * round(900 / n) + math.ceil(n / 3) + (n - 1).bit_length(),
        lambda n: {640: 1}.get(n, n),
        lambda n: len(range(n)) + len(f"{n:b}".strip("0")),
        lambda n: n * Fraction(1, 2) == 320,
    ],
    ids=["isinstance", "arithmetic", "hash", "index and format", "another kind of number"],
)
def test_a_traced_function_is_right_or_gives_up(function):
    trace = Trace([640])
    traced = trace.function(trace.name_of(function(*trace.inputs)))
    assert traced(640) == function(640)
    assert [n for n in range(1, 2000) if traced(n) not in (None, function(n))] == []
