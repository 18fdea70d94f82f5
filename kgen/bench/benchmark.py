"""Who runs on an operator's cases, and how their results are judged."""

import importlib.metadata
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.autotune import Operator, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.tuner.accuracy import as_tuple

Run = Callable[[], Any]


@dataclass(frozen=True)
class Peer:
    prepare: Callable[..., Run | None]
    """Takes the operator's own arguments, and gives a call to time, or None if the peer does not support them."""
    package: str = "torch"
    compiles_ahead: bool = False
    """It compiles into a disk cache, and keeps no timings, so other processes can warm it up."""
    distribution: str | None = None
    """Its name on PyPI, where another project has a package of the same name."""

    @property
    def is_installed(self) -> bool:
        if self.distribution and not any(importlib.metadata.distributions(name=self.distribution)):
            return False
        return importlib.util.find_spec(self.package) is not None


class Verdict(NamedTuple):
    fault: str | None
    errors: Mapping[str, float] = {}
    """Against float64, by name, where kgen promises to stay near a peer's."""


Judge = Callable[[Any, float], Verdict]
"""Takes a result, and how many times the usual error it may have."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The functions take the operator's own arguments."""

    ours: Callable[..., Run]
    """Through the public function where there is one, so that its host time counts."""
    limit: Callable[..., tuple[str, Run]]
    """The plainest torch kernel that does as much work, and its name."""
    peers: Mapping[str, Peer]
    judge: Callable[..., Judge]
    is_case: Callable[[Workload], bool]
    """Which of the operator's workloads to measure unless told."""
    host_workload: Workload | None
    """So small that the GPU keeps up with the host."""
    more_cases: Sequence[Workload] = ()
    """To measure too, though `kgen tune` leaves them out."""
    opt_in: Callable[[Workload], Mapping[str, Any]] = field(default=lambda workload: {})
    """Options with which kgen is timed on the case a second time. They may change no tensor."""
    group: str | None = None
    """Operators of one group share a table and its means, under this name."""
    is_timed: bool = True
    """False for an operator that is only tuned, since another's cases include it."""
    arguments: Callable[[Job], Sequence[Any]] = field(default=lambda job: job.task().random_arguments())
    """What the functions take, if not the operator's own arguments."""
    topic: Callable[[Workload], str] = field(default=lambda workload: "")
    """Cases of one topic share a table and its means."""
    condition: Callable[..., object] = field(default=lambda *args: None)
    """`condition(workload, *args)` shapes the random inputs further, in place."""
    inputs: Callable[..., Sequence[Any]] | None = None
    """The arguments that a timed call reads, where peak memory is to be compared."""

    def opted_in(self, job: Job) -> Job | None:
        work = job.workload
        if not isinstance(work, Workload) or not (options := self.opt_in(work)):
            return None
        return Job(job.operator, replace(work, options={**work.options, **options}))


def compiled(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`torch.compile` of the function, for these arguments alone."""
    # Inductor may time its own configs. What it found while other processes kept the GPU busy must not be kept.
    options: Any = {"autotune_local_cache": False}
    # Its own code object for each case, or Dynamo would stop compiling after eight of them.
    name = "_".join(
        [function.__name__, *(f"{arg.shape}{arg.dtype}" if torch.is_tensor(arg) else str(arg) for arg in args)]
    )
    name = "".join(letter if letter.isalnum() else "_" for letter in name)
    copy = FunctionType(function.__code__.replace(co_name=name), function.__globals__, name, None, function.__closure__)
    return torch.compile(copy, dynamic=False, fullgraph=True, options=options)


def copy_of(moved_bytes: int, device: torch.device) -> tuple[str, Run]:
    """A limit: it reads half of these bytes, and writes the other half."""
    source = torch.empty(moved_bytes // 2, dtype=torch.uint8, device=device)
    return "copy", partial(torch.empty_like(source).copy_, source)


def runs_cute(tensor: Tensor) -> bool:
    """Whether it is on a GPU that the peers written in NVIDIA's CuTe DSL are made for: Hopper or later."""
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) >= (9, 0)


def judge_by_reference(operator: Operator, *args: Any) -> Judge:
    if operator.written:  # each run would start from what the last one left
        return lambda result, slack: Verdict(None)

    def judge(result: Any, slack: float) -> Verdict:
        parts = operator.sample(args, as_tuple(result))
        faults = (operator.expectation(part).fault(outputs, slack) for part, outputs in parts)
        return Verdict(next(filter(None, faults), None) or operator.verify(args, as_tuple(result)))

    return judge


def judge_by_errors(exact: Mapping[str, Tensor], cut: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Judge:
    """Measures each result's error, on the part that `cut` takes and `exact` has in float64."""
    rounding = torch.finfo(dtype).eps * (32 if dtype == torch.float32 else 2)

    def judge(result: Any, slack: float) -> Verdict:
        errors: dict[str, float] = {}
        for actual, (name, wanted) in zip(as_tuple(result), exact.items(), strict=True):
            error, size = (cut(actual.detach()) - wanted).abs(), wanted.abs().mean()
            errors |= {f"mean {name}": float(error.mean() / size), f"largest {name}": float(error.max() / size)}
            if not error.mean() <= slack * rounding * size:
                return Verdict(f"its {name} is off by {error.mean() / size:.2g} of its size")
        return Verdict(None, errors)

    return judge


def default_benchmark(operator: Operator) -> Benchmark:
    """For a user's operator: its reference is the peer, and the limit is a copy of its tensors' bytes."""

    def copy(*args: Any) -> tuple[str, Run]:
        tensors = [*filter(torch.is_tensor, args), *as_tuple(operator(*args))]
        return copy_of(sum(tensor.nbytes for tensor in tensors), tensors[0].device)

    def reference(*args: Any) -> Any:
        return operator.reference(*args)

    def compile_reference(*args: Any) -> Run | None:
        return partial(compiled(reference, *args), *args) if torch.cuda.is_available() else None

    return Benchmark(
        ours=lambda *args: partial(operator, *args),
        limit=copy,
        peers={
            "torch": Peer(lambda *args: partial(operator.reference, *args)),
            "torch.compile": Peer(compile_reference, compiles_ahead=True),
        },
        judge=partial(judge_by_reference, operator),
        is_case=lambda workload: True,
        host_workload=min(operator.workloads, key=lambda workload: math.prod(workload.shape), default=None),
    )
