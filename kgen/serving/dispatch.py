"""Spreads jobs over GPUs, and writes what comes back to one database."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Protocol

import torch

from kgen.autotune import Operator
from kgen.autotune.operators.jobs import Job
from kgen.cache.store import Store
from kgen.runtime.compat import INTERPRETING
from kgen.serving.supervisor import Supervisor
from kgen.serving.worker import Order, Outcome


class Worker(Protocol):
    """Runs one order at a time on some GPU."""

    def run(self, order: Order) -> Outcome: ...

    def stop(self) -> None: ...


Pools = Mapping[str, Sequence[Worker]]
"""Each job is done once by each pool. Here, a pool is the GPUs of one model."""


def local_pools(find_operator: Callable[[str], Operator], time_limit: float, most_workers: int) -> Pools:
    if INTERPRETING:
        return {"interpreter": [Supervisor(None, find_operator, time_limit)]}
    models: dict[str, list[int]] = {}
    for gpu in range(torch.cuda.device_count()):
        models.setdefault(torch.cuda.get_device_name(gpu), []).append(gpu)
    return {
        model: [Supervisor(gpu, find_operator, time_limit) for gpu in gpus[:most_workers]]
        for model, gpus in models.items()
    }


def dispatch(
    jobs: Sequence[Job], pools: Pools, store: Store, *, force: bool, deadline: float | None
) -> Iterator[tuple[Job, Outcome]]:
    """Yields as each job is done and stored. At the deadline, by `time.monotonic`, it drops the rest."""
    orders = [Order(job.operator.name, job.workload, store.in_bucket(job.task().bucket), force) for job in jobs]
    done: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
    is_over = False

    def work(worker: Worker, waiting: SimpleQueue[int]) -> None:
        while not is_over:
            try:
                index = waiting.get_nowait()
            except Empty:
                return
            try:
                done.put((index, worker.run(orders[index])))
            except Exception as error:
                done.put((index, Outcome(error=" ".join(str(error).split()))))

    for workers in pools.values():
        waiting: SimpleQueue[int] = SimpleQueue()
        for index in range(len(jobs)):
            waiting.put(index)
        for worker in workers:
            Thread(target=work, args=(worker, waiting), daemon=True).start()
    try:
        for _ in range(len(jobs) * len(pools)):
            try:
                index, outcome = done.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
            except Empty:
                return
            if outcome.record and outcome.trials:
                # A record that the worker saw and did not keep was forced, a hint, or no longer compiles.
                replaces = any(record.key == outcome.record.key for record in orders[index].stored)
                outcome = replace(outcome, record=store.save(outcome.record, outcome.trials, overwrite=replaces))
            yield jobs[index], outcome
    finally:
        is_over = True
