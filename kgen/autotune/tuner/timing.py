"""Times calls, each on a cold L2 cache."""

import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch
import triton

from kgen.runtime.compat import INTERPRETING, lent_benchmarker

K = TypeVar("K")

# Each heat adds this many timings. Then whoever is slower than the leader by this factor is dropped.
HEATS = ((3, 1.3), (5, 1.1), (12, float("inf")))
# A flush takes about this long on the fastest GPUs.
FLUSH_MICROSECONDS, MOST_FLUSHES = 80, 48


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda" and not INTERPRETING
        self._shuffler = random.Random(0)
        self.host_microseconds: dict[Callable[[], object], list[float]] = {}
        if self.on_gpu:
            size = max(256 << 20, 4 * torch.cuda.get_device_properties(device).L2_cache_size)
            self._flush = torch.empty(size // 4, dtype=torch.int32, device=device)

    def sample(
        self, runs: Mapping[K, Callable[[], object]], repeats: int, reset: Callable[[], None] = lambda: None
    ) -> dict[K, list[float]]:
        """Microseconds of each run. They take turns in a changing order, since a hot run slows the next."""
        readings: dict[K, list[Callable[[], float]]] = {name: [] for name in runs}
        for _ in range(repeats):
            for name, run in self._shuffler.sample(list(runs.items()), len(runs)):
                reset()
                readings[name].append(self._time_on_gpu(run) if self.on_gpu else self._time_on_host(run))
        return {name: [read() for read in reads] for name, reads in readings.items()}

    def _time_on_gpu(self, run: Callable[[], object]) -> Callable[[], float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream()
        # A flush empties L2. It also keeps the GPU busy while the host queues the call, so a slow host gets several.
        host = self.host_microseconds.setdefault(run, [])
        for _ in range(min(1 + int(1.5 * sum(host[-1:]) / FLUSH_MICROSECONDS), MOST_FLUSHES)):
            self._flush.zero_()
        start.record(stream)
        host.append(self._time_on_host(run)())
        end.record(stream)

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) * 1e3

        return read

    def _time_on_host(self, run: Callable[[], object]) -> Callable[[], float]:
        start = time.perf_counter()
        run()
        elapsed = (time.perf_counter() - start) * 1e6
        return lambda: elapsed


class UsersStopwatch(Stopwatch):
    """Leaves the timing to a `do_bench(run, quantiles=...)`, which answers in milliseconds, the median first."""

    NEVER = 1e12
    """Microseconds that stand for an infinite or NaN answer, which a record cannot hold."""

    def __init__(self, do_bench: Callable[..., Any], device: torch.device) -> None:
        super().__init__(torch.device("cpu"))  # it repeats and flushes for itself, so one heat is enough
        self._do_bench, self._device, self._leader = do_bench, device, math.inf

    def _time_on_host(self, run: Callable[[], object]) -> Callable[[], float]:
        with lent_benchmarker(self._benchmark) if self._device.type == "cuda" and not INTERPRETING else nullcontext():
            answer = self._do_bench(run, quantiles=(0.5, 0.2, 0.8))
        microseconds = 1e3 * torch.as_tensor(answer, dtype=torch.float64).flatten()[0].item()
        return lambda: microseconds if microseconds < self.NEVER else self.NEVER

    @cached_property
    def _own(self) -> Stopwatch:
        return Stopwatch(self._device)

    def _benchmark(self, run: Callable[[], object], *args: Any, quantiles: Any = None, **options: Any) -> Any:
        """For a `do_bench` that only wraps the driver's default, which would take 125 ms for each config."""
        if args or options or quantiles is None:
            return triton.testing.do_bench(run, *args, quantiles=quantiles, **options)
        samples: list[float] = []
        for repeats, cutoff in HEATS:
            samples += self._own.sample({0: run}, 2 * repeats)[0]  # more than when the candidates take turns
            if min(samples) > cutoff * self._leader:
                break
        self._leader = min(self._leader, *samples)
        answers = [sorted(samples)[round(quantile * (len(samples) - 1))] / 1e3 for quantile in quantiles]
        return answers if len(answers) > 1 else answers[0]
