"""Times calls, each on a cold L2 cache."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from kgen.autotune.compat import INTERPRETING

K = TypeVar("K")


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda" and not INTERPRETING
        if self.on_gpu:
            # Writing this empties L2, and keeps the GPU busy while the host queues the call.
            size = max(256 << 20, 4 * torch.cuda.get_device_properties(device).L2_cache_size)
            self._flush = torch.empty(size // 4, dtype=torch.int32, device=device)

    def sample(
        self, runs: Mapping[K, Callable[[], object]], repeats: int, reset: Callable[[], None] = lambda: None
    ) -> dict[K, list[float]]:
        """Microseconds of each run. The runs take turns, so that a drifting clock treats them alike."""
        readings: dict[K, list[Callable[[], float]]] = {name: [] for name in runs}
        for _ in range(repeats):
            for name, run in runs.items():
                reset()
                readings[name].append(self._time_on_gpu(run) if self.on_gpu else self._time_on_host(run))
        return {name: [read() for read in reads] for name, reads in readings.items()}

    def _time_on_gpu(self, run: Callable[[], object]) -> Callable[[], float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream = torch.cuda.current_stream()
        self._flush.zero_()
        start.record(stream)
        run()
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
