"""The cache as a running program uses it: a database that fails costs one warning, and never the call."""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from kgen.cache.location import cache_path
from kgen.cache.records import Bucket, CacheError, Filter, Key, Miss, Record, Specialisation, Trial
from kgen.cache.store import Store

T = TypeVar("T")

# After a failure, calls do not stall on a lock that is stuck, but still outwait another process's ordinary write.
SHORT_WAIT_SECONDS = {"read": 0.1, "log": 0.1, "save": 1.0}

_warned: set[Path] = set()
_failing: set[tuple[Path, str]] = set()
_failure: ContextVar[str] = ContextVar("failure", default="")


def find(key: Key) -> Record | None:
    return _attempt("read", lambda store: store.find(key))


def near(bucket: Bucket) -> list[Record]:
    return _attempt("read", lambda store: store.near(bucket)) or []


def everything() -> list[Record]:
    return _attempt("read", lambda store: store.records(Filter())) or []


def trials(record: Record) -> list[Trial]:
    return _attempt("read", lambda store: store.trials(record)) or []


def specialisations() -> list[Specialisation]:
    return _attempt("read", lambda store: store.specialisations(Filter())) or []


def log_specialisation(call: Specialisation, *, in_a_hurry: bool) -> None:
    if _attempt("read", lambda store: store.has_specialisation(call), in_a_hurry) is False:
        _attempt("log", lambda store: store.log_specialisation(call), in_a_hurry)


def log_miss(miss: Miss) -> None:
    _attempt("log", lambda store: store.log_miss(miss))


def save(record: Record, trials: Sequence[Trial], *, overwrite: bool) -> Record:
    """The record that stands in the database, or else `record` itself, which has no id."""
    return _attempt("save", lambda store: store.save(record, trials, overwrite=overwrite)) or record


def last_failure() -> str:
    """Why this thread's last operation failed, or nothing if it worked. It tells an unread record from none."""
    return _failure.get()


def _attempt(kind: str, operation: Callable[[Store], T], in_a_hurry: bool = False) -> T | None:
    path = cache_path()
    in_a_hurry |= (path, kind) in _failing
    try:
        result = operation(Store(path, SHORT_WAIT_SECONDS[kind]) if in_a_hurry else Store(path))
    except CacheError as error:
        _failure.set(str(error))
        _failing.add((path, kind))
        if path not in _warned:
            _warned.add(path)
            warnings.warn(f"kgen {error}. Until it can, winners are kept in memory.", RuntimeWarning, stacklevel=1)
        return None
    _failure.set("")
    _failing.discard((path, kind))
    return result
