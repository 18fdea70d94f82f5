"""Autotuner: supplies the fastest of a list of configs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from triton import Config

from kgen.autotune.call import Call
from kgen.autotune.candidates import OPTION_DEFAULTS, Walk, chosen_options
from kgen.autotune.device import device_of, tensors_in
from kgen.autotune.layers import Choose, Heuristics, Layer, resolve
from kgen.autotune.scratch import ScratchCopies
from kgen.autotune.selection import Selector
from kgen.autotune.source import stable_name
from kgen.autotune.task import Task
from kgen.cache.records import Bucket
from kgen.dtypes import short_name


class Autotuner(Layer):
    """Stacked Autotuners are tuned as one, over every combination of their configs."""

    def __init__(
        self,
        fn: Any,
        configs: Sequence[Config],
        key: Sequence[str],
        prune_configs_by: Mapping[str, Any] | None = None,
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        *,
        bucket: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        super().__init__(fn)
        self.configs = list(configs) or [Config({})]
        self.key = list(key)
        self._prune = dict(prune_configs_by or {})
        self._reset_to_zero = list(reset_to_zero or ())
        self._bucket = dict(bucket or {})
        self._selector = Selector()
        if isinstance(key, str):
            raise TypeError(f"key is a list of argument names: write key=[{key!r}]")
        self._validate(restore_value or ())

    def _validate(self, restore_value: Sequence[str]) -> None:
        if not all(isinstance(config, Config) for config in self.configs):
            raise TypeError(f"the configs of {self.__name__} must be triton.Config objects")
        parameters = self._kernel.arg_names
        for option, names, known in (
            ("key", self.key, parameters),
            ("reset_to_zero", self._reset_to_zero, parameters),
            ("restore_value", restore_value, parameters),
            ("bucket", self._bucket, self.key),
            ("prune_configs_by", self._prune, ["early_config_prune", "perf_model", "top_k"]),
        ):
            for name in names:
                if name not in known:
                    raise ValueError(f"{option} of {self.__name__} names {name!r}, which is not one of {list(known)}")
        for inner in list(self._autotuners())[1:]:
            if both := self._tuned_names() & inner._tuned_names():
                raise TypeError(f"@autotune is applied twice to {self.__name__} for {', '.join(sorted(both))}")

    def _tuned_names(self) -> set[str]:
        return {name for config in self.configs for name in (*config.kwargs, *chosen_options(config))}

    def _autotuners(self) -> Iterator["Autotuner"]:
        layer: Any = self
        while isinstance(layer, Autotuner | Heuristics):
            if isinstance(layer, Autotuner):
                yield layer
            layer = layer.fn

    def _resolve(self, call: Call, choose: Choose | None) -> tuple[Call, bool]:
        if choose is None:
            choice = self._selector.choose(KernelTask(self, call))
            return choice.candidate.calls[0], choice.settled
        return resolve(self.fn, self._apply(choose(self._offered(call)), call), choose)

    def _offered(self, call: Call) -> Sequence[Config]:
        configs, arguments = self.configs, call.arguments
        if prune := self._prune.get("early_config_prune"):
            configs = list(prune(list(configs), arguments, **arguments))
        if estimate := self._prune.get("perf_model"):
            top_k = self._prune.get("top_k", 1.0)
            count = max(1, int(len(self.configs) * top_k)) if isinstance(top_k, float) else top_k
            configs = sorted(configs, key=lambda config: estimate(**arguments | config.all_kwargs()))[:count]
        return configs

    def _apply(self, config: Config, call: Call) -> Call:
        # Every Config has a num_warps. One left at Triton's default gives way to the caller's or another layer's.
        values = config.kwargs | chosen_options(config)
        if both := values.keys() & (call.given.keys() | call.supplied.keys()):
            raise ValueError(f"{self.__name__} tunes {', '.join(sorted(both))}, so nothing else may supply that")
        hooks = (*call.hooks, config.pre_hook) if config.pre_hook else call.hooks
        return replace(call, defaults=call.defaults | OPTION_DEFAULTS, supplied=call.supplied | values, hooks=hooks)


class KernelTask(Task):
    has_reference = False

    def __init__(self, autotuner: Autotuner, call: Call) -> None:
        self._call, self._autotuners = call, list(autotuner._autotuners())
        self.device = device_of(call.given.values())
        self.variant_names = [autotuner.__name__]
        dtypes = ",".join(short_name(tensor.dtype) for tensor in tensors_in(self._in_signature_order().values()))
        self.bucket = Bucket(autotuner.__name__, dtypes, "", self._key_values())

    def walk(self, variant: str) -> Walk:
        return lambda choose: [self._autotuners[0]._resolve(self._call, choose)[0]]

    def _in_signature_order(self) -> dict[str, Any]:
        arguments = self._call.arguments
        return {name: arguments[name] for name in self._call.kernel.arg_names if name in arguments}

    def _key_values(self) -> str:
        arguments = self._call.arguments
        rounding = {name: tuner._bucket.get(name) for tuner in self._autotuners for name in tuner.key}
        if not rounding.keys() <= arguments.keys():  # an inner layer supplies it
            arguments = self.candidates[0].calls[0].arguments
        return " ".join(
            f"{name}={_as_text(round_up(arguments[name]) if round_up else arguments.get(name))}"
            for name, round_up in rounding.items()
        )

    def summary(self) -> str:
        return " ".join(f"{name}={_as_text(value)}" for name, value in self._in_signature_order().items())

    def testbed(self, seed: int) -> ScratchCopies:
        return ScratchCopies([name for tuner in self._autotuners for name in tuner._reset_to_zero])


def _as_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{short_name(value.dtype)}{list(value.shape)}"
    return f"({', '.join(map(_as_text, value))})" if isinstance(value, tuple) else stable_name(value)


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    *,
    bucket: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Callable[[Any], Autotuner]:
    """Times `configs` once for each value of the arguments named in `key`, and stores the winner.

    The first five arguments are those of `triton.autotune`. Tuning runs on copies, so every tensor is restored,
    whether `restore_value` names it or not. `bucket` maps a name in `key` to a function that rounds it, so that
    near values share a winner.
    """
    return lambda fn: Autotuner(fn, configs, key, prune_configs_by, reset_to_zero, restore_value, bucket=bucket)
