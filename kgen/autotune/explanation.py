"""Says what a call of an operator would run, and why. It neither compiles nor times anything."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kgen.autotune import compat
from kgen.autotune.candidates import Candidate
from kgen.autotune.device import goes_to_torch, identify
from kgen.autotune.operator_task import OperatorTask
from kgen.cache.location import cache_path
from kgen.cache.records import CacheError, Key, Record
from kgen.cache.text import bucket_text, config_text

Status = Literal["tuned", "untuned", "deterministic", "empty", "torch"]


@dataclass(frozen=True)
class Explanation:
    operator: str
    gpu: str
    dtype: str
    layout: str
    sizes: str
    status: Status
    reason: str
    variant: str | None = None
    """None if no kernel would run. For an untuned call, the guess that runs when timing is not allowed."""
    config: dict[str, Any] = field(default_factory=dict)
    record_id: int | None = None

    def __str__(self) -> str:
        runs = f"{self.variant} {config_text(self.config)}" if self.variant else "no kgen kernel"
        label = "guess: " if self.status == "untuned" else "runs:  "
        bucket = bucket_text(self.dtype, self.layout, self.sizes)
        return f"{self.operator} on {self.gpu}\nbucket: {bucket}\n{label} {runs}\nwhy:    {self.reason}"


def explain_task(task: OperatorTask) -> Explanation:
    operator, dtype, layout, sizes = task.bucket
    explanation = partial(Explanation, operator, identify(task.device).name, dtype, layout, sizes)

    def running(status: Status, reason: str, candidate: Candidate, record: Record | None = None) -> Explanation:
        return explanation(
            status, reason, candidate.variant, json.loads(candidate.config), record.id if record else None
        )

    if goes_to_torch(task.device):
        reason = f"{task.device.type} tensors go to torch; TRITON_INTERPRET=1 runs the kernels on CPU tensors"
        return explanation("torch", reason)
    if task.is_empty:
        return explanation("empty", "the output is empty")
    first, count = task.candidates[0], len(task.candidates)
    if compat.deterministic():
        return running("deterministic", "torch's deterministic flag is set, so the first candidate runs", first)
    if choice := task.operator._selector.recall(task):
        if choice.record is None:
            return running("untuned", "there was no memory to tune it in this process", choice.candidate)
        return running("tuned", _why_it_won(choice.record, count), choice.candidate, choice.record)

    from kgen.cache.store import Store

    try:
        records = Store(cache_path()).in_bucket(task.bucket)
    except CacheError as error:
        return running("untuned", f"{error}. The first call will time {count} candidates", first)
    for record in records:
        if record.key == task.key and (candidate := task.find(record.variant, record.config)):
            return running("tuned", _why_it_won(record, count), candidate, record)
    return running("untuned", f"{_why_no_hit(task.key, records)}. The first call will time {count} candidates", first)


def _why_it_won(record: Record, count: int) -> str:
    where = "kept in memory" if record.id is None else f"see `kgen cache show {record.id}`"
    clock = " in the interpreter, which is no GPU timing" if compat.INTERPRETING else ""
    return f"it was the fastest of {count} on {record.tuned_on}, at {record.microseconds:.1f} µs{clock}; {where}"


def _why_no_hit(key: Key, records: list[Record]) -> str:
    def differences(record: Record) -> list[str]:
        parts = zip(Key._fields, record.key, key, strict=True)
        return [f"{part} ({theirs}, not {ours})" for part, theirs, ours in parts if theirs != ours]

    if not records:
        return "this bucket has no record"
    nearest = min(records, key=lambda record: len(differences(record)))
    if different := differences(nearest):
        return f"record {nearest.id} is of this bucket, but differs in {' and '.join(different)}"
    return f"record {nearest.id} names a candidate that the code does not declare"
