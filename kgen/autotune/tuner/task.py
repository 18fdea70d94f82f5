"""What the tuner needs to know of a call, be it of a decorated kernel or of an operator."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
import triton

from kgen.autotune.tuner.candidates import Candidate, Walk, all_candidates
from kgen.autotune.tuner.timing import Stopwatch
from kgen.cache.canonical import canonical
from kgen.cache.records import Bucket, Key
from kgen.runtime.device import identify
from kgen.runtime.source import digest, source_digest


class Testbed(Protocol):
    """Tensors that candidates may run on, which are never the caller's."""

    def runner(self, candidate: Candidate) -> Callable[[], object]: ...

    def reset(self) -> None:
        """Undoes what a run did to its inputs."""

    def fault(self, run: Callable[[], object]) -> str | None:
        """Runs a candidate once, and says what is wrong with its result."""


class Task(ABC):
    device: torch.device
    bucket: Bucket
    code: Hashable = None
    """Tells apart the calls of one bucket whose kernels differ, as those of an edited function do."""
    variant_names: Sequence[str]
    has_reference: bool
    max_trials: int | None = None
    """A search tries no more candidates than this."""
    runs_what_fails = False
    """Whether a candidate that does not load is run all the same, for hooks to hear of it."""

    @abstractmethod
    def walk(self, variant: str) -> Walk | None:
        """None if the variant does not support this call."""

    @abstractmethod
    def testbed(self, seed: int) -> Testbed: ...

    @abstractmethod
    def summary(self) -> str:
        """The arguments, for people."""

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.device)

    def note_failure(self, candidate: Candidate, error: Exception) -> None:  # noqa: B027
        """Hears of each candidate that raises in a contest."""

    def refusal(self) -> ValueError:
        """For a call that has no candidate."""
        return ValueError(f"{self.bucket.operator} has no variant or config for {self.summary()}")

    def as_json(self) -> str:
        """The call, for another process to tune or compile. Empty if that cannot be."""
        return ""

    def siblings(self) -> Iterable["Task"]:
        """Calls of the same bucket that may need binaries of their own."""
        return ()

    def stand_in(self) -> "Task":
        """The task to hold the contest on. It has the same key."""
        return self

    @cached_property
    def candidates(self) -> list[Candidate]:
        """In the order declared, which puts the best guess first."""
        walks = {variant: self.walk(variant) for variant in self.variant_names}
        candidates = [found for variant, walk in walks.items() if walk for found in all_candidates(variant, walk)]
        if not candidates:
            raise self.refusal()
        seen: Counter[tuple[str, str]] = Counter()
        for index, candidate in enumerate(candidates):
            if namesakes := seen[candidate.variant, candidate.config]:
                candidates[index] = replace(candidate, namesakes=namesakes)
            seen[candidate.variant, candidate.config] += 1
        return candidates

    @cached_property
    def key(self) -> Key:
        calls = [call for candidate in self.candidates for call in candidate.calls]
        return Key(
            *self.bucket,
            *identify(self.device),
            triton=triton.__version__,
            source=self.source_of(calls),
            candidates=digest(candidate.variant + candidate.config for candidate in self.candidates),
        )

    def source_of(self, calls: Sequence[Any]) -> str:
        return source_digest(value for call in calls for value in (call.kernel, *call.arguments.values()))

    def with_current_names(self, variant: str, config: str) -> str:
        """A stored config, whose keys may have been renamed since."""
        return config

    def find(self, variant: str, config: str) -> Candidate | None:
        """The order of the config's keys does not matter, but a candidate with its very text comes first."""
        own = [found for found in self.candidates if found.variant == variant]
        config = self.with_current_names(variant, config) if own else config
        exact = next((found for found in own if found.config == config), None)
        return exact or next((found for found in own if canonical(found.config) == canonical(config)), None)
