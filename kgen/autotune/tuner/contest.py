"""Compiles, checks and times a task's candidates."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import median
from typing import Any

import torch
import triton

from kgen.autotune.tuner import search
from kgen.autotune.tuner.candidates import Candidate, Name
from kgen.autotune.tuner.task import Task, Testbed
from kgen.autotune.tuner.timing import HEATS, Stopwatch
from kgen.cache.records import Status, Trial
from kgen.modes import NotTunedError
from kgen.runtime import compiler
from kgen.runtime.device import made_current
from kgen.runtime.threads import compile_jobs, submit

SINGLE_HEAT = ((1, float("inf")),)
# A result of a few elements can cancel to nearly nothing by chance, and then every candidate seems wrong.
MOST_SEEDS = 4


class Monitor:
    """Hears of each step at which a candidate could take the process down. This one does not listen."""

    barred: Mapping[Name, str] = {}
    """Candidates that have done so, and how."""
    one_at_a_time = False

    def watching(self, candidate: Candidate | None) -> AbstractContextManager[object]:
        return nullcontext()

    def meanwhile(self) -> None:
        """Is called while the candidates compile, when the contest has nothing else to do."""


class NoWinner(RuntimeError):
    def __str__(self) -> str:
        return self.args[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return NoWinner, self.args


def _no_winner(message: str, cause: Exception | None) -> NoWinner:
    """It is also of the type that Triton raises, such as OutOfResources, which libraries catch to try another way."""
    if not isinstance(cause, triton.TritonError):
        return NoWinner(message)
    kind: Any = type(type(cause).__name__, (NoWinner, type(cause)), {"__init__": RuntimeError.__init__})
    vars(error := kind(message)).update(vars(cause))
    return error


def hold_contest(
    task: Task,
    favourites: Sequence[Name] = (),
    monitor: Monitor | None = None,
    most: int | None = None,
    excused: Container[Name] = (),
) -> list[Trial]:
    """A trial for each candidate tried, best first. `favourites` go first, and `most` overrides the task's limit."""
    by_name = {candidate.name: candidate for candidate in task.candidates}
    first = dict.fromkeys([*favourites, task.candidates[0].name])
    candidates = [by_name[name] for name in {**first, **by_name} if name not in excused]
    most = min(most or task.max_trials or len(candidates), len(candidates))
    contest = _Contest(task, monitor or Monitor())
    leader = contest.race(candidates if most == len(candidates) else search.opening(candidates, len(first), most))
    while (left := most - len(contest.trials)) > 0:
        untried = [candidate for candidate in candidates if candidate.name not in contest.trials]
        count = min(left, max(2, most // 4))
        leader = contest.race([leader, *search.nearest(leader, untried, count)] if leader else untried[:count])
    trials = ranked(contest.trials.values())
    if leader is None:
        notes = "".join(f"\n  {trial.variant} {trial.config}: {trial.note}" for trial in trials)
        cause = next(iter(contest.errors.values()), None)
        raise _no_winner(f"no candidate of {task.bucket.operator} works on {task.summary()}:{notes}", cause) from cause
    return trials


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda one: (one.status != "won", one.microseconds or float("inf")))


def fault_of(task: Task, candidate: Candidate) -> str | None:
    """Checks one candidate as a contest would, and times nothing."""
    contest = _Contest(task, Monitor())
    runs, _ = contest.check_on_seeds([candidate], [task.testbed(seed=0)])
    return None if runs else contest.trials[candidate.name].note


class _Contest:
    def __init__(self, task: Task, monitor: Monitor) -> None:
        self._task, self._monitor = task, monitor
        self.trials: dict[Name, Trial] = {}
        self.errors: dict[Name, Exception] = {}

    def race(self, entrants: Sequence[Candidate]) -> Candidate | None:
        """The fastest of those that work."""
        for candidate in entrants:
            if note := self._monitor.barred.get(candidate.name):
                self._record(candidate.name, "failed", note=note)
        allowed = [candidate for candidate in entrants if candidate.name not in self._monitor.barred]
        with self._loading(allowed):
            testbeds, stopwatch = [self._task.testbed(seed=0)], self._task.stopwatch()
            self._monitor.meanwhile()
        runs, testbed = self.check_on_seeds(allowed, testbeds)
        by_name = {candidate.name: candidate for candidate in allowed}
        return by_name[self._time(runs, by_name, stopwatch, testbed)] if runs else None

    def check_on_seeds(
        self, candidates: Sequence[Candidate], testbeds: list[Testbed]
    ) -> tuple[dict[Name, Callable[[], object]], Testbed]:
        """The runs of those that are right. The first testbed comes in a list, so that it can be freed."""
        runs = self._check(candidates, testbed := testbeds.pop())
        for seed in range(1, MOST_SEEDS):
            if runs or all(candidate.name in self.errors for candidate in candidates):
                break
            del testbed  # before the next takes its memory
            testbed = self._task.testbed(seed)
            runs = self._check(candidates, testbed)
        return runs, testbed

    def _record(self, name: Name, status: Status, microseconds: float | None = None, note: str = "") -> None:
        self.trials[name] = Trial(*name, status, microseconds, note)

    def _fail(self, candidate: Candidate, error: Exception) -> None:
        self.errors[candidate.name] = error
        self._task.note_failure(candidate, error)
        self._record(candidate.name, "failed", note=describe_error(error))

    @contextmanager
    def _loading(self, candidates: Sequence[Candidate]) -> Iterator[None]:
        """Compiles and loads beside the block."""

        def load(candidate: Candidate) -> Exception | None:
            with made_current(self._task.device), self._monitor.watching(candidate):
                return load_error(candidate)

        # Threads will do: MLIR, LLVM and ptxas all run without the GIL.
        threads = 1 if self._monitor.one_at_a_time else compile_jobs()
        with ThreadPoolExecutor(threads, "kgen-compile") as pool:
            compiler.wait_for_triton()
            # The last are the most elaborate, and take longest.
            attempts = [submit(pool, load, candidate) for candidate in reversed(candidates)]
            yield
        # A failure is stored for good, so make sure that it was not a race between the threads.
        for candidate, attempt in zip(candidates, reversed(attempts), strict=True):
            if error := attempt.result() and load(candidate):
                self._fail(candidate, error)

    def _check(self, candidates: Sequence[Candidate], testbed: Testbed) -> dict[Name, Callable[[], object]]:
        runs = {}
        for candidate in candidates:
            if candidate.name in self.errors and not self._task.runs_what_fails:
                continue
            try:
                with self._monitor.watching(candidate):
                    fault = testbed.fault(run := testbed.runner(candidate))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._fail(candidate, error)
                continue
            if fault:
                self._record(candidate.name, "wrong", note=fault)
            else:
                runs[candidate.name] = run
        return runs

    def _time(
        self,
        runs: dict[Name, Callable[[], object]],
        candidates: Mapping[Name, Candidate],
        stopwatch: Stopwatch,
        testbed: Testbed,
    ) -> Name:
        timings: dict[Name, list[float]] = {name: [] for name in runs}
        for repeats, cutoff in HEATS if stopwatch.on_gpu else SINGLE_HEAT:
            apart = [(candidates[name], {name: run}) for name, run in runs.items()]
            for suspect, group in apart if self._monitor.one_at_a_time else [(None, runs)]:
                with self._monitor.watching(suspect):
                    for name, samples in stopwatch.sample(group, repeats, testbed.reset).items():
                        timings[name] += samples
            # By the best timing: a disturbance can only add time, and must not knock out a good candidate.
            leader = min(min(timings[name]) for name in runs)
            for name in [name for name in runs if min(timings[name]) > cutoff * leader]:
                self._record(name, "dropped", median(timings[name]), f"after {len(timings[name])} timings")
                del runs[name]
        winner = min(runs, key=lambda name: median(timings[name]))
        for name in runs:
            self._record(name, "won" if name == winner else "lost", median(timings[name]))
        return winner


def load_error(candidate: Candidate) -> Exception | None:
    try:
        candidate.load()
    except NotTunedError:
        raise
    except Exception as error:
        return error
    return None


def root_cause(error: BaseException) -> BaseException:
    """Triton wraps it in a source listing for each helper on the way to it."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def describe_error(error: BaseException) -> str:
    """One line."""
    error = root_cause(error)
    message = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(message.split())}"[:400]
