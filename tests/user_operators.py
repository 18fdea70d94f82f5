"""Operators as a user would declare them, for `--import`. Some of their variants take the process down."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton import Config

from kgen.autotune import Buffer, Operator, Problem, Variant, Workload, autotune


@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr, STRAY: tl.constexpr = 0, FACTOR: tl.constexpr = 2):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at + STRAY, FACTOR * tl.load(x + at, at < n), at < n)


@dataclass(frozen=True, kw_only=True)
class Doubling(Problem):
    x: Buffer


def describe(x):
    return Doubling(dtype=x.dtype, sizes={"n": x.numel()}, outputs=[Buffer(x.shape, x.dtype)], x=x)


def launch(problem, kernel):
    n = problem.x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](problem.x, problem.outputs[0], n)


def variant(name, hook=None, blocks=(64,), **values):
    configs = [Config({"BLOCK": block, **values}, pre_hook=hook) for block in blocks]
    return Variant(name, [autotune(configs, [])(twice)], launch)


def operator(name, *variants, sizes=(100,)):
    workloads = [Workload((size,), torch.float32) for size in sizes]
    return Operator(name, describe=describe, variants=variants, reference=lambda x: 2 * x, workloads=workloads)


def crash(args):
    os.kill(os.getpid(), signal.SIGKILL)


def crash_when_timed(args, calls=[]):  # noqa: B006
    calls.append(None)
    if len(calls) > 1:
        crash(args)


def hang_on_long_inputs(args):
    if args["n"] > 50:
        if marker := os.environ.get("KGEN_TEST_MARKER"):
            Path(marker).touch()
        time.sleep(1000)


def lose_the_ray_worker_once(args):
    try:
        Path(os.environ["KGEN_TEST_MARKER"]).touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getppid(), signal.SIGKILL)  # the Ray worker that started this process
    crash(args)


GOOD = variant("good", blocks=(32, 64))
OPERATORS = [
    operator("double", GOOD),
    operator("fragile", variant("crashes", crash), variant("late", crash_when_timed), GOOD, sizes=[100]),
    operator("sticky", variant("hangs", hang_on_long_inputs), GOOD, sizes=[10, 100]),
    operator("wild", variant("strays", STRAY=1 << 40), GOOD),
    operator("hopeless", variant("wrong", FACTOR=3)),
    operator("spread", variant("good", lose_the_ray_worker_once), sizes=[10, 100, 1000]),
]
