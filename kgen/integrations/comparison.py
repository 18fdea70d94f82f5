"""Finds out whether kgen or torch is faster on a bucket. The answer is stored as a record of `enable.OPERATOR`.

One comparison is of warm calls. A second, of the first call on a new shape, is made if a program brings many.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen import modes
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner import database
from kgen.autotune.tuner.timing import Stopwatch
from kgen.cache.records import Key, Record, Trial
from kgen.integrations.buckets import Place, task_of
from kgen.integrations.overrides import Override
from kgen.runtime.buffer import Buffer, buffer_of, random_tensor, with_narrow_gaps
from kgen.runtime.cache import BoundedCache
from kgen.runtime.source import digest

SIDES = "kgen", "torch"
REPEATS = 11
# A tie, within the noise of the timings, stays with torch.
MARGIN = 0.99
# The least of so many first calls counts: kgen's first also loads its kernels, and its second traces a formula.
NEW_SHAPES = 3
# Microseconds. A smaller saving on a new shape is within the noise of a single call, or hides behind the GPU's queue.
LEAST_SAVING = 1000
ANY_NUMBER_OF_CALLS = 10**9
# Elements. It keeps every alignment that torch's kernels and kgen's look for.
PADDING = 16

Run = Callable[[], None]

_known: BoundedCache[Record] = BoundedCache()


class Specimen(NamedTuple):
    """The program's call that a comparison imitates, with torch's arguments."""

    override: Override
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: Place

    def task(self) -> OperatorTask:
        return task_of(self.override, self.override.convert(*self.args, **self.kwargs))


def key_of(task: OperatorTask, with_backward: bool) -> Key:
    key = task.key
    return key._replace(
        operator=f"enable.{key.operator}",
        layout=key.layout + ", with backward" * with_backward,
        candidates=digest([key.candidates, torch.__version__]),
    )


def key_for_new_shapes(warm: Key) -> Key:
    return warm._replace(layout=warm.layout + ", new shapes")


def recorded(key: Key) -> Record | None:
    if (record := _known.get(key) or database.find(key)) is not None:
        _known.remember(key, record)
    return record


def compare(key: Key, specimen: Specimen) -> Record:
    """kgen must take less of the GPU's time, which is all that counts in a CUDA graph, and less with the host's too."""
    gpu, host = _time_warm_calls(specimen)
    wins = gpu["kgen"] < MARGIN * gpu["torch"] and gpu["kgen"] + host["kgen"] < gpu["torch"] + host["torch"]
    notes = {side: f"and {host[side]:.1f} µs on the host" for side in SIDES}
    about = f"{specimen.task().summary()}: {_warm_text(gpu, host)}"
    return _saved(key, "kgen" if wins else "torch", {}, gpu, notes, about)


def time_first_call(specimen: Specimen) -> dict[str, float]:
    """The microseconds of host time by which each side's first call on this shape exceeds its second."""
    with _apart_from_the_program(specimen.place):
        # torch may have planned this very call before `enable`, but not with these strides.
        padded = specimen._replace(args=_stand_ins(specimen, _padded))
        fits = padded.task().bucket == specimen.place.bucket
        runs = _runs(padded if fits else specimen._replace(args=_stand_ins(specimen)))
        timings = {side: [_on_host(run, specimen.place.device) for _ in range(2)] for side, run in runs.items()}
    return {side: max(first - second, 0) for side, (first, second) in timings.items()}


def compare_new_shapes(
    key: Key, specimen: Specimen, first_calls: Sequence[Mapping[str, float]], warm_winner: str
) -> Record:
    """The other side wins if it saves time on a new shape, but only for so many calls as use that saving up."""
    first = {side: min(timed[side] for timed in first_calls) for side in SIDES}
    (other,) = set(SIDES) - {warm_winner}
    about = f"{specimen.task().summary()}: a new shape adds kgen {first['kgen']:.0f}, torch {first['torch']:.0f} µs"
    notes = dict.fromkeys(SIDES, "more on the host for a shape's first call")
    if (saving := first[warm_winner] - first[other]) < LEAST_SAVING:
        return _saved(key, warm_winner, {}, first, notes, about)
    gpu, host = _time_warm_calls(specimen)
    loss = gpu[other] - gpu[warm_winner] + max(host[other] - host[warm_winner], 0)
    calls = min(int(saving / loss), ANY_NUMBER_OF_CALLS) if loss > 0 else ANY_NUMBER_OF_CALLS
    return _saved(key, other, {"most_calls": calls}, first, notes, f"{about}; warm, {_warm_text(gpu, host)}")


