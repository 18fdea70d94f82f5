"""The table in which kernels and operators remember their launches, and the tuner its winners."""

from collections.abc import Hashable
from contextlib import suppress
from typing import TypeVar

V = TypeVar("V")


class BoundedCache(dict[Hashable, V]):
    """Hits pay for no bookkeeping, so when it is full the oldest entry goes."""

    MOST = 4096

    def remember(self, key: Hashable, value: V) -> V:
        # Only one goes. A table that emptied and grew again would keep setting off Python's full garbage collection.
        with suppress(RuntimeError):  # another thread has changed the table, and the next call will do this
            while len(self) >= self.MOST:
                self.pop(next(iter(self)), None)
        self[key] = value
        return value
