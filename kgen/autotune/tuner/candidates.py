"""Lists every way that a variant can run, and finds one of them again."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from triton import Config

from kgen.runtime.launcher import Launcher
from kgen.runtime.source import stable_name

Choose = Callable[[Sequence[Config]], Config]
"""Answers an Autotuner's question: which of these configs?"""
Walk = Callable[[Choose], Sequence[Any]]
"""Takes a variant's calls through their layers, and asks for a config at each Autotuner."""

Name = tuple[str, str]
"""A variant and a config."""

OPTION_DEFAULTS = Config({}).all_kwargs()
_ALL_OPTIONS = [(name, default) for name, default in vars(Config({})).items() if name not in ("kwargs", "pre_hook")]


@dataclass
class Candidate:
    variant: str
    configs: tuple[Config, ...]
    """One for each Autotuner on the way."""
    calls: Sequence[Any]
    """Each is a Call, or in an operator a TorchStep."""
    namesakes: int = 0
    """How many earlier candidates have configs that read the same, such as two lambdas."""
    # Not a cached_property: before Python 3.12 that has one lock for all instances, and they would compile in turn.
    _launchers: list[Launcher | None] = field(default_factory=list, init=False, repr=False, compare=False)

    @cached_property
    def config(self) -> str:
        """The configs as one JSON object. A name that comes again gets a number."""
        merged: dict[str, Any] = {}
        for position, config in enumerate(self.configs, 1):
            values = config.kwargs | {"num_warps": config.num_warps} | chosen_options(config)
            if config.pre_hook:
                values["pre_hook"] = config.pre_hook
            merged |= {f"{name}.{position}" if name in merged else name: value for name, value in values.items()}
        if self.namesakes:
            merged["#"] = self.namesakes + 1
        return json.dumps(merged, default=stable_name)

    @property
    def name(self) -> Name:
        return self.variant, self.config

    def load(self) -> list[Launcher | None]:
        """A launcher for each call. Raises if one cannot compile or run on the current GPU."""
        if not self._launchers:
            self._launchers[:] = [call.load() for call in self.calls]
        return self._launchers


def chosen_options(config: Config) -> dict[str, Any]:
    """The compile options that a config sets to something other than Triton's default."""
    found = {}
    for name, default in _ALL_OPTIONS:
        if (value := getattr(config, name)) != default and value is not None and name not in config.kwargs:
            found[name] = value
    return found


def values_of(config: Config) -> dict[str, Any]:
    # Every Config has a num_warps. One left at Triton's default gives way to the caller's or another layer's.
    return config.kwargs | chosen_options(config)


def all_candidates(variant: str, walk: Walk) -> Iterator[Candidate]:
    """Depth first, since the configs that an inner Autotuner offers may depend on the outer one's choice."""
    pending: list[tuple[Config, ...]] = [()]
    while pending:
        chosen = list(pending.pop())
        asked = 0

        def choose(configs: Sequence[Config], chosen: list[Config] = chosen) -> Config:
            nonlocal asked
            if asked == len(chosen):
                pending.extend((*chosen, config) for config in reversed(configs[1:]))
                chosen.append(_first(configs))
            asked += 1
            return chosen[asked - 1]

        try:
            calls = walk(choose)
        except _NotOffered:
            continue
        yield Candidate(variant, tuple(chosen), calls)


def candidate_with(variant: str, walk: Walk, configs: tuple[Config, ...]) -> Candidate | None:
    """None if this call is not offered those configs."""
    remaining = iter(configs)

    def choose(offered: Sequence[Config]) -> Config:
        config = next(remaining, None)
        # By identity first, since comparing Configs is slow.
        if config is None or not (id(config) in map(id, offered) or config in offered):
            raise _NotOffered
        return config

    try:
        return Candidate(variant, configs, walk(choose))
    except _NotOffered:
        return None


class _NotOffered(Exception):
    pass


def _first(configs: Sequence[Config]) -> Config:
    if not configs:
        raise _NotOffered
    return configs[0]
