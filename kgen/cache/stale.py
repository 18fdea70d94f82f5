"""Which records `kgen cache prune` deletes."""

import math
import time
from collections.abc import Sequence
from datetime import datetime

from kgen.cache.records import Record


def stale(records: Sequence[Record], older_than: float | None = None) -> list[Record]:
    """Those with a newer record for their bucket and GPU, and unless pinned, those older than `older_than` seconds."""
    dated = [(record, _bucket_and_gpu(record), _tuned_at(record)) for record in records]
    newest: dict[tuple[str, ...], float] = {}
    for _, group, when in dated:
        newest[group] = max(when, newest.get(group, when))
    cutoff = -math.inf if older_than is None else time.time() - older_than
    return [
        record for record, group, when in dated if when < newest[group] or (when < cutoff and record.origin != "pinned")
    ]


def _bucket_and_gpu(record: Record) -> tuple[str, ...]:
    key = record.key
    return key.operator, key.dtype, key.layout, key.sizes, key.gpu, key.capability


def _tuned_at(record: Record) -> float:
    try:
        return datetime.fromisoformat(record.tuned_at).timestamp()
    except (ValueError, TypeError):
        raise ValueError(f"record {record.id} has no age: its tuned_at is {record.tuned_at!r}") from None
