"""Says what a call of an operator would run, and why. It neither compiles nor times anything."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kgen import modes
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.hints import differences, hints_for
from kgen.cache.location import cache_path
from kgen.cache.records import CacheError, Key, Record
from kgen.cache.text import bucket_text, config_text
from kgen.runtime import compat
from kgen.runtime.device import goes_to_torch, identify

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
        return explanation("empty", "the kernels have nothing to do: the input or the output is empty")
    first, count = task.candidates[0], len(task.candidates)
    if compat.deterministic():
        return running("deterministic", "torch's deterministic flag is set, so the first candidate runs", first)
    owner: Any = task.operator
    if choice := owner._selector.recall(task):
        if choice.record is None:
            return running("untuned", "there was no memory to tune it in this process", choice.candidate)
        return running("tuned", _why_it_won(choice.record, count), choice.candidate, choice.record)

    from kgen.cache.store import Store

    try:
        records, trouble = Store(cache_path()).near(task.bucket), ""
    except CacheError as error:
        records, trouble = [], str(error)
    for record in records:
        if record.key == task.key and (candidate := task.find(record.variant, record.config)):
            return running("tuned", _why_it_won(record, count), candidate, record)
    hint, guess = next(hints_for(task, records), (None, first))
    same_bucket = [record for record in records if record.key.sizes == sizes]
    reasons = [trouble or _why_no_hit(task.key, same_bucket), *([_about(hint, task.key)] if hint else [])]
    return running("untuned", ". ".join([*reasons, _WHAT_A_CALL_DOES[modes.current()].format(count)]), guess)


_WHAT_A_CALL_DOES = {
    "tune": "The first call will time up to {} candidates",
    "frozen": "The mode is frozen, so a call runs the guess and logs a miss",
    "strict": "The mode is strict, so a call raises NotTunedError",
}


def _about(hint: Record, key: Key) -> str:
    source = "a record that comes with kgen" if hint.id is None else f"record {hint.id}"
    different = " and ".join(differences(hint.key, key))
    return f"The guess is a hint from {source}" + f", which differs in {different}" * bool(different)


def _why_it_won(record: Record, count: int) -> str:
    where = "kept in memory" if record.id is None else f"see `kgen cache show {record.id}`"
    if record.origin == "hint":
        return f"it won in an older record, and was checked again; `kgen tune` would race all {count}; {where}"
    clock = " in the interpreter, which is no GPU timing" if compat.INTERPRETING else ""
    return f"it was the fastest of {count} on {record.tuned_on}, at {record.microseconds:.1f} µs{clock}; {where}"


def _why_no_hit(key: Key, records: list[Record]) -> str:
    if not records:
        return "this bucket has no record"
    nearest = min(records, key=lambda record: len(differences(record.key, key)))
    if different := differences(nearest.key, key):
        return f"record {nearest.id} is of this bucket, but differs in {' and '.join(different)}"
    return f"record {nearest.id} names a candidate that the code does not declare"
