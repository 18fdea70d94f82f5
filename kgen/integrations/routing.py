"""Sends each call of an overridden torch operator to kgen or back to torch, and remembers why."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from kgen import modes
from kgen.autotune.operators.autograd import is_differentiated
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.operators.wrapper import first_task
from kgen.autotune.tuner.contest import describe_error
from kgen.cache.text import bucket_text
from kgen.integrations import comparison, memory_order
from kgen.integrations.overrides import Override
from kgen.runtime import compat
from kgen.runtime.cache import BoundedCache
from kgen.runtime.device import is_capturing, made_current
from kgen.runtime.signature import signature

Side = Literal["kgen", "torch"]


@dataclass
class Route:
    operator: str
    bucket: str
    """Empty for calls that kgen does not support."""
    side: Side
    reason: str
    calls: int = 0


class Router:
    def __init__(self, force: bool) -> None:
        self.routes: BoundedCache[Route] = BoundedCache()
        self._force = force
        self._by_bucket: BoundedCache[tuple[Side, str]] = BoundedCache()
        self._by_signature: BoundedCache[Route] = BoundedCache()
        self._reorderings: BoundedCache[memory_order.Order | None] = BoundedCache()

    def try_kgen(self, override: Override, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """None leaves the call to torch."""
        if (side := modes.side.get()) == "torch":
            return None
        is_composite = override.composite is not None
        try:
            if is_composite and not side and (compat.dispatch_modes() or compat.in_forward_mode_ad()):
                raise ValueError("torch is tracing or transforming the call")
            ours = override.convert(*args, **kwargs)
            key = override.operator, signature(ours), override.settings()
        except (TypeError, ValueError, RuntimeError) as refusal:  # the last, from a tensor with no memory
            self._route(override, "", "torch", str(refusal)).calls += 1
            return None
        if not side:
            route = self._by_signature.get(key) or self._first_route(override, ours, args, kwargs, key)
            route.calls += 1
            if route.side == "torch":
                return None
        result = override.run(ours)
        if override.order is None:
            return result
        try:
            order = self._reorderings[key]
        except KeyError:
            torchs = override.order(*ours)
            self._reorderings.remember(key, order := None if memory_order.is_in(result, torchs) else torchs)
        return result if order is None else memory_order.copied_into(result, order)

    def _first_route(
        self,
        override: Override,
        ours: Sequence[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        key: Hashable,
    ) -> Route:
        try:
            task = first_task(override.composite or override.operator, *ours)
            if not all(one.numel() for one in ours if torch.is_tensor(one)):
                raise ValueError("the input is empty")
        except (TypeError, ValueError, IndexError) as refusal:
            self._by_signature.remember(key, route := self._route(override, "", "torch", str(refusal)))
            return route
        # With dropout, a checkpoint's two forward passes must take one side, though only one has gradients.
        with_backward = override.composite is not None and bool(is_differentiated(ours) or override.draws(*ours))
        bucket = bucket_text(
            task.bucket.dtype, task.bucket.layout + ", with backward" * with_backward, task.bucket.sizes
        )
        with made_current(task.device):
            side, reason, is_settled = self._choose(task, override, args, kwargs, with_backward)
        route = self._route(override, bucket, side, reason)
        if is_settled:
            self._by_signature.remember(key, route)
        return route

    def _choose(
        self,
        task: OperatorTask,
        override: Override,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        with_backward: bool,
    ) -> tuple[Side, str, bool]:
        """The side, the reason, and whether later calls should go the same way."""
        if self._force:
            return "kgen", "forced", True
        if compat.deterministic():
            return "torch", "torch's deterministic flag is set, so timings may not choose", True
        if settled := self._by_bucket.get(moment := (task.bucket, task.device, with_backward, modes.epoch)):
            return *settled, True
        key = comparison.key_of(task, with_backward)
        answer: tuple[Side, str]
        try:
            if (record := comparison.recorded(key)) is None:
                if is_capturing(task.device):
                    return "torch", "it was first met while a CUDA graph was captured", False
                if (mode := modes.current()) != "tune":
                    raise ValueError(f"the mode is {mode}; run this program once with KGEN_MODE=tune")
                record = comparison.compare(key, task, override, args, kwargs, with_backward)
            answer = "kgen" if record.variant == "kgen" else "torch", f"on {record.tuned_on}"
        except (ValueError, RuntimeError) as error:  # such as a lack of memory, which torch's own call may not meet
            answer = "torch", f"not compared: {describe_error(error)}"
        self._by_bucket.remember(moment, answer)
        return *answer, True

    def _route(self, override: Override, bucket: str, side: Side, reason: str) -> Route:
        key = override.operator.name, bucket, reason
        if (route := self.routes.get(key)) is None:
            self.routes.remember(key, route := Route(override.operator.name, bucket, side, reason))
        return route
