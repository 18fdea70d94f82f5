"""The cache as a running program uses it: a database that fails costs one warning, and never the call."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kgen.cache.location import cache_path
from kgen.cache.records import Bucket, CacheError, Filter, Key, Miss, Record, Trial

if TYPE_CHECKING:
    from kgen.cache.store import Store

T = TypeVar("T")

_failed: set[Path] = set()


def find(key: Key) -> Record | None:
    return _attempt(lambda store: store.find(key))


def near(bucket: Bucket) -> list[Record]:
    return _attempt(lambda store: store.near(bucket)) or []


def everything() -> list[Record]:
    return _attempt(lambda store: store.records(Filter())) or []


def log_miss(miss: Miss) -> None:
    _attempt(lambda store: store.log_miss(miss))


def save(record: Record, trials: Sequence[Trial], *, overwrite: bool) -> Record:
    """The record that stands in the database, or else `record` itself, which has no id."""
    return _attempt(lambda store: store.save(record, trials, overwrite=overwrite)) or record


def _attempt(operation: Callable[["Store"], T]) -> T | None:
    from kgen.cache.store import Store  # sqlite-utils imports pandas, where that is installed

    path = cache_path()
    try:
        # Once it has failed, keep trying, but never wait for it again.
        return operation(Store(path, timeout=0) if path in _failed else Store(path))
    except CacheError as error:
        if path not in _failed:
            _failed.add(path)
            warnings.warn(f"kgen {error}. Winners are kept in memory for this process.", RuntimeWarning, stacklevel=1)
        return None
