"""The checks that every operator should pass. They are derived from its definition."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kgen.autotune.operators import memcheck
from kgen.autotune.operators.declaration import Workload
from kgen.autotune.operators.defined import DefinedOperator
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.operator import Operator
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.accuracy import Expectation, as_tuple
from kgen.autotune.tuner.contest import fault_of, load_error
from kgen.autotune.tuner.tuning import plain_torch
from kgen.runtime import compat
from kgen.runtime.buffer import buffer_of, random_tensor
from kgen.runtime.device import default_device, goes_to_torch
from kgen.runtime.miscompiles import Miscompiled
from kgen.strides import memory_of

# A gradient comes through several roundings, where the reference's may come through fewer.
GRADIENT_SLACK = 4


def check_operator(operator: Operator, *checks: str) -> None:
    """Raises AssertionError for the first fault. It needs a GPU, or Triton's interpreter.

    Args:
        checks: By default, all of "variants", "gradients", "opcheck", "compile", "cuda_graph", "empty" and
            "memcheck". The first and the last run on each of the `edge_cases`, and the others on the smallest workload.
    """
    if unknown := [name for name in checks if name not in CHECKS]:
        raise ValueError(f"there is no check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    if goes_to_torch(default_device()):
        raise RuntimeError("no kernel would run: there is no GPU, and TRITON_INTERPRET=1 is not set")
    for name in () if memcheck.is_watched() else checks or CHECKS:
        for fault in CHECKS[name](operator):
            raise AssertionError(f"{operator.name} fails the check {name!r}: {fault}")


def smallest_workload(operator: Operator) -> Workload:
    if not (workloads := operator.workloads or operator.edge_cases):
        raise ValueError(f"{operator.name} declares neither workloads nor edge cases to check")
    return min(workloads, key=lambda workload: math.prod(workload.shape))


def tasks_to_check(operator: Operator) -> list[OperatorTask]:
    return [Job(operator, workload).task() for workload in operator.edge_cases or [smallest_workload(operator)]]


def _variants(operator: Operator) -> Iterator[str]:
    """Every candidate against the reference. The interpreter is slow, and takes only the first of each variant."""
    for task in tasks_to_check(operator):
        seen = set()
        for candidate in task.candidates:
            if compat.INTERPRETING and candidate.variant in seen:
                continue
            seen.add(candidate.variant)
            with plain_torch(task.device):
                fault = load_error(candidate) or fault_of(task, candidate)
            # The tuner passes over these, which are no fault of the operator's.
            if fault and not isinstance(fault, Miscompiled) and type(fault).__name__ != "OutOfResources":
                yield f"{candidate.variant} {candidate.config} on {task.summary()}: {fault}"


def _gradients(operator: Operator) -> Iterator[str]:
    """The backward rule against autograd through the reference, in float64."""
    if not isinstance(operator, DefinedOperator) or not operator.has_rule:
        return
    args = _arguments(operator)
    places = _differentiable(operator, args)
    generator = torch.Generator(default_device()).manual_seed(1)
    seeds = [random_tensor(buffer_of(output), generator) for output in as_tuple(operator(*_copies(args)))]

    def gradients(function: Callable[..., Any], *args: Any) -> Sequence[Tensor]:
        leaves = _copies(args, places)
        pairs = zip(as_tuple(function(*leaves)), seeds, names, strict=True)
        kept = [(output, seed.to(output.dtype)) for output, seed, name in pairs if name not in skipped]
        ends, own_seeds = zip(*kept, strict=True)
        return torch.autograd.grad(ends, [leaves[place] for place in places], own_seeds, materialize_grads=True)

    skipped, names = operator.definition.nondifferentiable, operator.task(args).problem.output_names
    expected = Expectation(lambda *args: gradients(operator.reference, *args), args)
    if fault := expected.fault(gradients(operator, *args), GRADIENT_SLACK):
        yield f"of a gradient, {fault}"


def _opcheck(operator: Operator) -> Iterator[str]:
    if not isinstance(operator, DefinedOperator) or operator.op is None:
        return
    args = _arguments(operator)
    has_float8 = any(
        tensor.is_floating_point() and tensor.element_size() == 1 for tensor in as_tuple(operator(*_copies(args)))
    )
    # The other tests compare and differentiate with operators that torch lacks for float8.
    tests: Any = {"test_utils": ["test_autograd_registration", "test_faketensor"]} if has_float8 else {}
    flat = operator.parameters.flatten(_copies(args, _differentiable(operator, args)))
    results = torch.library.opcheck(operator.op.overload, tuple(flat), raise_exception=False, **tests)
    yield from (f"{test}: {result}" for test, result in results.items() if result != "SUCCESS")


def _compile(operator: Operator) -> Iterator[str]:
    if not isinstance(operator, DefinedOperator) or operator.op is None:
        return
    args = _arguments(operator)
    places = [place for place, value in enumerate(args) if isinstance(value, Tensor)]

    def call(*tensors: Tensor) -> Any:
        by_place = dict(zip(places, tensors))  # noqa: B905
        return operator(*[by_place.get(place, value) for place, value in enumerate(args)])

    torch.compiler.reset()
    compiled, eager = _copies(args), _copies(args)
    found = torch.compile(call, backend="aot_eager", fullgraph=True)(*(compiled[place] for place in places))
    yield from _differences(_results(operator, found, compiled), _results(operator, operator(*eager), eager))


def _cuda_graph(operator: Operator) -> Iterator[str]:
    if compat.INTERPRETING:
        return
    captured, fresh, graph = _arguments(operator), _arguments(operator, seed=1), torch.cuda.CUDAGraph()
    operator(*captured)
    with torch.cuda.graph(graph):
        found = operator(*captured)
    for old, new in zip(captured, fresh, strict=True):
        if isinstance(old, Tensor):
            memory_of(old).copy_(memory_of(new))
    graph.replay()
    yield from _differences(_results(operator, found, captured), _results(operator, operator(*fresh), fresh))


def _empty(operator: Operator) -> Iterator[str]:
    workload = smallest_workload(operator)
    args = Job(operator, replace(workload, shape=(0, *workload.shape[1:]))).task().random_arguments()
    with plain_torch(default_device()):
        wanted = as_tuple(operator.reference(*_copies(args)))
    yield from _differences(as_tuple(operator(*args)), wanted)


def _memcheck(operator: Operator) -> Iterator[str]:
    if not compat.INTERPRETING and isinstance(operator, DefinedOperator):
        yield from memcheck.faults(operator, tasks_to_check(operator))


def _arguments(operator: Operator, seed: int = 0) -> list[Any]:
    return Job(operator, smallest_workload(operator)).task().random_arguments(seed)


def _differentiable(operator: DefinedOperator, args: Sequence[Any]) -> list[int]:
    is_float = [isinstance(value, Tensor) and value.is_floating_point() for value in args]
    fixed = [
        place for place, name in enumerate(operator.parameters.names) if name in operator.definition.nondifferentiable
    ]
    places = (place for place in range(len(args)) if place not in (*operator.written, *fixed))
    return [place for place in places if operator.has_rule and is_float[place]]


def _copies(args: Sequence[Any], leaves: Sequence[int] = ()) -> list[Any]:
    def copy(tensor: Tensor) -> Tensor:
        return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    copies = [copy(value) if isinstance(value, Tensor) else value for value in args]
    return [value.requires_grad_() if place in leaves else value for place, value in enumerate(copies)]


def _results(operator: Operator, result: Any, args: Sequence[Any]) -> list[Tensor]:
    return [*as_tuple(result), *(args[place] for place in operator.written if args[place] is not None)]


def _differences(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> Iterator[str]:
    for place, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError as error:
            yield f"result {place} differs: {error}"


CHECKS: dict[str, Callable[[Operator], Iterator[str]]] = {
    "variants": _variants,
    "gradients": _gradients,
    "opcheck": _opcheck,
    "compile": _compile,
    "cuda_graph": _cuda_graph,
    "empty": _empty,
    "memcheck": _memcheck,
}
