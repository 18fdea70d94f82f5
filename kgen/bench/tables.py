"""A benchmark's results as tables of text, for the terminal and for the manual."""

from collections.abc import Sequence
from typing import NamedTuple

from kgen.bench.results import PATCHED, Case, ModelCase, SetupsCase, limit_names


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str]
    """The headers of the columns to align on the right."""


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x" if value >= 0.01 else "<0.01x"


def times(cases: Sequence[Case]) -> Table:
    """In microseconds. A peer that has no time shows why."""
    peers = list(dict.fromkeys(peer for case in cases for peer in (*case.peers, *case.notes)))
    has_errors = any(case.error_ratio for case in cases)
    settings = list(dict.fromkeys(case.opt_in.setting for case in cases if case.opt_in))
    has_several_limits = len({case.limit_name for case in cases}) > 1
    numeric = [limit_names(cases), "kgen", *settings, *peers, "vs best", *["error"] * has_errors]
    rows = [
        (
            case.workload,
            f"{case.limit:.1f}",
            f"{case.kgen:.1f}",
            *(f"{case.opt_in.kgen:.1f}" if case.opt_in and case.opt_in.setting == one else "" for one in settings),
            *(
                f"{case.peers[peer]:.1f}" if peer in case.peers else case.notes.get(peer, "").partition(":")[0]
                for peer in peers
            ),
            ratio(case.speedup),
            *[ratio(case.error_ratio)] * has_errors,
            " / ".join(one.variant for one in (case, case.opt_in) if one),
            *[case.limit_name] * has_several_limits,
        )
        for case in cases
    ]
    return Table(["case", *numeric, "variant", *["limit"] * has_several_limits], rows, numeric)


def peaks(cases: Sequence[Case]) -> Table:
    names = list(dict.fromkeys(name for case in cases for name in case.peak_bytes))
    sizes = {case.workload: {name: f"{peak / 2**20:,.0f}" for name, peak in case.peak_bytes.items()} for case in cases}
    rows = [(workload, *(own.get(name, "") for name in names)) for workload, own in sizes.items() if own]
    return Table(["peak MiB", *names], rows, names)


def models(cases: Sequence[ModelCase]) -> Table:
    """Milliseconds of a step on torch, and each setup's speed beside that."""
    setups = list(dict.fromkeys(setup for case in cases for setup in case.milliseconds))
    rows = [
        (
            case.name,
            f"{(plain := case.milliseconds['torch']):.2f}",
            *(ratio(plain / time) if (time := case.milliseconds.get(setup)) else "" for setup in setups[1:]),
            ", ".join(case.taken),
            ", ".join(case.left),
        )
        for case in cases
    ]
    return Table(["case", *setups, "enable() took", "and left"], rows, setups)


def training(cases: Sequence[SetupsCase]) -> Table:
    """Milliseconds of a step with its peak MiB in brackets, and the patched model's speed beside each other setup."""

    def cell(case: SetupsCase, setup: str) -> str:
        peak = case.peak_bytes.get(setup)
        return _time_or_note(case, setup) + (f" ({peak / 2**20:,.0f})" if peak else "")

    setups = _setups(cases)
    others = [setup for setup in setups if setup != PATCHED]
    rows = [
        (case.name, *(cell(case, setup) for setup in setups), *(_speed(case, PATCHED, other) for other in others))
        for case in cases
    ]
    numeric = [*setups, *(f"vs {other}" for other in others)]
    return Table(["model", *numeric], rows, numeric)


def generate(cases: Sequence[SetupsCase]) -> Table:
    """Milliseconds of a token, with each setup's speed beside torch in brackets."""

    def cell(case: SetupsCase, setup: str) -> str:
        speed = _speed(case, setup, "torch") if setup != "torch" else ""
        return _time_or_note(case, setup) + (f" ({speed})" if speed else "")

    setups = _setups(cases)
    return Table(["case", *setups], [(case.name, *(cell(case, one) for one in setups)) for case in cases], setups)


def _setups(cases: Sequence[SetupsCase]) -> list[str]:
    names = dict.fromkeys(setup for case in cases for setup in (*case.milliseconds, *case.notes))
    return sorted(names, key=lambda setup: setup == PATCHED)


def _time_or_note(case: SetupsCase, setup: str) -> str:
    time = case.milliseconds.get(setup)
    return case.notes.get(setup, "").partition(":")[0] if time is None else f"{time:.1f}"


def _speed(case: SetupsCase, setup: str, beside: str) -> str:
    times = case.milliseconds
    return ratio(times[beside] / times[setup]) if {setup, beside} <= times.keys() else ""
