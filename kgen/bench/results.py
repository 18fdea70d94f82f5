"""A benchmark's results, and the ratios drawn from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

LARGE_BYTES = 32 << 20
"""From here on, a call is bound by memory and not by the launch."""
PATCHED = "kgen.patch"
"""The name of the setup that `kgen.patch` makes."""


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
    setting: str = ""
    """In an `opt_in`: the options that kgen was given."""
    opt_in: "Case | None" = None
    """The same case with a setting that is off by default. The limit's and the peers' times are the same."""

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
    worst_over_peers: dict[str, float]
    over_best_peer: float | None
    worst_case: float | None
    of_limit: float | None
    """On the cases of 32 MiB and more."""
    setting: str = ""
    opt_in: "Summary | None" = None
    """Over the cases' `opt_in`."""

    @property
    def title(self) -> str:
        details = ", ".join(filter(None, (self.topic, self.setting)))
        return f"{self.operator}: {details}" if details else self.operator


def limit_names(cases: Sequence[Case]) -> str:
    return " or ".join(dict.fromkeys(case.limit_name for case in cases))


def summarise(cases: Sequence[Case]) -> list[Summary]:
    groups = dict.fromkeys((case.operator, case.topic) for case in cases)
    return [_summary([case for case in cases if (case.operator, case.topic) == group]) for group in groups]


def _summary(cases: Sequence[Case]) -> Summary:
    peers = dict.fromkeys(peer for case in cases for peer in case.peers)
    ratios = {peer: [case.peers[peer] / case.kgen for case in cases if peer in case.peers] for peer in peers}
    speedups = [case.speedup for case in cases if case.speedup]
    of_limit = [case.limit / case.kgen for case in cases if case.input_bytes >= LARGE_BYTES]
    opted_in = [case.opt_in for case in cases if case.opt_in]
    return Summary(
        cases[0].operator,
        cases[0].topic,
        over_peers={peer: geometric_mean(own) for peer, own in ratios.items()},
        worst_over_peers={peer: min(own) for peer, own in ratios.items()},
        over_best_peer=geometric_mean(speedups) if speedups else None,
        worst_case=min(speedups, default=None),
        of_limit=geometric_mean(of_limit) if of_limit else None,
        setting=cases[0].setting,
        opt_in=_summary(opted_in) if opted_in else None,
    )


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
class SetupsCase:
    """One task of a model, on torch and in setups that should make it faster. Each field is by setup."""

    name: str
    milliseconds: dict[str, float] = field(default_factory=dict)
    """By the clock, for a training step or a generated token."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """Beyond the weights, in training."""
    notes: dict[str, str] = field(default_factory=dict)
    """Why a setup has no time: absent, out of memory, wrong or failed."""
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    """Of the results that were checked, relative to the size of torch's."""
    reports: dict[str, str] = field(default_factory=dict)
    """What kgen says that it replaced."""


def loss_gap(curves: Mapping[str, Sequence[float]]) -> float:
    """The largest relative difference between torch's curve and the other."""
    return max(abs(ours / theirs - 1) for theirs, ours in zip(*curves.values(), strict=True))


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
    seed: int | None = None
    """That the cases were drawn from, if they were."""
    training: list[SetupsCase] = field(default_factory=list)
    patched_losses: dict[str, list[float]] = field(default_factory=dict)
    """Of the same training steps, on torch and after `kgen.patch`."""
    generate: list[SetupsCase] = field(default_factory=list)

    def cases_of(self, summary: Summary) -> list[Case]:
        return [case for case in self.cases if (case.operator, case.topic) == (summary.operator, summary.topic)]
