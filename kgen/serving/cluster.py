"""Workers on a Ray cluster. Each order is a Ray task, which Ray runs again elsewhere if its worker or node is lost."""

import logging
import os
from collections.abc import Callable
from typing import Any

import ray

from kgen.autotune import Operator
from kgen.serving.dispatch import Pools
from kgen.serving.supervisor import Supervisor
from kgen.serving.worker import Order, Outcome

RETRIES = 3

# In a Ray worker, which serves task after task.
_supervisors: dict[str | None, Supervisor] = {}


def cluster_pools(find_operator: Callable[[str], Operator], time_limit: float, *, on_gpus: bool) -> Pools:
    """One worker for each GPU, or else for each CPU. With no GPU up, one task makes an autoscaler start one."""
    resources = ray.cluster_resources()
    # max_calls=0 keeps the Ray worker, and so the supervised process, between tasks.
    task = ray.remote(num_gpus=int(on_gpus), num_cpus=int(not on_gpus), max_retries=RETRIES, max_calls=0)(_run)
    count = max(1, int(resources.get("GPU" if on_gpus else "CPU", 1)))
    return {"cluster": [_RayWorker(task, on_gpus, find_operator, time_limit) for _ in range(count)]}


def connect(address: str) -> bool:
    """Whether the cluster has a GPU up."""
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    return bool(ray.cluster_resources().get("GPU"))


class _RayWorker:
    def __init__(self, task: Any, *arguments: Any) -> None:
        self._task, self._arguments, self._running = task, arguments, None

    def run(self, order: Order) -> Outcome:
        self._running = self._task.remote(order, *self._arguments)
        return ray.get(self._running)

    def stop(self) -> None:
        if self._running is not None:
            ray.cancel(self._running, force=True)


def _run(order: Order, on_gpu: bool, find_operator: Callable[[str], Operator], time_limit: float) -> Outcome:
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    # Ray names each task's GPU in this variable, which only a new process obeys.
    if (gpu := os.environ.get("CUDA_VISIBLE_DEVICES")) not in _supervisors:
        for other in _supervisors.values():
            other.stop()
        _supervisors.clear()
        _supervisors[gpu] = Supervisor(0 if on_gpu else None, find_operator, time_limit)
    return _supervisors[gpu].run(order)
