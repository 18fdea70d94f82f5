"""Sends each call of an overridden torch operator to kgen or back to torch, and remembers why."""

from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from kgen import modes
from kgen.autotune.tuner.contest import describe_error
from kgen.cache.records import Record
from kgen.cache.text import bucket_text
from kgen.integrations import comparison
from kgen.integrations.arrivals import FEW_SHAPES, Arrivals, arrivals_in
from kgen.integrations.buckets import Place, place_of, task_of
from kgen.integrations.comparison import Specimen
from kgen.integrations.overrides import Override
from kgen.integrations.running import on_kgen
from kgen.runtime import compat, launcher
from kgen.runtime.cache import BoundedCache
from kgen.runtime.device import is_capturing, made_current
from kgen.runtime.signature import signature, without_sizes

Side = Literal["kgen", "torch"]
REFUSALS = TypeError, ValueError, IndexError

is_probing: ContextVar[bool] = ContextVar("probing", default=False)
"""The active dispatch mode is kgen's own, and wants the calls to go where they would without it."""


@dataclass
class Route:
    operator: str
    bucket: str
    """Empty for calls that kgen does not support."""
    side: Side
    reason: str
    calls: int = 0


class _Known(NamedTuple):
    """What a signature's later calls need."""

    route: Route
    arrivals: Arrivals | None = None


@dataclass
class _Verdict:
    """For one bucket."""

    warm: Route
    record: Record | None = None
    """Of the warm comparison, for as long as new shapes may overturn it."""
    arrivals: Arrivals = field(default_factory=Arrivals)
    has_looked_up: bool = False
    new_shapes: Record | None = None
    turned: Route | None = None


