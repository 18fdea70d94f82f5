"""What the cache holds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class CacheError(Exception):
    """The database cannot be used. The message names the file and the cause."""


class Bucket(NamedTuple):
    """The problems that share a winner."""

    operator: str
    dtype: str
    layout: str
    sizes: str


class Key(NamedTuple):
    """A bucket, and all else that a winner depends on."""

    operator: str
    dtype: str
    layout: str
    sizes: str
    gpu: str
    capability: str
    triton: str
    source: str
    candidates: str


Status = Literal["won", "lost", "dropped", "wrong", "failed"]
Origin = Literal["hint", "contest", "pinned"]
"""A record gives way to one of a later origin."""


@dataclass(frozen=True)
class Trial:
    variant: str
    config: str
    """A JSON object. It is only ever compared with the configs that the code declares."""
    status: Status
    microseconds: float | None = None
    note: str = ""

    @property
    def name(self) -> tuple[str, str]:
        return self.variant, self.config


@dataclass(frozen=True)
class Record:
    key: Key
    variant: str
    config: str
    microseconds: float
    tuned_on: str
    """The arguments that the trials ran on."""
    tuned_at: str
    id: int | None = None
    arguments: str = ""
    """An operator's call as JSON, from which its winner can be compiled again. Empty for a decorated kernel."""
    origin: Origin = "contest"
    """`hint` if an older record's winner was only checked again, and raced no others. `pinned` if a user chose it."""


class Miss(NamedTuple):
    """A call that found no record while tuning was not allowed."""

    operator: str
    dtype: str
    layout: str
    sizes: str
    gpu: str
    summary: str
    arguments: str


class Specialisation(NamedTuple):
    """A call of a decorated kernel that needed a binary of its own, from which a warm-up can compile that again."""

    operator: str
    dtype: str
    gpu: str
    capability: str
    source: str
    digest: str
    """Of all that the binary and its bucket depend on."""
    arguments: str


@dataclass(frozen=True)
class Filter:
    """Selects records. A field left as None selects all."""

    operator: str | None = None
    """`softmax` also selects `softmax.backward`."""
    dtype: str | None = None
    gpu: str | None = None
    """Any part of the name, in either case."""
