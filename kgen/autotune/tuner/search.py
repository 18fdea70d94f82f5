"""Chooses whom to try, when a task may not try all its candidates."""

import json
from collections.abc import Sequence
from typing import Any

from kgen.autotune.tuner.candidates import Candidate


def opening(candidates: Sequence[Candidate], favourites: int, most: int) -> list[Candidate]:
    """Half of the trials: the first `favourites`, then always the one that is least like any chosen so far."""
    chosen, ranks = list(candidates[: min(favourites, most)]), _Ranks(candidates)
    gaps = [min(ranks.distance(candidate, other) for other in chosen) for candidate in candidates]
    while len(chosen) < most // 2 and max(gaps) > 0:
        chosen.append(candidates[gaps.index(max(gaps))])
        gaps = [
            min(gap, ranks.distance(candidate, chosen[-1])) for gap, candidate in zip(gaps, candidates, strict=True)
        ]
    return chosen


def nearest(leader: Candidate, untried: Sequence[Candidate], count: int) -> list[Candidate]:
    ranks = _Ranks([leader, *untried])
    return sorted(untried, key=lambda candidate: ranks.distance(leader, candidate))[:count]


class _Ranks:
    """Places each value of each parameter among its others, so that a step in any parameter counts alike."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        configs = [json.loads(candidate.config) | {"": candidate.variant} for candidate in candidates]
        names = dict.fromkeys(name for config in configs for name in config)
        orders = {name: sorted({_sortable(config.get(name)) for config in configs}) for name in names}
        self._places = {
            candidate.name: [order.index(_sortable(config.get(name))) for name, order in orders.items()]
            for candidate, config in zip(candidates, configs, strict=True)
        }

    def distance(self, first: Candidate, second: Candidate) -> int:
        return sum(abs(a - b) for a, b in zip(self._places[first.name], self._places[second.name], strict=True))


def _sortable(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))
