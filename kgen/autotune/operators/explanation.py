"""Says what a call of an operator or a decorated kernel would run, and why. It neither compiles nor times anything."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from kgen import modes
from kgen.autotune.decorators.autotuner import Autotuner
from kgen.autotune.decorators.layers import Arrival, Layer
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.candidates import Candidate
from kgen.autotune.tuner.hints import differences, hints_for
from kgen.autotune.tuner.selection import Selector
from kgen.autotune.tuner.task import Task
from kgen.cache.location import cache_path
from kgen.cache.records import CacheError, Key, Record
from kgen.cache.text import bucket_text, config_text
from kgen.runtime import compat
from kgen.runtime.call import Arguments, Call
from kgen.runtime.device import device_of, goes_to_torch, identify
from kgen.runtime.source import stable_name

Status = Literal["tuned", "untuned", "fixed", "deterministic", "empty", "torch"]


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
    if goes_to_torch(task.device):
        reason = f"{task.device.type} tensors go to torch; TRITON_INTERPRET=1 runs the kernels on CPU tensors"
        return _about_task(task)("torch", reason)
    if task.is_empty:
        return _about_task(task)("empty", "the kernels have nothing to do: the input or the output is empty")
    owner: Any = task.operator
    return _explain_choice(task, owner._selector)


def explain_kernel(kernel: Layer, args: tuple[Any, ...], kwargs: Arguments) -> Explanation:
    """It calls the heuristics and the pruners, as the launch would."""
    call, layer = Call.bind(kernel._kernel, kwargs.pop("grid", None), args, kwargs), kernel
    while isinstance(layer, Layer) and not isinstance(layer, Autotuner):
        call, layer = layer._step(call, lambda configs: configs[0]), layer.fn
    if not isinstance(layer, Autotuner) and layer is call.kernel:
        _require_arguments(call)
        gpu, reason = identify(device_of(call.given.values())).name, "it has no @autotune, and so nothing to choose"
        config = json.loads(json.dumps(call.supplied, default=stable_name))
        return Explanation(kernel.__name__, gpu, "", "", "", "fixed", reason, kernel.__name__, config)
    if not (isinstance(layer, Autotuner) and layer._is_transparent()):
        raise TypeError(f"kgen does not tune {kernel.__name__}: it has a decorator that is not kgen's")
    task = layer._task(call, Arrival(len(args)))
    _require_arguments(task.candidates[0].calls[0])
    if len(task.candidates) == 1 and not task.has_reference:
        reason = "the program has put it in the tuner's `cache`" if task.forced else "it is the only config on offer"
        return _about_task(task)("fixed", reason, kernel.__name__, json.loads(task.candidates[0].config))
    return _explain_choice(task, layer._selector)


def _require_arguments(call: Call) -> None:
    if missing := [name for name in call.kernel.arg_names if name not in call.arguments]:
        raise TypeError(f"{call.kernel.__name__} is not given {', '.join(missing)}")


def _about_task(task: Task) -> Callable[..., Explanation]:
    operator, dtype, layout, sizes = task.bucket
    return partial(Explanation, operator, identify(task.device).name, dtype, layout, sizes)


def _explain_choice(task: Task, selector: Selector) -> Explanation:
    def running(status: Status, reason: str, candidate: Candidate, record: Record | None = None) -> Explanation:
        config = json.loads(candidate.config)
        return _about_task(task)(status, reason, candidate.variant, config, record.id if record else None)

    first, count = task.candidates[0], len(task.candidates)
    if compat.deterministic():
        return running("deterministic", "torch's deterministic flag is set, so the first candidate runs", first)
    if choice := selector.recall(task):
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
    same_bucket = [record for record in records if record.key.sizes == task.key.sizes]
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
    if record.origin == "pinned":
        return f"it was pinned with `kgen cache pin`; {where}"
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
