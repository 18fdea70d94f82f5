"""Records that are no hit for a call, but whose winner is a good guess for it."""

import math
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.task import Task
from kgen.cache.export import read_export
from kgen.cache.records import Key, Record
from kgen.runtime.device import same_generation

SHIPPED = Path(__file__).with_name("hints.jsonl")
# How many doublings a key value that is no number counts for, when it differs.
UNLIKE = 64


def hints_for(task: Task, stored: Iterable[Record]) -> Iterator[tuple[Record, Candidate]]:
    """Of `stored` and the shipped records, those whose winner this call is offered, the nearest first."""
    key = task.key
    records = [record for record in (*stored, *_shipped().get(key[:3], ())) if _is_similar(record.key, key)]
    records.sort(key=lambda record: record.tuned_at, reverse=True)
    records.sort(key=lambda record: _remoteness(record.key, key))
    for record in records:
        if candidate := task.find(record.variant, record.config):
            yield record, candidate


def differences(theirs: Key, ours: Key) -> list[str]:
    parts = zip(Key._fields, theirs, ours, strict=True)
    return [f"{part} ({other}, not {own})" for part, other, own in parts if other != own]


@cache
def _shipped() -> dict[tuple[str, ...], list[Record]]:
    records: dict[tuple[str, ...], list[Record]] = {}
    for record, _ in read_export(SHIPPED):
        records.setdefault(record.key[:3], []).append(record)
    return records


def _is_similar(theirs: Key, ours: Key) -> bool:
    """The same operator, dtype and layout, on a GPU of the same generation."""
    return theirs[:3] == ours[:3] and same_generation(theirs.capability, ours.capability)


def _remoteness(theirs: Key, ours: Key) -> tuple[float, ...]:
    words = theirs.sizes.split(), ours.sizes.split()
    doublings = sum(map(_doublings, *words)) if len(words[0]) == len(words[1]) else math.inf
    return doublings, theirs.gpu != ours.gpu, theirs.source != ours.source, theirs.triton != ours.triton


def _doublings(theirs: str, ours: str) -> float:
    if theirs == ours:
        return 0
    try:
        return abs(math.log2(int(theirs.partition("=")[2])) - math.log2(int(ours.partition("=")[2])))
    except ValueError:
        return UNLIKE
