"""Autotuner: supplies the fastest of a list of configs."""

import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import triton
from triton import Config

from kgen import modes
from kgen.autotune.decorators.attributes import Timings, publish
from kgen.autotune.decorators.call_log import CallLog
from kgen.autotune.decorators.decisions import Decisions, picks_of
from kgen.autotune.decorators.layers import TRITONS_STEPS, Arrival, Chosen, Launch, Layer
from kgen.autotune.decorators.options import known, validate
from kgen.autotune.decorators.reference import Reference
from kgen.autotune.decorators.scratch import Copier
from kgen.autotune.decorators.task import KernelTask, cache_key
from kgen.autotune.tuner import database
from kgen.autotune.tuner.candidates import OPTION_DEFAULTS, Choose, values_of
from kgen.autotune.tuner.selection import Selector
from kgen.runtime.call import Arguments, Call, swap_all
from kgen.runtime.compat import TritonsAutotuner


class Autotuner(Layer, TritonsAutotuner):
    """Stacked Autotuners are tuned as one, over every combination of their configs."""

    best_config: Config
    """Of the latest call."""
    _is_lenient = False
    """Whether it takes every mistake that Triton 3.6 does, as a library's kernel needs."""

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
        read_only: Sequence[str] = (),
    ) -> None:
        Layer.__init__(self, fn)
        # torch passes the last, which Triton ignores too.
        pruning = ["early_config_prune", "perf_model", "top_k", "configs_top_k"]
        known(self, "prune_configs_by", prune_configs_by, pruning, tolerant=True)
        # Triton's constructor sets the attributes that torch.compile and libraries read.
        TritonsAutotuner.__init__(
            self,
            fn,
            self.arg_names,
            configs if isinstance(configs, list) else list(configs or ()),
            known(self, "key", key, self.arg_names, tolerant=True),
            known(self, "reset_to_zero", reset_to_zero, self.arg_names, tolerant=self._is_lenient),
            known(self, "restore_value", restore_value, self.arg_names, tolerant=self._is_lenient),
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            do_bench=do_bench,
        )
        self.bucket, self.reference, self.max_trials = dict(bucket or {}), reference, max_trials
        self.read_only = known(self, "read_only", read_only, self.arg_names)
        # Those that Triton makes for `reset_to_zero` and `restore_value`, whose work kgen does itself.
        self._tritons_hooks = [None if pre_hook else self.pre_hook, None if post_hook else self.post_hook]
        # The entries of `cache` that kgen made. Any other is a config that the program asks for.
        self._published: dict[Hashable, Config] = {}
        self._timings: Timings | Callable[[], Timings] | None = None
        self._warned_of: set[str] = set()
        self._link()
        validate(self)

    def _link(self) -> None:
        super()._link()
        self._overrides_a_step = any(getattr(type(self), s) is not getattr(TritonsAutotuner, s) for s in TRITONS_STEPS)
        self._selector, self._decisions, self._log = Selector(), Decisions(self), CallLog()
        self._configs_seen: list[list[Config]] = []

    @property
    def do_bench(self) -> Callable[..., Any]:
        """The default serves a subclass that times the configs itself."""
        times = {name: ms for name, ms in (("warmup", self.num_warmups), ("rep", self.num_reps)) if ms is not None}
        return self._do_bench or partial(triton.runtime.driver.active.get_benchmarker(), **times)

    @do_bench.setter
    def do_bench(self, function: Callable[..., Any] | None) -> None:
        self._do_bench = function

    @property
    def _users_bench(self) -> Callable[..., Any] | None:
        return self._do_bench if type(self).do_bench is Autotuner.do_bench else self.do_bench

    @property
    def configs_timings(self) -> Timings:
        """Of the latest tuning, or of the latest record that was read."""
        if callable(self._timings):
            self._timings = self._timings()
        if self._timings is None:
            raise AttributeError(f"{self.__name__} has no configs_timings until it is tuned")
        return self._timings

    @configs_timings.setter
    def configs_timings(self, timings: Timings) -> None:
        self._timings = timings

    def _tuned_names(self) -> set[str]:
        return {name for config in self.configs for name in values_of(config)}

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
            configs = list(self.early_config_prune(list(configs), named, **keywords) or ())
        if self.perf_model:
            top_k = self.configs_top_k
            count = max(1, int(len(self.configs) * top_k) if isinstance(top_k, float) else top_k)
            if len(configs) > count:
                configs = sorted(configs, key=lambda config: self.perf_model(**named | keywords | config.all_kwargs()))
                del configs[count:]
        return configs

    def _apply(self, config: Config, call: Call) -> Call:
        values = values_of(config)
        if not (values.keys().isdisjoint(call.given) and values.keys().isdisjoint(call.supplied)):
            both = values.keys() & (call.given.keys() | call.supplied.keys())
            raise ValueError(f"{self.__name__} tunes {', '.join(sorted(both))}, so nothing else may supply that")
        hooks = (*call.hooks, config.pre_hook) if config.pre_hook else call.hooks
        return Call(call.kernel, call.grid, call.given, call.defaults | OPTION_DEFAULTS, call.supplied | values, hooks)

    def _task(self, call: Call, arrival: Arrival) -> KernelTask:
        if self._configs_seen != (configs := [list(tuner.configs) for tuner in self._autotuners]):
            validate(self, warn=False)
            self._selector, self._configs_seen = Selector(), configs
        return KernelTask(self, call, arrival)

    def _choose(self, call: Call, arrival: Arrival) -> Chosen:
        task, start = self._task(call, arrival), time.perf_counter()
        try:
            choice = self._selector.choose(task, again=task.was_evicted)
        except modes.NotTunedError:
            if database.find(task.key):  # only the binary is missing, which the next warm-up can mend
                self._log.note(self, call, arrival, call, task.bucket.sizes)
            raise
        finally:
            task.restore_originals()
        (chosen,) = choice.candidate.calls
        if task.forced or len(self.configs) == len(self._layers) == 1:  # no choice is left to a warm-up
            self._log.note_launch(self, chosen)
        elif modes.current() != "strict":
            self._log.note(self, call, arrival, chosen, task.bucket.sizes if choice.record else "")
        publish(task, choice, time.perf_counter() - start)
        if not choice.settled:
            return chosen, None
        self._decisions.note(task, choice.candidate, picks := picks_of(task, choice.candidate))
        return chosen, picks

    def _compile(self, call: Call, arrival: Arrival) -> list[Any]:
        return [candidate.calls[0].compile() for candidate in self._task(call, arrival).candidates]

    def _recall(self, arguments: Arguments, form: Hashable) -> Launch | None:
        return self._decisions.recall(arguments, form)

    def _pass_on(self, method: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """kgen cannot see what a config does below, so Triton tunes."""
        if extras := [name for name in ("bucket", "reference", "max_trials", "read_only") if getattr(self, name)]:
            raise TypeError(
                f"{extras[0]} of {self.__name__} needs kgen's decorators below, and no step of tuning replaced"
            )
        key = cache_key(self, dict(zip(self.arg_names, args, strict=False)) | kwargs)
        if method == "run" and key is not None and key not in self.cache:
            if (mode := modes.current()) != "tune":
                message = f"Triton tunes {self.__name__} although the mode is {mode}: kgen cannot see below its tuner"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            with suppress(torch.OutOfMemoryError):
                copy = Copier()
                TritonsAutotuner.run(self, *swap_all(dict(enumerate(args)), copy).values(), **swap_all(kwargs, copy))
        return getattr(TritonsAutotuner, method)(self, *args, **kwargs)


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
    read_only: Sequence[str] = (),
) -> Callable[[Any], Autotuner]:
    """Times `configs` once for each value of the arguments named in `key`, and stores the winner.

    The positional arguments are those of `triton.autotune`. Tuning runs on copies, so the caller's tensors see one
    launch, whatever `reset_to_zero` and `restore_value` name. `warmup`, `rep` and `use_cuda_graph` have no effect.

    `bucket` maps a name in `key` to a function that rounds it, so that near values share a winner. `reference` maps
    a dict of the arguments to a dict of the expected outputs. `max_trials` is the most configs to try.
    `read_only` names tensors that neither the kernel nor a hook writes to, and that therefore need no copy.
    """

    def decorate(fn: Any) -> Autotuner:
        # After `install()`, what a library does to Triton's class must reach this kernel too.
        kind = triton.runtime.Autotuner if issubclass(triton.runtime.Autotuner, Autotuner) else Autotuner
        tuner: Autotuner = object.__new__(kind)  # its own constructor has none of the extras
        Autotuner.__init__(
            tuner,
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
            read_only=read_only,
        )
        tuner.cache_results |= bool(cache_results)  # TRITON_CACHE_AUTOTUNING may have set it
        return tuner

    return decorate
