"""Autotuner: supplies the fastest of a list of configs."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import Config

from kgen.autotune.decorators.descriptors import has_descriptor
from kgen.autotune.decorators.layers import Arrival, Heuristics, Launch, Layer
from kgen.autotune.decorators.reference import Reference
from kgen.autotune.decorators.task import KernelTask
from kgen.autotune.tuner.candidates import OPTION_DEFAULTS, Candidate, Choose, chosen_options
from kgen.autotune.tuner.selection import Selector
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache
from kgen.runtime.call import Arguments, Call
from kgen.runtime.device import gpu_to_watch, tensors_in
from kgen.runtime.signature import NoSignature, signature
from kgen.runtime.source import functions_in


class Decision(NamedTuple):
    """A choice, in the form that is quickest to follow again."""

    steps: list[Arguments | Heuristics]
    launch: Launch
    configs: list[tuple["Autotuner", Config]]
    inner_key: Arguments
    """The part of the key that inner layers supply, and that is therefore checked afterwards."""
    gpu: int | None


class Autotuner(Layer, triton.runtime.Autotuner):
    """Stacked Autotuners are tuned as one, over every combination of their configs."""

    best_config: Config
    """Of the latest call."""

    def __init__(
        self,
        fn: Any,
        configs: Sequence[Config],
        key: Sequence[str],
        prune_configs_by: Mapping[str, Any] | None = None,
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        *,
        do_bench: Callable[..., Any] | None = None,
        bucket: Mapping[str, Callable[[Any], Any]] | None = None,
        reference: Reference | None = None,
        max_trials: int | None = None,
    ) -> None:
        Layer.__init__(self, fn)
        if isinstance(key, str):
            raise TypeError(f"key is a list of argument names: write key=[{key!r}]")
        key = self._known("key", key, self.arg_names, tolerant=True)
        self._known("prune_configs_by", prune_configs_by, ["early_config_prune", "perf_model", "top_k"], tolerant=True)
        # Triton's constructor sets the attributes that torch.compile reads.
        triton.runtime.Autotuner.__init__(
            self,
            fn,
            self.arg_names,
            list(configs or ()),
            key,
            self._known("reset_to_zero", reset_to_zero, self.arg_names),
            self._known("restore_value", restore_value, self.arg_names),
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            do_bench=do_bench,
        )
        self.bucket, self.reference, self.max_trials = dict(bucket or {}), reference, max_trials
        self._users_bench, self._users_hooks = do_bench, (pre_hook, post_hook)
        self._key_names = [name for tuner in self._autotuners for name in tuner.keys]
        self._selector = Selector()
        self._decisions: BoundedCache[Decision] = BoundedCache()
        self._validate()

    def _known(self, option: str, names: Any, known: Sequence[str], *, tolerant: bool = False) -> list[str]:
        """`tolerant` is for mistakes that Triton 3.6 passes over, and that working kernels therefore have."""
        names = list(names or ())
        for name in names:
            if name not in known:
                message = f"{option} of {self.__name__} names {name!r}, which is not one of {list(known)}"
                if not tolerant:
                    raise ValueError(message)
                warnings.warn(f"{message}, and is ignored", stacklevel=4)
        return [name for name in names if name in known]

    def _validate(self) -> None:
        if not all(isinstance(config, Config) for config in self.configs):
            raise TypeError(f"the configs of {self.__name__} must be triton.Config objects")
        self._known("bucket", self.bucket, self.keys)
        functions = {f"the bucket for {name}": function for name, function in self.bucket.items()}
        for option, function in (functions | {"reference": self.reference, "do_bench": self._users_bench}).items():
            if function is not None and not callable(function):
                raise TypeError(f"{option} of {self.__name__} must be a function, not {function!r}")
        if self.max_trials is not None and (type(self.max_trials) is not int or self.max_trials < 1):
            raise ValueError(f"max_trials of {self.__name__} must be a positive integer, not {self.max_trials!r}")
        top_k = self.configs_top_k
        if self.perf_model and not (isinstance(top_k, int) or (isinstance(top_k, float) and top_k <= 1)):
            raise TypeError(f"top_k of {self.__name__} must be an integer or a fraction up to 1.0, not {top_k!r}")
        for inner in self._autotuners[1:]:
            if both := self._tuned_names() & inner._tuned_names():
                raise TypeError(f"@autotune is applied twice to {self.__name__} for {', '.join(sorted(both))}")

    def _tuned_names(self) -> set[str]:
        return {name for config in self.configs for name in _values_of(config)}

    def _trace(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo only gets here if it cannot put the kernel in its graph."""
        return torch.compiler.disable(self._launch)(grid, *args, **kwargs)

    def _step(self, call: Call, choose: Choose) -> Call:
        return self._apply(choose(self._offered(call, None)), call)

    def _offered(self, call: Call, positional: int | None) -> Sequence[Config]:
        """The pruner gets the positional arguments in a dict and the others as keywords, as it does from Triton."""
        configs = self.configs
        if not (self.early_config_prune or self.perf_model):
            return configs
        given = list(call.given.items())
        named = dict(given[:positional])
        keywords = dict(given[len(named) :]) | call.supplied
        if self.early_config_prune:
            configs = list(self.early_config_prune(list(configs), named, **keywords))
        if self.perf_model:
            top_k = self.configs_top_k
            count = max(1, int(len(self.configs) * top_k) if isinstance(top_k, float) else top_k)
            if len(configs) > count:
                configs = sorted(configs, key=lambda config: self.perf_model(**named | keywords | config.all_kwargs()))
                del configs[count:]
        return configs

    def _apply(self, config: Config, call: Call) -> Call:
        values = _values_of(config)
        if not (values.keys().isdisjoint(call.given) and values.keys().isdisjoint(call.supplied)):
            both = values.keys() & (call.given.keys() | call.supplied.keys())
            raise ValueError(f"{self.__name__} tunes {', '.join(sorted(both))}, so nothing else may supply that")
        hooks = (*call.hooks, config.pre_hook) if config.pre_hook else call.hooks
        return Call(call.kernel, call.grid, call.given, call.defaults | OPTION_DEFAULTS, call.supplied | values, hooks)

    def _choose(self, call: Call, arrival: Arrival) -> tuple[Call, bool]:
        task = KernelTask(self, call, arrival)
        choice = self._selector.choose(task)
        for tuner, config in zip(self._autotuners, choice.candidate.configs, strict=True):
            tuner.best_config = config
        if choice.settled:
            self._note_decision(task, choice.candidate)
        return choice.candidate.calls[0], choice.settled

    def _compile(self, call: Call, arrival: Arrival) -> list[Any]:
        return [candidate.calls[0].compile() for candidate in KernelTask(self, call, arrival).candidates]

    def _decision_key(self, arguments: Arguments, form: Hashable) -> Hashable:
        key = [form, signature(map(arguments.get, self._key_names))]
        for value in arguments.values():
            if type(value) is Tensor:
                key += value.dtype, value.get_device()
            elif type(value) is not int:
                key += value is None, *functions_in((value,))
                for tensor in tensors_in((value,)):
                    key += tensor.dtype, tensor.get_device()
        return tuple(key)

    def _note_decision(self, task: KernelTask, candidate: Candidate) -> None:
        call, (chosen,) = task.call, candidate.calls
        if chosen.hooks and has_descriptor(chosen) and len(self._layers) > len(self._autotuners):
            return  # an inner heuristic may read what a hook does to a descriptor, and a decision runs its hooks last
        taken = call.given.keys() | call.supplied.keys()
        steps: list[Any] = [{name: value for name, value in OPTION_DEFAULTS.items() if name not in taken}]
        configs = dict(zip(self._autotuners, candidate.configs, strict=True))
        steps[0] |= _values_of(configs[self])
        steps += [_values_of(configs[layer]) if layer in configs else layer for layer in self._layers[1:]]
        inner_key = {name: chosen.supplied[name] for name in self._key_names if name in chosen.supplied.keys() - taken}
        if any(True for _ in tensors_in(inner_key.values())):
            return
        positional = task.arrival.positional
        try:
            key = self._decision_key(call.arguments, (positional, *list(call.given)[positional:]))
        except NoSignature:
            return
        decision = Decision(steps, _launch_like(chosen), list(configs.items()), inner_key, gpu_to_watch(task.device))
        self._decisions.remember(key, decision)

    def _recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        try:
            steps, launch, configs, inner_key, gpu = self._decisions[self._decision_key(arguments, form)]
        except (KeyError, NoSignature):
            return None
        if gpu is not None and gpu != compat.current_device():
            return None
        for step in steps:
            if isinstance(step, dict):
                arguments.update(step)
            else:
                step._supply(arguments)
        if inner_key and not inner_key.items() <= arguments.items():
            return None
        for tuner, config in configs:
            tuner.best_config = config
        return launch