def most_calls(record: Record) -> int:
    """For each shape, up to which the winner of a comparison on new shapes stays ahead."""
    try:
        return int(json.loads(record.config)["most_calls"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return 0


def _warm_text(gpu: Mapping[str, float], host: Mapping[str, float]) -> str:
    return "GPU + host µs were " + ", ".join(f"{side} {gpu[side]:.1f} + {host[side]:.1f}" for side in SIDES)


def _saved(
    key: Key, winner: str, config: Mapping[str, int], times: Mapping[str, float], notes: Mapping[str, str], about: str
) -> Record:
    (loser,), text = set(SIDES) - {winner}, json.dumps(config)
    trials = [Trial(winner, text, "won", times[winner], notes[winner])]
    trials.append(Trial(loser, "{}", "lost", times[loser], notes[loser]))
    now = datetime.now(UTC).isoformat(timespec="seconds")
    # If another process stored its answer meanwhile, take that one, so that all agree.
    record = database.save(Record(key, winner, text, times[winner], about, now), trials, overwrite=False)
    return _known.remember(key, record)


def _time_warm_calls(specimen: Specimen) -> tuple[dict[str, float], dict[str, float]]:
    """Each side's microseconds on the GPU, and on the host."""
    with _apart_from_the_program(specimen.place):
        runs = _runs(specimen._replace(args=_stand_ins(specimen)))
        stopwatch = Stopwatch(specimen.place.device)
        for run in runs.values():
            run()  # kgen tunes, and torch may plan too
        stopwatch.sample(runs, 2 * stopwatch.on_gpu)  # from which it learns how long the host takes
        timings = stopwatch.sample(runs, REPEATS if stopwatch.on_gpu else 1)
    gpu = {side: median(samples) for side, samples in timings.items()}
    return gpu, {side: median(stopwatch.host_microseconds.get(run, [0])) for side, run in runs.items()}


def _on_host(run: Run, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()  # a full queue would make the host wait
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


@contextmanager
def _apart_from_the_program(place: Place) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(place.with_backward),
        torch.autograd.set_multithreading_enabled(False),  # another thread would not know the side
        torch.random.fork_rng([place.device] if place.device.type == "cuda" else []),
        # Activation checkpointing counts what is saved, and would not find these the second time.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _padded(buffer: Buffer) -> Buffer:
    """With a gap after each entry of its first dimension, if that is the outermost and the gaps add little memory."""
    strides = buffer.stride()
    if buffer.ndim < 2 or strides[0] < max(strides) or (buffer.shape[0] > 1 and strides[0] < 8 * PADDING):
        return buffer
    return replace(buffer, strides=(strides[0] + PADDING, *strides[1:]))


def _stand_ins(specimen: Specimen, change: Callable[[Buffer], Buffer] = lambda buffer: buffer) -> list[Any]:
    """The arguments with random tensors, which require gradients if the comparison takes theirs."""
    override, generator = specimen.override, torch.Generator(specimen.place.device).manual_seed(0)

    def stand_in(at: int, one: Any) -> Any:
        if not torch.is_tensor(one) or at in override.labels:
            return one
        is_trained = specimen.place.with_backward and (at < override.trained or one.requires_grad)
        return random_tensor(change(with_narrow_gaps(buffer_of(one))), generator).requires_grad_(is_trained)

    return [stand_in(at, one) for at, one in enumerate(specimen.args)]


def _runs(specimen: Specimen) -> dict[str, Run]:
    """Each side's call, through the dispatcher as the program's own calls go."""
    leaves = [one for one in specimen.args if torch.is_tensor(one) and one.requires_grad]
    incoming: list[Tensor] = []

    def step(side: str) -> None:
        with modes.taking(side):
            out = specimen.override.aten_op(*specimen.args, **specimen.kwargs)
            if specimen.place.with_backward:
                incoming[:] = incoming or [torch.randn_like(out)]
                torch.autograd.grad(out, leaves, incoming)

    return {side: partial(step, side) for side in SIDES}