class Router:
    def __init__(self, force: bool) -> None:
        self.routes: BoundedCache[Route] = BoundedCache()
        self._force = force
        self._by_bucket: BoundedCache[_Verdict] = BoundedCache()
        self._by_signature: BoundedCache[_Known] = BoundedCache()

    def try_kgen(self, override: Override, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        """None leaves the call to torch. Every call pays for this function, so a known signature does little."""
        if (side := modes.side.get()) == "torch":
            return None
        try:
            is_watched = compat.dispatch_modes() and not is_probing.get()
            if not side and override.composite and (is_watched or compat.in_forward_mode_ad()):
                raise ValueError("torch is tracing or transforming the call")
            settings = override.settings and override.settings(args[0])
            # The dispatcher passes by name only the keyword-only arguments, and these are all plain values.
            key = signature(args), override.operator, settings, *kwargs.items()
        except (TypeError, ValueError, RuntimeError) as refusal:  # the last, from a tensor with no memory
            self._refused(override, refusal).calls += 1
            return None
        if side:
            return on_kgen(override, key, args, kwargs)
        route, arrivals = self._by_signature.get(key) or self._first_route(override, key, args, kwargs)
        route.calls += 1
        if arrivals:
            arrivals.calls += 1
        if route.side == "torch":
            return None
        try:
            return on_kgen(override, key, args, kwargs)
        except REFUSALS:
            try:  # `place_of` may have let shapes pass that do not fit each other, and torch should say so
                task_of(override, override.convert(*args, **kwargs))
            except REFUSALS as refusal:
                route.calls -= 1
                self._by_signature.remember(key, _Known(self._refused(override, refusal))).route.calls += 1
                return None
            raise

    def _first_route(
        self, override: Override, key: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> _Known:
        try:
            ours = override.convert(*args, **kwargs)
            family, sizes = without_sizes(key[0], args)
            place = place_of(override, ours, (family, *key[1:]), sizes)
            verdict = self._by_bucket.get(moment := (place, modes.epoch, compat.deterministic()))
            specimen = Specimen(override, args, kwargs, place)
            if verdict is None:
                verdict, is_settled = self._judge(specimen)
                if not is_settled:
                    return _Known(verdict.warm)
                self._by_bucket.remember(moment, verdict)
        except REFUSALS as refusal:
            return self._by_signature.remember(key, _Known(self._refused(override, refusal)))
        if verdict.record is None:
            return self._by_signature.remember(key, _Known(verdict.warm))
        shapes = tuple([one.shape for one in args if isinstance(one, Tensor)])
        return self._by_signature.remember(key, _Known(self._by_shape(verdict, shapes, specimen), verdict.arrivals))

    def _judge(self, specimen: Specimen) -> tuple[_Verdict, bool]:
        """The verdict on warm calls, and whether later calls should go the same way."""

        def unmeasured(side: Side, reason: str) -> _Verdict:
            return _Verdict(self._route(specimen, side, reason))

        if self._force:
            return unmeasured("kgen", "forced"), True
        if compat.deterministic():
            return unmeasured("torch", "torch's deterministic flag is set, so timings may not choose"), True
        task = specimen.task()
        with made_current(task.device):
            key = comparison.key_of(task, specimen.place.with_backward)
            try:
                if (record := comparison.recorded(key)) is None:
                    if is_capturing(task.device):
                        return unmeasured("torch", "it was first met while a CUDA graph was captured"), False
                    if (mode := modes.current()) != "tune":
                        raise ValueError(f"the mode is {mode}; run this program once with KGEN_MODE=tune")
                    record = comparison.compare(key, specimen)
            except (ValueError, RuntimeError) as error:  # such as a lack of memory, which torch's call may not meet
                return unmeasured("torch", f"not compared: {describe_error(error)}"), True
        if task.device.type == "cuda" and not compat.INTERPRETING and modes.current() == "tune":
            launcher.c_module()  # with which signatures are quicker to make, also for calls that stay with torch
        warm = self._route(specimen, _winner(record), f"on {record.tuned_on}")
        return _Verdict(warm, record, arrivals_in(specimen.place)), True

    def _by_shape(self, verdict: _Verdict, shapes: Hashable, specimen: Specimen) -> Route:
        arrivals = verdict.arrivals
        if shapes in arrivals.early:
            return verdict.warm
        if len(arrivals.early) >= FEW_SHAPES and (record := self._new_shapes(verdict, specimen)):
            if _winner(record) == verdict.warm.side:
                verdict.record = None
                return verdict.warm
            if arrivals.has_turned or arrivals.calls_per_shape() <= comparison.most_calls(record):
                arrivals.has_turned = True
                verdict.turned = verdict.turned or self._route(
                    specimen, _winner(record), f"the program keeps bringing new shapes, and on {record.tuned_on}"
                )
                return verdict.turned
        arrivals.add_early(shapes)
        return verdict.warm

    def _new_shapes(self, verdict: _Verdict, specimen: Specimen) -> Record | None:
        """The comparison on new shapes. If there is none yet, this shape is timed for it."""
        if verdict.new_shapes or verdict.record is None:
            return verdict.new_shapes
        key, timed = comparison.key_for_new_shapes(verdict.record.key), verdict.arrivals.first_calls
        if not verdict.has_looked_up or verdict.arrivals.has_turned:
            verdict.new_shapes, verdict.has_looked_up = comparison.recorded(key), True
        if verdict.new_shapes or modes.current() != "tune":
            return verdict.new_shapes
        with made_current(specimen.place.device):
            if is_capturing(specimen.place.device):
                return None
            try:
                timed.append(comparison.time_first_call(specimen))
                if len(timed) >= comparison.NEW_SHAPES:
                    verdict.new_shapes = comparison.compare_new_shapes(key, specimen, timed, verdict.warm.side)
            except (*REFUSALS, RuntimeError) as error:
                verdict.warm.reason += f"; new shapes were not compared: {describe_error(error)}"
                verdict.record = None
        return verdict.new_shapes

    def _refused(self, override: Override, refusal: Exception) -> Route:
        return self._listed(Route(override.operator.name, "", "torch", str(refusal)))

    def _route(self, specimen: Specimen, side: Side, reason: str) -> Route:
        return self._listed(Route(specimen.override.operator.name, _text_of(specimen.place), side, reason))

    def _listed(self, route: Route) -> Route:
        key = route.operator, route.bucket, route.reason
        return self.routes.get(key) or self.routes.remember(key, route)


def _winner(record: Record) -> Side:
    return "kgen" if record.variant == "kgen" else "torch"


def _text_of(place: Place) -> str:
    bucket = place.bucket
    return bucket_text(bucket.dtype, bucket.layout + ", with backward" * place.with_backward, bucket.sizes)
