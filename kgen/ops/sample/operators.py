"""Describes a call, and declares the operator with its one variant and its workloads."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from triton import Config

from kgen.autotune import Buffer, Operator, Problem, Variant, Workload, autotune
from kgen.autotune.buffer import broadcast_strides
from kgen.dtypes import short_name
from kgen.ops.arguments import FLOATS, check_float, flag, number
from kgen.ops.kernels import generated
from kgen.ops.sample import references
from kgen.ops.sample.options import checked_numbers
from kgen.primitives.tiles import UNIT_STRIDE, VECTOR, tag

# The lanes depend on the vocabulary alone, so that a seed gives the same tokens whichever config wins.
FEWEST_LANES, MOST_LANES, LEAST_DEPTH = 32, 8192, 4
LARGEST_VOCABULARY, MOST_TUNED_ROWS = 1 << 26, 512
INTEGERS = (torch.int32, torch.int64)

NUCLEUS = {"temperature": 0.8, "top_p": 0.9}
SETTINGS = [NUCLEUS, NUCLEUS | {"spread": 0.1}, NUCLEUS | {"spread": 20}, NUCLEUS | {"top_k": 50}]
WORKLOADS = [
    Workload((2, 100), torch.bfloat16, options=NUCLEUS),  # small enough for the interpreter
    *(Workload((rows, 128256), torch.bfloat16, options=setting) for setting in SETTINGS for rows in (1, 64, 256)),
]


@dataclass(frozen=True, kw_only=True)
class Sampling(Problem):
    arguments: dict[str, Any]


def describe(logits: Buffer, temperature: Any, top_k: Any, top_p: Any, seed: Buffer | None) -> Sampling:
    check_float("sample", logits.dtype)
    if logits.ndim not in (1, 2) or not 1 <= (n := logits.shape[-1]) <= LARGEST_VOCABULARY:
        raise ValueError(
            f"logits must be [vocabulary] or [rows, vocabulary], with a vocabulary from 1 to {LARGEST_VOCABULARY}, "
            f"not {list(logits.shape)}"
        )
    rows, (row_stride, stride) = math.prod(logits.shape[:-1]), (0, *broadcast_strides(logits))[-2:]
    is_aligned = stride == 1 and not (logits.misalignment or n % VECTOR or row_stride % VECTOR)
    out, words = (
        Buffer(logits.shape[:-1], torch.int64),
        ["aligned" if is_aligned else "unaligned" if stride == 1 else "strided"],
    )
    arguments = {"logits": logits, "n": tag(n, is_aligned), "seed": seed, "out": out}
    arguments |= {"row_stride": tag(row_stride, is_aligned), "stride": UNIT_STRIDE if stride == 1 else tag(stride)}
    for name, option in ("temperature", temperature), ("top_k", top_k), ("top_p", top_p):
        arguments |= {name: option, f"{name}_stride": None}
        if isinstance(option, Buffer):
            _check_per_row(name, option, rows)
            arguments[f"{name}_stride"] = tag(sum(broadcast_strides(option)))
            words.append(f"{name}:{short_name(option.dtype)}")
    return Sampling(
        dtype=logits.dtype,
        sizes={"n": max(n, FEWEST_LANES * LEAST_DEPTH), "rows": min(rows, MOST_TUNED_ROWS)},
        outputs=[out],
        layout=", ".join(words + ["shifted"] * bool(logits.misalignment) + ["greedy"] * (seed is None)),
        arguments=arguments,
    )


def _check_per_row(name: str, option: Buffer, rows: int) -> None:
    if option.shape not in ((), (1,), (rows,)):
        raise ValueError(f"{name} must be a number, or a tensor of shape [], [1] or [{rows}], not {list(option.shape)}")
    if option.dtype not in (INTEGERS if name == "top_k" else (*FLOATS, torch.float64)):
        raise TypeError(f"{name} must be {'int32 or int64' if name == 'top_k' else 'floating'}, not {option.dtype}")


def configs(lanes: int) -> list[Config]:
    shapes = [(max(1, lanes // (32 * depth)), unroll) for depth, unroll in [(8, 4), (8, 1), (16, 2)]]
    return [Config({"UNROLL": unroll}, num_warps=warps) for warps, unroll in dict.fromkeys(shapes)]


@cache
def _kernels(dtype: torch.dtype, lanes: int) -> list[Any]:
    return [autotune(configs(lanes), key=[])(generated("sample", "sample_by_rejection", dtype))]


def _lanes(problem: Sampling) -> int:
    return min(problem.bucket("n") // LEAST_DEPTH, MOST_LANES)


def _launch(problem: Sampling, kernel: Any) -> None:
    lanes = _lanes(problem)
    kernel[(problem.outputs[0].numel(),)](**problem.arguments, LANES=lanes, DEPTH=problem.bucket("n") // lanes)


def _arguments(
    workload: Workload,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    per_row: bool = False,
    spread: float = references.SPREAD,
) -> tuple[Any, ...]:
    """`per_row` makes each option a tensor. `spread` is the standard deviation of the logits in `kgen bench`."""
    number("spread", spread)
    if workload.dim != -1:
        raise ValueError(f"sample takes no dim, not {workload}")
    logits, options = Buffer(workload.shape, workload.dtype), checked_numbers(temperature, top_k, top_p)
    if flag("per_row", per_row):
        options = tuple(Buffer(logits.shape[:-1], dtype) for dtype in (torch.float32, torch.int64, torch.float32))
    return logits, *options, None if options[0] == 0 else Buffer((), torch.int64)


SAMPLE = Operator(
    "sample",
    describe=describe,
    variants=[Variant("by_rejection", lambda problem: _kernels(problem.dtype, _lanes(problem)), _launch)],
    reference=references.sample,
    workloads=WORKLOADS,
    arguments=_arguments,
    sample=lambda args, outputs: [],
    verify=references.fault,
    condition=references.make_typical,
)
