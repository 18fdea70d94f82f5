"""Keeps a worker process for one GPU, and carries on without a candidate that kills or hangs it."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kgen.autotune import Operator
from kgen.autotune.tuner.candidates import Name
from kgen.serving.worker import Order, Outcome, serve

# Importing torch from a cold network disk can take this long.
SECONDS_TO_START = 600


class _Lost(Exception):
    """The worker is gone, and the message says how."""


class Supervisor:
    def __init__(self, gpu: int | None, find_operator: Callable[[str], Operator], time_limit: float) -> None:
        """The worker starts at once. It may be silent for `time_limit` seconds."""
        self._arguments, self._time_limit = (gpu, find_operator), time_limit
        self._lock, self._stopped = threading.Lock(), False
        self._start()

    def run(self, order: Order) -> Outcome:
        while True:
            suspects: set[Name] = set()
            self._won: Outcome | None = None
            try:
                return self._attempt(order, suspects)
            except _Lost as loss:
                had_started = self._is_ready
                with self._lock:
                    self._kill()
                    if self._stopped:
                        return Outcome(error="stopped")
                    self._start()
                if self._won:  # it was lost while compiling for the rest of the bucket
                    return self._won
                if len(suspects) == 1:
                    order = replace(order, barred={**order.barred, suspects.pop(): str(loss)})
                elif had_started and not order.one_at_a_time:
                    order = replace(order, one_at_a_time=True)
                else:
                    return Outcome(error=f"the worker was lost outside any candidate: {loss}")

    def stop(self) -> None:
        """From any thread."""
        with self._lock:
            self._stopped = True
            self._process.kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, *self._arguments), daemon=True)
        self._process.start()
        self._is_ready = False
        theirs.close()

    def _kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _attempt(self, order: Order, suspects: set[Name]) -> Outcome:
        """`suspects` holds the candidates that the worker is busy with."""
        if not self._is_ready:
            self._receive(SECONDS_TO_START)
            self._is_ready = True
        with suppress(OSError):  # then receiving says why
            self._connection.send(order)
        while True:
            kind, detail = self._receive(self._time_limit)
            if kind == "done":
                return detail
            if kind == "lost":
                raise _Lost(detail)
            if kind == "won":
                self._won = detail
            elif detail is not None:
                (suspects.add if kind == "start" else suspects.discard)(detail)

    def _receive(self, seconds: float) -> Any:
        try:
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise _Lost(f"it crashed the worker: {how}") from None
        raise _Lost(f"it did not finish in {seconds:g} s")
