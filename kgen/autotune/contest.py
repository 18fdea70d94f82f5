"""Compiles, checks and times a task's candidates."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import torch

from kgen.autotune import compat
from kgen.autotune.candidates import Candidate
from kgen.autotune.device import made_current
from kgen.autotune.task import Task
from kgen.autotune.threads import submit
from kgen.cache.records import Status, Trial

# Each heat adds this many timings. Then whoever is slower than the leader by this factor is dropped.
HEATS = ((3, 1.3), (5, 1.1), (12, float("inf")))
SINGLE_HEAT = ((1, float("inf")),)
# A result of a few elements can cancel to nearly nothing by chance, and then every candidate seems wrong.
MOST_SEEDS = 4


def hold_contest(task: Task) -> list[Trial]:
    """A trial for each candidate, best first. Raises if none could win."""
    candidates = task.candidates
    trials: dict[int, Trial] = {}

    def record(index: int, status: Status, microseconds: float | None = None, note: str = "") -> None:
        trials[index] = Trial(candidates[index].variant, candidates[index].config, status, microseconds, note)

    with _loading(candidates, task.device) as errors:
        testbed, stopwatch = task.testbed(seed=0), task.stopwatch()
    runs: dict[int, Callable[[], object]] = {}
    for seed in range(MOST_SEEDS):
        if seed:
            del testbed  # before the next takes its memory
            testbed = task.testbed(seed)
        for index, candidate in enumerate(candidates):
            if errors[index] is None:
                try:
                    if fault := testbed.fault(testbed.runner(candidate)):
                        record(index, "wrong", note=fault)
                    else:
                        runs[index] = testbed.runner(candidate)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    errors[index] = error
            if (cause := errors[index]) is not None:
                record(index, "failed", note=describe_error(cause))
        if runs or all(errors):
            break
    if not runs:
        notes = "".join(f"\n  {trial.variant} {trial.config}: {trial.note}" for trial in trials.values())
        raise RuntimeError(f"no candidate of {task.bucket.operator} works on {task.summary()}:{notes}") from errors[0]

    timings: dict[int, list[float]] = {index: [] for index in runs}
    for repeats, cutoff in HEATS if stopwatch.on_gpu else SINGLE_HEAT:
        for index, samples in stopwatch.sample(runs, repeats, testbed.reset).items():
            timings[index] += samples
        # By the best timing: a disturbance can only add time, and must not knock out a good candidate.
        leader = min(min(timings[index]) for index in runs)
        for index in [index for index in runs if min(timings[index]) > cutoff * leader]:
            record(index, "dropped", median(timings[index]), f"after {len(timings[index])} timings")
            del runs[index]
    winner = min(runs, key=lambda index: median(timings[index]))
    for index in runs:
        record(index, "won" if index == winner else "lost", median(timings[index]))
    return sorted(trials.values(), key=lambda trial: (trial.status != "won", trial.microseconds or float("inf")))


def load_error(candidate: Candidate) -> Exception | None:
    try:
        candidate.load()
    except Exception as error:
        return error
    return None


def describe_error(error: BaseException) -> str:
    """One line. Triton wraps the cause in a source listing for each helper on the way to it."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(message.split())}"[:400]


@contextmanager
def _loading(candidates: Sequence[Candidate], device: torch.device) -> Iterator[list[Exception | None]]:
    """Compiles and loads beside the block. After it, the list holds each candidate's error, or None."""

    def load(candidate: Candidate) -> Exception | None:
        with made_current(device):
            return load_error(candidate)

    errors: list[Exception | None] = []
    # Threads will do: MLIR, LLVM and ptxas all run without the GIL.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "kgen-compile") as pool:
        compat.wait_for_triton()
        # The last are the most elaborate, and take longest.
        attempts = [submit(pool, load, candidate) for candidate in reversed(candidates)]
        yield errors
    # A failure is stored for good, so make sure that it was not a race between the threads.
    for candidate, attempt in zip(candidates, reversed(attempts), strict=True):
        errors.append(attempt.result() and load_error(candidate))
