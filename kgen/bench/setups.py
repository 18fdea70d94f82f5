"""Checks and times several setups of one model, by the clock."""

import random
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kgen.autotune.tuner.contest import describe_error
from kgen.runtime.device import default_device


class WrongResult(Exception):
    pass


def taking_turns(setups: Collection[str], rounds: int) -> Iterator[str]:
    """Each setup once in each round, in a changing order."""
    for turn in range(rounds):
        yield from random.Random(turn).sample(list(setups), len(setups))


def seconds(step: Callable[[], object], repeats: int = 1) -> float:
    """Of one step, from an idle GPU to an idle GPU."""
    device = torch.get_device_module(default_device())
    device.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    device.synchronize()
    return (time.perf_counter() - start) / repeats


def checked(what: str, found: Tensor, wanted: Tensor, tolerance: float) -> float:
    """The error, relative to the size of torch's result."""
    error = ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()
    if not error <= tolerance:
        raise WrongResult(f"its {what} is {error:.1%} from torch's")
    return error


@contextmanager
def noting_failure(notes: dict[str, str], setup: str) -> Iterator[None]:
    """One setup's failure does not cost the others their times."""
    try:
        yield
    except WrongResult as fault:
        notes[setup] = f"wrong: {fault}"
    except torch.OutOfMemoryError:
        notes[setup] = "out of memory"
    except Exception as error:
        notes[setup] = f"failed: {describe_error(error)}"
