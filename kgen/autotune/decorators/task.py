"""One call of a decorated kernel, as the tuner sees it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, product
from types import SimpleNamespace
from typing import Any

import torch
from triton import Config
from triton.runtime.errors import AutotunerError

from kgen.autotune.decorators.descriptors import has_descriptor, shaped_by_hooks
from kgen.autotune.decorators.layers import Arrival
from kgen.autotune.decorators.reference import CheckedCopies
from kgen.autotune.decorators.scratch import Care, ScratchCopies
from kgen.autotune.tuner.candidates import Candidate, Choose, Walk, all_candidates
from kgen.autotune.tuner.siblings import lengths_like
from kgen.autotune.tuner.task import Task
from kgen.autotune.tuner.timing import Stopwatch, UsersStopwatch
from kgen.cache.records import Bucket
from kgen.dtypes import short_name
from kgen.runtime.call import Arguments, Call
from kgen.runtime.compat import TritonsAutotuner, is_descriptor
from kgen.runtime.device import device_of, tensors_in
from kgen.runtime.source import function_words, stable_name

MOST_SIBLINGS = 4096


class AllPruned(AutotunerError, ValueError):
    pass


def _tritons_words_for_all_pruned() -> str | None:
    """Programs compare them, so they are taken from the installed Triton."""
    try:
        TritonsAutotuner.prune_configs(SimpleNamespace(configs=[], nargs={}, early_config_prune=lambda *_: []), {})
    except AutotunerError as error:
        return error.error_message
    return "pruning has left no config"


class KernelTask(Task):
    def __init__(self, autotuner: Any, call: Call, arrival: Arrival) -> None:
        """`autotuner` is the outermost of the kernel's, and `call` is as it arrives there."""
        self.autotuner, self.call, self.arrival = autotuner, call, arrival
        self.tuners: list[Any] = autotuner._autotuners
        self.cache_keys = {tuner: cache_key(tuner, call.given | call.supplied) for tuner in self.tuners}
        # The configs that the program itself has put in an Autotuner's `cache`.
        self.forced: dict[Any, Config] = {
            tuner: tuner.cache[key]
            for tuner, key in self.cache_keys.items()
            if key is not None and key in tuner.cache and tuner.cache[key] is not tuner._published.get(key)
        }
        self.code = tuple(map(id, self.forced.values()))
        # The program has taken the winner out of a `cache`, which makes Triton tune again.
        self.was_evicted = any(
            key in tuner._published and key not in tuner.cache and not tuner.cache_results
            for tuner, key in self.cache_keys.items()
        )
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.failures: list[tuple[Candidate, Exception]] = []
        self.runs_what_fails = any(self._hooks("post_hook"))
        self.device = device_of(call.given.values())
        self.variant_names = [autotuner.__name__]
        self.rounding = {name: tuner.bucket.get(name) for tuner in self.tuners for name in tuner.keys}
        self._reference, self._do_bench = self._option("reference"), self._option("_users_bench")
        self.has_reference, self.max_trials = self._reference is not None, self._option("max_trials")
        dtypes = ",".join(short_name(tensor.dtype) for tensor in tensors_in(self._in_signature_order().values()))
        # A winner that was never checked must not stand once there is a reference.
        layout = " ".join(["checked"] * self.has_reference + function_words(self._in_signature_order().values()))
        self.bucket = Bucket(autotuner.__name__, dtypes, layout, self._key_values())

    def _option(self, name: str) -> Any:
        """Of stacked Autotuners, the outermost that sets it decides."""
        return next((value for tuner in self.tuners if (value := getattr(tuner, name)) is not None), None)

    def walk(self, variant: str) -> Walk:
        return self._walk

    def _walk(self, choose: Choose) -> list[Call]:
        call = self.call
        for layer in self.autotuner._layers:
            if layer is self.autotuner:
                call = self.autotuner._apply(choose(self._outermost_offer), call)
            elif layer in self.tuners:
                tuner: Any = layer
                call = tuner._apply(choose(self._offer(tuner, call)), call)
            else:
                with suppress(KeyError):  # the hooks need a value that is yet to be supplied
                    call = _shaped(call)
                call = layer._step(call, choose)
        return [_shaped(call)]

    @cached_property
    def _outermost_offer(self) -> Sequence[Config]:
        """Every candidate starts here, and a performance model may be slow."""
        configs = self.autotuner.configs
        return configs if len(configs) == 1 else self._offer(self.autotuner, self.call)

    def _offer(self, tuner: Any, call: Call) -> Sequence[Config]:
        return [self.forced[tuner]] if tuner in self.forced else tuner._offered(call, self.arrival.positional)

    def refusal(self) -> ValueError:
        """Only pruning can leave no config."""
        error = AllPruned(_tritons_words_for_all_pruned())
        error.add_note(f"The kernel is {self.bucket.operator}, and the call has {self.summary()}")
        return error

    def note_failure(self, candidate: Candidate, error: Exception) -> None:
        self.failures.append((candidate, error))

    def _hooks(self, name: str) -> list[Callable[..., Any]]:
        return [hook for tuner in self.tuners if (hook := getattr(tuner, name)) not in tuner._tritons_hooks]

    def _in_signature_order(self) -> dict[str, Any]:
        arguments = self.call.arguments
        return {name: arguments[name] for name in self.call.kernel.arg_names if name in arguments}

    def _key_values(self) -> str:
        arguments = self.call.arguments
        if not self.rounding.keys() <= {*self.call.given, *self.call.supplied}:  # an inner layer may supply it
            first = next(all_candidates(self.variant_names[0], self._walk), None) or self.candidates[0]
            arguments = first.calls[0].arguments
        return " ".join(
            f"{name}={_as_text(round_up(arguments[name]) if round_up else arguments.get(name))}"
            for name, round_up in self.rounding.items()
        )

    def siblings(self) -> Iterator[Task]:
        given = self.call.given
        constexprs = {parameter.name for parameter in self.call.kernel.params if parameter.is_constexpr}
        lengths = {
            name: _lengths_like(given[name], round_up)
            for name, round_up in self.rounding.items()
            if round_up and type(given.get(name)) is int and name not in constexprs
        }
        for values in islice(product(*lengths.values()), 1, MOST_SIBLINGS):
            with suppress(Exception):  # a heuristic may refuse a length that does not fit the tensors
                call = self.call._replace(given=given | dict(zip(lengths, values, strict=True)), supplied={})
                for layer in self.arrival.heuristics:
                    call = layer._step(call)
                yield KernelTask(self.autotuner, call, self.arrival)

    def summary(self) -> str:
        return " ".join(f"{name}={_as_text(value)}" for name, value in self._in_signature_order().items())

    def stopwatch(self) -> Stopwatch:
        return UsersStopwatch(self._do_bench, self.device) if self._do_bench else super().stopwatch()

    def restore_originals(self) -> None:
        """Of `restore_value` and `reset_to_zero`. A run on copies may still have reached them, by a pointer table."""
        for tensor, before in self._originals:
            tensor.copy_(before)

    def testbed(self, seed: int) -> ScratchCopies:
        care = Care(
            zeroed=[name for tuner in self.tuners for name in tuner.reset_to_zero],
            restored=[name for tuner in self.tuners for name in tuner.restore_value],
            read_only=[name for tuner in self.tuners for name in tuner.read_only],
            before=self._hooks("pre_hook"),
            after=self._hooks("post_hook")[::-1],
            in_every_run=self._do_bench is not None,
        )
        if not self._originals:
            named = tensors_in(map(self.call.arguments.get, [*care.zeroed, *care.restored]))
            self._originals = [(tensor.data, tensor.detach().clone()) for tensor in named]
        return CheckedCopies(self.call, care, self._reference) if self._reference else ScratchCopies(care)


def cache_key(tuner: Any, arguments: Arguments) -> Hashable | None:
    """Where Triton keeps this call's config in `tuner.cache`. None where it keeps none, or would keep a tensor."""
    named = {name: value for name, value in arguments.items() if name in tuner.arg_names}
    values = [tuner.bucket.get(name, lambda same: same)(named[name]) for name in tuner.keys if name in named]
    key = *values, *(str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    try:
        hash(key)
    except TypeError:
        return None
    return None if len(tuner.configs) == 1 or any(True for _ in tensors_in(values)) else key


def _lengths_like(length: int, round_up: Callable[[int], Any]) -> list[int]:
    """A heuristic may ask whether its block size divides the length, so every power of two makes a kind."""
    return lengths_like(length, lambda other: round_up(other) == round_up(length), lambda n: (n == 1, n & -n))


def _shaped(call: Call) -> Call:
    return shaped_by_hooks(call) if call.hooks and has_descriptor(call) else call


def _as_text(value: Any) -> str:
    if is_descriptor(value):
        return f"descriptor({_as_text(value.base)})"
    if isinstance(value, torch.Tensor):
        return f"{short_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_text, value))})"
    return next(map(_as_text, tensors_in([value])), None) or stable_name(value)
