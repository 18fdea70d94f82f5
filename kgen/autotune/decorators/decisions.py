"""An Autotuner's choices, in the form that is quickest to follow again."""

from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any, NamedTuple

from triton import Config

from kgen import modes
from kgen.autotune.decorators.descriptors import has_descriptor
from kgen.autotune.decorators.layers import Launch
from kgen.autotune.decorators.task import KernelTask
from kgen.autotune.tuner.candidates import OPTION_DEFAULTS, Candidate, values_of
from kgen.runtime import specialisation
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Arguments, Relaunch
from kgen.runtime.compat import deterministic
from kgen.runtime.signature import NoSignature, signature


class Pick(NamedTuple):
    """One Autotuner's part in a decision, and all that a library may change under it."""

    tuner: Any
    config: Config
    fields: dict[str, Any]
    configs: Sequence[Config]
    keys: list[str]
    cache_key: Hashable | None
    is_forced: bool


def picks_of(task: KernelTask, candidate: Candidate) -> list[Pick]:
    picks = []
    for tuner, config in zip(task.tuners, candidate.configs, strict=True):
        fields = vars(config) | {"kwargs": dict(config.kwargs)}
        watched = copy(tuner.configs), copy(tuner.keys)
        picks.append(Pick(tuner, config, fields, *watched, task.cache_keys[tuner], tuner in task.forced))
    return picks


def take(picks: Sequence[Pick]) -> bool:
    """Makes each pick its Autotuner's `best_config`, if they still hold."""
    for tuner, config, fields, configs, keys, cache_key, is_forced in picks:
        if tuner.configs != configs or tuner.keys != keys or config.__dict__ != fields:
            return False
        entry = config if cache_key is None else tuner.cache.get(cache_key)
        # Buckets that Triton's key does not tell apart share one of kgen's entries.
        if entry is not config and (is_forced or entry is None or entry is not tuner._published.get(cache_key)):
            return False
        tuner.best_config = config
    return True


class Decision(NamedTuple):
    picks: list[Pick]
    values: Arguments
    """From the outermost Autotuner."""
    inner: list[Any]
    """For each layer inside it, a config's values or a Heuristics."""
    launches: dict[Hashable, Launch]
    """By the kinds of what the inner layers leave, or under None if there are none."""


class Decisions:
    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._decisions: BoundedCache[Decision] = BoundedCache()
        self._loose: frozenset[str] = frozenset()

    def _key(self, arguments: Arguments, form: Hashable) -> Hashable:
        return form, modes.epoch, deterministic(), specialisation.kinds(self._loose, arguments), *arguments

    def recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        if (decision := self._decisions.get(self._key(arguments, form))) is None:
            return None
        picks, values, inner, launches = decision
        if not take(picks):
            return None
        if not inner:
            arguments.update(values)
            return launches[None]
        final = arguments | values
        for step in inner:
            if type(step) is dict:
                final.update(step)
            else:
                step._supply(final)
        if launch := launches.get(specialisation.kinds(self._loose, final)):
            arguments.update(final)
        return launch

    def note(self, task: KernelTask, candidate: Candidate, picks: list[Pick]) -> None:
        call, (chosen,), layers, tuners = task.call, candidate.calls, self._tuner._layers, self._tuner._autotuners
        if chosen.hooks and has_descriptor(chosen) and len(layers) > len(tuners):
            return  # an inner heuristic may read what a hook does to a descriptor, and a decision runs its hooks last
        try:
            signature(map(chosen.arguments.get, task.rounding))
        except NoSignature:
            return
        self._loose = specialisation.run_time_names(call.kernel) - task.rounding.keys()
        configs, taken = dict(zip(tuners, candidate.configs, strict=True)), call.given.keys() | call.supplied.keys()
        values = {name: value for name, value in OPTION_DEFAULTS.items() if name not in taken}
        values |= values_of(configs[self._tuner])
        inner = [values_of(configs[layer]) if layer in configs else layer for layer in layers[1:]]
        arguments = call.arguments
        key = self._key(arguments, task.arrival.form(call))
        if (decision := self._decisions.get(key)) is None or decision.picks != picks:
            decision = Decision(picks, values, inner, BoundedCache())
        # In the order in which `recall` comes by them.
        final = dict.fromkeys([*arguments, *values, *chosen.supplied]) | chosen.arguments
        decision.launches[specialisation.kinds(self._loose, final) if inner else None] = Relaunch(chosen).launch
        self._decisions.remember(key, decision)
