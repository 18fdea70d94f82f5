"""The process in which candidates run. It says what it is about to do, so that its supervisor knows whom to blame."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch

from kgen import modes
from kgen.autotune import Operator, Workload
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.autotune.tuner.candidates import Candidate, Name
from kgen.autotune.tuner.contest import Monitor, describe_error
from kgen.autotune.tuner.siblings import load_for_siblings
from kgen.autotune.tuner.tuning import adopt, make_record
from kgen.cache.records import Record, Trial
from kgen.runtime import compiler
from kgen.runtime.threads import end_with_parent


@dataclass(frozen=True)
class Order:
    """A job as it travels. The worker sees no database."""

    operator: str
    workload: Workload | StoredCall
    stored: Sequence[Record]
    """The bucket's records."""
    force: bool
    barred: Mapping[Name, str] = field(default_factory=dict)
    one_at_a_time: bool = False


@dataclass(frozen=True)
class Outcome:
    record: Record | None = None
    trials: Sequence[Trial] = ()
    """None are given for a record that was stored already."""
    error: str = ""


def serve(connection: Connection, gpu: int | None, find_operator: Callable[[str], Operator]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor decides
    end_with_parent()
    modes.configure(mode="tune")
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.zeros(1, device="cuda")
    compiler.wait_for_triton()
    connection.send(("ready", None))
    while True:
        try:
            order = connection.recv()
        except EOFError:
            return
        reporter = _Reporter(connection, order)
        try:
            with reporter.watching(None):
                outcome = _fulfil(order, find_operator(order.operator), reporter)
        except torch.OutOfMemoryError:
            outcome = Outcome(error="the GPU has too little free memory")
        except Exception as error:
            outcome = Outcome(error=" ".join(str(error).split()) or type(error).__name__)
        connection.send(("done", outcome))


def _fulfil(order: Order, operator: Operator, monitor: "_Reporter") -> Outcome:
    task = Job(operator, order.workload).task()
    hit = next((record for record in order.stored if record.key == task.key and record.origin != "hint"), None)
    if hit and (hit.origin == "pinned" or not order.force) and (winner := adopt(task, hit)):
        outcome = Outcome(hit)
    else:
        record, trials = make_record(task, order.stored, in_a_hurry=False, monitor=monitor)
        outcome, winner = Outcome(record, trials), adopt(task, record)
    monitor.send("won", outcome)
    if winner:
        load_for_siblings(task, winner, monitor)
    return outcome


class _Reporter(Monitor):
    def __init__(self, connection: Connection, order: Order) -> None:
        self.barred, self.one_at_a_time = order.barred, order.one_at_a_time
        self._connection, self._lock = connection, threading.Lock()

    @contextmanager
    def watching(self, candidate: Candidate | None) -> Iterator[None]:
        name = candidate and candidate.name
        self.send("start", name)
        try:
            yield
        finally:
            self._leave_if_the_context_is_lost()
            self.send("end", name)

    def _leave_if_the_context_is_lost(self) -> None:
        """After a fault such as an illegal address, every later CUDA call of the process fails."""
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:
            self.send("lost", f"it corrupted the CUDA context: {describe_error(error)}")
            os._exit(1)

    def send(self, *message: Any) -> None:
        with self._lock:
            self._connection.send(message)
