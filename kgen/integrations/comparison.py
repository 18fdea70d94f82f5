"""Finds out whether kgen or torch is faster on a bucket. The answer is stored as a record of `enable.OPERATOR`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kgen import modes
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner import database
from kgen.autotune.tuner.timing import Stopwatch
from kgen.cache.records import Key, Record, Trial
from kgen.integrations.overrides import Override
from kgen.runtime.buffer import buffer_of, random_tensor, with_narrow_gaps
from kgen.runtime.cache import BoundedCache
from kgen.runtime.source import digest

REPEATS = 11
# A tie, within the noise of the timings, stays with torch.
MARGIN = 0.99

_known: BoundedCache[Record] = BoundedCache()


def key_of(task: OperatorTask, with_backward: bool) -> Key:
    key = task.key
    return key._replace(
        operator=f"enable.{key.operator}",
        layout=key.layout + ", with backward" * with_backward,
        candidates=digest([key.candidates, torch.__version__]),
    )


def recorded(key: Key) -> Record | None:
    if (record := _known.get(key) or database.find(key)) is not None:
        _known.remember(key, record)
    return record


def compare(
    key: Key,
    task: OperatorTask,
    override: Override,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    with_backward: bool,
) -> Record:
    """kgen must take less of the GPU's time, which is all that counts in a CUDA graph, and less with the host's too."""
    device = task.device
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(with_backward),
        torch.autograd.set_multithreading_enabled(False),  # another thread would not know the side
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        # Activation checkpointing counts what is saved, and would not find these the second time.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        step = _step(override, args, kwargs, device, with_backward)
        runs = {side: partial(step, side) for side in ("kgen", "torch")}
        stopwatch = Stopwatch(device)
        for run in runs.values():
            run()  # kgen tunes, and torch may plan too
        stopwatch.sample(runs, 2 * stopwatch.on_gpu)  # from which it learns how long the host takes
        timings = stopwatch.sample(runs, REPEATS if stopwatch.on_gpu else 1)
    gpu = {side: median(samples) for side, samples in timings.items()}
    host = {side: median(stopwatch.host_microseconds.get(run, [0])) for side, run in runs.items()}
    wins = gpu["kgen"] < MARGIN * gpu["torch"] and gpu["kgen"] + host["kgen"] < gpu["torch"] + host["torch"]
    winner, loser = ("kgen", "torch") if wins else ("torch", "kgen")
    trials = [
        Trial(side, "{}", "won" if side == winner else "lost", gpu[side], f"and {host[side]:.1f} µs on the host")
        for side in (winner, loser)
    ]
    figures = ", ".join(f"{side} {gpu[side]:.1f} + {host[side]:.1f}" for side in runs)
    about, now = f"{task.summary()}: GPU + host µs were {figures}", datetime.now(UTC).isoformat(timespec="seconds")
    # If another process stored its answer meanwhile, take that one, so that all agree.
    record = database.save(Record(key, winner, "{}", gpu[winner], about, now), trials, overwrite=False)
    _known.remember(key, record)
    return record


def _step(
    override: Override, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device, with_backward: bool
) -> Callable[[str], None]:
    """A call on random stand-ins for the tensors, through the dispatcher as the program's own calls go."""
    generator = torch.Generator(device).manual_seed(0)

    def stand_in(place: int, one: Any) -> Any:
        is_drawn = torch.is_tensor(one) and place not in override.labels
        return random_tensor(with_narrow_gaps(buffer_of(one)), generator) if is_drawn else one

    given = [stand_in(place, one) for place, one in enumerate(args)]
    places = [
        place
        for place, one in enumerate(args)
        if torch.is_tensor(one) and (place < override.trained or one.requires_grad)
    ]
    leaves = [given[place].requires_grad_() for place in places] if with_backward else []
    incoming: list[Tensor] = []

    def step(side: str) -> None:
        with modes.taking(side):
            out = override.aten_op(*given, **kwargs)
            if leaves:
                incoming[:] = incoming or [torch.randn_like(out)]
                torch.autograd.grad(out, leaves, incoming)

    return step