def _launch_like(call: Call) -> Launch:
    kernel, hooks = call.kernel, call.hooks
    return lambda grid, arguments: Call(kernel, grid, arguments, {}, {}, hooks).launch()


def _values_of(config: Config) -> Arguments:
    # Every Config has a num_warps. One left at Triton's default gives way to the caller's or another layer's.
    return config.kwargs | chosen_options(config)


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    bucket: Mapping[str, Callable[[Any], Any]] | None = None,
    reference: Reference | None = None,
    max_trials: int | None = None,
) -> Callable[[Any], Autotuner]:
    """Times `configs` once for each value of the arguments named in `key`, and stores the winner.

    The positional arguments are those of `triton.autotune`. Tuning runs on copies, so the caller's tensors see one
    launch, whatever `reset_to_zero` and `restore_value` name. `warmup`, `rep`, `use_cuda_graph` and `cache_results`
    have no effect.

    `bucket` maps a name in `key` to a function that rounds it, so that near values share a winner. `reference` maps
    a dict of the arguments to a dict of the expected outputs. `max_trials` is the most configs to try.
    """
    return lambda fn: Autotuner(
        fn,
        configs,
        key,
        prune_configs_by,
        reset_to_zero,
        restore_value,
        pre_hook,
        post_hook,
        do_bench=do_bench,
        bucket=bucket,
        reference=reference,
        max_trials=max_trials,
    )
