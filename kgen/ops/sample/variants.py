"""The one variant, with its configs and its launch."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from triton import Config

from kgen.autotune import Problem, Variant, autotune
from kgen.templates.kernels import kernel_of

# The lanes depend on the vocabulary alone, so that a seed gives the same tokens whichever config wins.
FEWEST_LANES, MOST_LANES, LEAST_DEPTH = 32, 8192, 4


@dataclass(frozen=True, kw_only=True)
class Sampling(Problem):
    arguments: dict[str, Any]


def configs(lanes: int) -> list[Config]:
    shapes = [(max(1, lanes // (32 * depth)), unroll) for depth, unroll in [(8, 4), (8, 1), (16, 2)]]
    return [Config({"UNROLL": unroll}, num_warps=warps) for warps, unroll in dict.fromkeys(shapes)]


@cache
def _kernels(dtype: torch.dtype, lanes: int) -> list[Any]:
    return [autotune(configs(lanes), key=[])(kernel_of("sample", "sample_by_rejection", dtype))]


def _lanes(problem: Sampling) -> int:
    return min(problem.bucket("n") // LEAST_DEPTH, MOST_LANES)


def _launch(problem: Sampling, kernel: Any) -> None:
    lanes = _lanes(problem)
    kernel[(problem.outputs[0].numel(),)](**problem.arguments, LANES=lanes, DEPTH=problem.bucket("n") // lanes)


BY_REJECTION = Variant("by_rejection", lambda problem: _kernels(problem.dtype, _lanes(problem)), _launch)
