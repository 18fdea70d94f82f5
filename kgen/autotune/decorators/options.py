"""Checks the arguments of `autotune`."""

import warnings
from collections.abc import Sequence
from typing import Any

from triton import Config


def known(tuner: Any, option: str, names: Any, choices: Sequence[str], *, tolerant: bool = False) -> list[str]:
    """`tolerant` is for mistakes that Triton 3.6 passes over, and that working kernels therefore have."""
    if isinstance(names, str) and not tuner._is_lenient:
        raise TypeError(f"{option} is a list of argument names: write {option}=[{names!r}]")
    names = list(names or ())
    for name in names:
        if name not in choices:
            message = f"{option} of {tuner.__name__} names {name!r}, which is not one of {list(choices)}"
            if not tolerant:
                raise ValueError(message)
            warnings.warn(f"{message}, and is ignored", stacklevel=4)
    return [name for name in names if name in choices]


def validate(tuner: Any, *, warn: bool = True) -> None:
    kernel = tuner.__name__
    if not tuner.configs or not all(isinstance(config, Config) for config in tuner.configs):
        raise TypeError(f"the configs of {kernel} must be triton.Config objects")
    known(tuner, "bucket", tuner.bucket, tuner.keys)
    functions = {f"the bucket for {name}": function for name, function in tuner.bucket.items()}
    for option, function in (functions | {"reference": tuner.reference, "do_bench": tuner._do_bench}).items():
        if function is not None and not callable(function):
            raise TypeError(f"{option} of {kernel} must be a function, not {function!r}")
    if tuner.max_trials is not None and (type(tuner.max_trials) is not int or tuner.max_trials < 1):
        raise ValueError(f"max_trials of {kernel} must be a positive integer, not {tuner.max_trials!r}")
    reset = {name for one in tuner._autotuners for name in (*one.reset_to_zero, *one.restore_value)}
    if both := reset & {name for one in tuner._autotuners for name in one.read_only}:
        raise ValueError(f"read_only of {kernel} names {min(both)!r}, and so does reset_to_zero or restore_value")
    top_k = tuner.configs_top_k
    if tuner.perf_model and not (isinstance(top_k, int) or (isinstance(top_k, float) and top_k <= 1)):
        raise TypeError(f"top_k of {kernel} must be an integer or a fraction up to 1.0, not {top_k!r}")
    if warn and tuner.perf_model and top_k <= 0:
        warnings.warn(f"top_k of {kernel} is {top_k!r}, and is taken as 1", stacklevel=4)
    for inner in tuner._autotuners[1:]:
        if both := tuner._tuned_names() & inner._tuned_names():
            raise TypeError(f"@autotune is applied twice to {kernel} for {', '.join(sorted(both))}")
