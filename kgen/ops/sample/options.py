"""Checks the options that are numbers. The values in a tensor cannot be checked without waiting for the GPU."""

from operator import index
from typing import Any

from torch import Tensor

from kgen.ops.arguments import number

# Beyond any vocabulary, and still an int32.
LARGEST_K = 1 << 30


def checked_numbers(temperature: Any, top_k: Any, top_p: Any) -> tuple[Any, ...]:
    if not isinstance(temperature, Tensor) and (temperature := number("temperature", temperature)) < 0:
        raise ValueError(f"temperature must be 0 or more, not {temperature}")
    if not isinstance(top_p, Tensor) and not 0 < (top_p := number("top_p", top_p)) <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    if not isinstance(top_k, Tensor):
        if isinstance(top_k, bool) or not hasattr(top_k, "__index__"):
            raise TypeError(f"top_k must be an integer, not {top_k!r}")
        if (top_k := min(index(top_k), LARGEST_K)) < 0:
            raise ValueError(f"top_k must be positive, or 0 for no limit, not {top_k}")
    return temperature, top_k, top_p
