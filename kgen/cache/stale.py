"""Which records `kgen cache prune` deletes."""

import math
import time
from collections.abc import Sequence
from datetime import datetime

from kgen.cache.records import Record


def stale(records: Sequence[Record], older_than: float | None = None) -> list[Record]:
    """Those with a newer record for their bucket and GPU, and those tuned more than `older_than` seconds ago.

    A pinned record goes only for a newer one that is pinned too.
    """
    dated = [(record, _bucket_and_gpu(record), _tuned_at(record)) for record in records]
    newest: dict[tuple[str, ...], float] = {}
    newest_pinned: dict[tuple[str, ...], float] = {}
    for record, group, when in dated:
        for times in (newest, newest_pinned) if record.origin == "pinned" else (newest,):
            times[group] = max(when, times.get(group, when))
    cutoff = -math.inf if older_than is None else time.time() - older_than
    return [
        record
        for record, group, when in dated
        if when < (newest_pinned[group] if record.origin == "pinned" else max(newest[group], cutoff))
    ]


def _bucket_and_gpu(record: Record) -> tuple[str, ...]:
    key = record.key
    return key.operator, key.dtype, key.layout, key.sizes, key.gpu, key.capability


def _tuned_at(record: Record) -> float:
    try:
        return datetime.fromisoformat(record.tuned_at).timestamp()
    except (ValueError, TypeError):
        raise ValueError(f"record {record.id} has no age: its tuned_at is {record.tuned_at!r}") from None
