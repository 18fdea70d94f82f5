"""A benchmark's results, and the ratios drawn from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

LARGE_BYTES = 32 << 20
"""From here on, a call is bound by memory and not by the launch."""


@dataclass(frozen=True)
class Case:
    operator: str
    topic: str
    workload: str
    input_bytes: int
    variant: str
    kgen: float
    """Microseconds, as are `limit` and `peers`."""
    limit_name: str
    limit: float
    peers: dict[str, float]
    notes: dict[str, str] = field(default_factory=dict)
    """Why a peer has no time: absent, unsupported, out of memory, wrong or failed."""
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    """For some operators: kgen's and each peer's errors against float64, relative to the size of the result."""
    extra_bytes: int = 0
    """kgen's peak memory beyond its output."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """For some operators: the `least` that holds the inputs and results, and the peak of kgen and of each peer."""

    @property
    def speedup(self) -> float | None:
        """Over the best peer."""
        return min(self.peers.values()) / self.kgen if self.peers else None

    @property
    def error_ratio(self) -> float | None:
        """The worst of kgen's errors, as a multiple of the first peer's."""
        if len(self.errors) < 2:
            return None
        ours, theirs, *_ = self.errors.values()
        return max((ours[name] / error for name, error in theirs.items() if error), default=None)


@dataclass(frozen=True)
class Summary:
    """Geometric means over the cases of an operator and topic. Above 1, kgen is faster."""

    operator: str
    topic: str
    over_peers: dict[str, float]
    over_best_peer: float | None
    worst_case: float | None
    of_limit: float | None
    """On the cases of 32 MiB and more."""

    @property
    def title(self) -> str:
        return f"{self.operator}: {self.topic}" if self.topic else self.operator


def limit_names(cases: Sequence[Case]) -> str:
    return " or ".join(dict.fromkeys(case.limit_name for case in cases))


def summarise(cases: Sequence[Case]) -> list[Summary]:
    summaries = []
    for operator, topic in dict.fromkeys((case.operator, case.topic) for case in cases):
        own = [case for case in cases if (case.operator, case.topic) == (operator, topic)]
        peers = dict.fromkeys(peer for case in own for peer in case.peers)
        speedups = [case.speedup for case in own if case.speedup]
        of_limit = [case.limit / case.kgen for case in own if case.input_bytes >= LARGE_BYTES]
        summaries.append(
            Summary(
                operator,
                topic,
                {peer: geometric_mean(c.peers[peer] / c.kgen for c in own if peer in c.peers) for peer in peers},
                over_best_peer=geometric_mean(speedups) if speedups else None,
                worst_case=min(speedups, default=None),
                of_limit=geometric_mean(of_limit) if of_limit else None,
            )
        )
    return summaries


@dataclass(frozen=True)
class ModelCase:
    name: str
    milliseconds: dict[str, float]
    """Of a step, host time included, for `torch` and then for each way of turning kgen on."""
    taken: list[str]
    """The operators that `enable()` sent to kgen."""
    left: list[str]
    """Those that it left with torch."""


@dataclass(frozen=True)
class Results:
    gpu: str
    versions: dict[str, str]
    cases: list[Case]
    summaries: list[Summary]
    host_microseconds: dict[str, dict[str, float]]
    """By operator and implementation, for a warm call on a tiny input."""
    models: list[ModelCase] = field(default_factory=list)
    losses: dict[str, list[float]] = field(default_factory=dict)
    """Of the same training steps, on torch and forced to kgen."""

    @property
    def loss_gap(self) -> float:
        """The largest relative difference between the two curves."""
        return max(abs(ours / theirs - 1) for theirs, ours in zip(*self.losses.values(), strict=True))

    def cases_of(self, summary: Summary) -> list[Case]:
        return [case for case in self.cases if (case.operator, case.topic) == (summary.operator, summary.topic)]
