"""What Triton's Autotuner shows of its work, for the libraries that read it."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import triton
from triton import Config
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from kgen.autotune.decorators.task import KernelTask
from kgen.autotune.tuner import database
from kgen.autotune.tuner.candidates import Name
from kgen.autotune.tuner.contest import describe_error, root_cause
from kgen.autotune.tuner.selection import Choice
from kgen.cache.records import Record, Trial
from kgen.runtime.compat import INTERPRETING

Timings = dict[Config, list[float]]
# How a config says that it does not fit. The interpreter's `static_assert` is a plain one.
DOES_NOT_FIT = (OutOfResources, PTXASError, CompileTimeAssertionFailure, *[AssertionError] * INTERPRETING)


def publish(task: KernelTask, choice: Choice, seconds: float) -> None:
    for place, (tuner, config) in enumerate(zip(task.tuners, choice.candidate.configs, strict=True)):
        tuner.best_config = config
        key = task.cache_keys[tuner]
        if key is not None and choice.settled and tuner not in task.forced:
            tuner.cache[key] = tuner._published[key] = config  # in this order, or a thread could see an eviction
        if choice.record and choice.is_new:
            configs = {candidate.name: candidate.configs[place] for candidate in task.candidates}
            tuner._timings = partial(_timings, configs, choice.record, choice.trials)
            if choice.just_tuned:
                tuner.bench_time = seconds
            _announce(tuner, key, choice.just_tuned)
    _warn_of_failures(task)


def _timings(configs: dict[Name, Config], record: Record, trials: Sequence[Trial]) -> Timings:
    """In milliseconds. A trial keeps its median alone, which stands for Triton's other two quantiles too."""
    timings: Timings = {}
    for trial in trials or database.trials(record):
        if config := configs.get(trial.name):
            timings.setdefault(config, [math.inf if trial.microseconds is None else trial.microseconds / 1e3] * 3)
    return timings


def _announce(tuner: Any, key: Hashable, just_tuned: bool) -> None:
    knobs = triton.knobs.autotuning
    if just_tuned and knobs.print:
        # Scripts look for Triton's words.
        for config, (milliseconds, *_) in tuner.configs_timings.items():
            print(f"Autotuning kernel {tuner.__name__} with config {config}: {milliseconds:.4g} ms")
        print(f"Triton autotuning for function {tuner.__name__},\nwith key as {key},")
        print(f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {tuner.best_config};")
    listener: Callable[..., Any] | None = getattr(knobs, "listener", None)  # Triton 3.6 has none
    if listener:
        listener(
            fn=tuner._kernel,
            key=key,
            best_config=tuner.best_config,
            configs_timings=tuner.configs_timings,
            duration=tuner.bench_time if just_tuned else None,
            cache_hit=not just_tuned,
        )


def _warn_of_failures(task: KernelTask) -> None:
    """Once for each cause, however many configs and keys have it."""
    for candidate, error in task.failures:
        cause = describe_error(error)
        if not isinstance(root_cause(error), DOES_NOT_FIT) and cause not in task.autotuner._warned_of:
            task.autotuner._warned_of.add(cause)
            message = f"kgen tunes {candidate.variant} without the config {candidate.config}, which fails: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
