"""Sends each call of an overridden torch operator to kgen or back to torch, and remembers why."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kgen import modes
from kgen.autotune import compat
from kgen.autotune.contest import describe_error
from kgen.autotune.device import is_capturing, made_current
from kgen.autotune.operator import task_for
from kgen.autotune.operator_task import OperatorTask
from kgen.autotune.signature import remember, signature
from kgen.cache.text import bucket_text
from kgen.integrations import comparison
from kgen.integrations.overrides import Override
from kgen.ops.calling import wants_gradients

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
        self.routes: dict[tuple[str, str, str], Route] = {}
        self._force = force
        self._by_bucket: dict[Hashable, tuple[Side, str]] = {}

    def kernel(self, override: Override, torchs: Any) -> Callable[..., Any]:
        """For the dispatcher. `torchs` is the kernel that it replaces."""
        known: dict[Hashable, Route] = {}
        convert, run, is_composite = override.convert, override.run, override.composite is not None

        @compat.never_compiled
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if side := modes.side.get():
                return run(*convert(*args, **kwargs)) if side == "kgen" else torchs.call_boxed(keyset, *args, **kwargs)
            try:
                if is_composite and (compat.dispatch_modes() or compat.in_forward_mode_ad()):
                    raise ValueError("torch is tracing or transforming the call")
                ours = convert(*args, **kwargs)
                key = signature(ours), is_composite and wants_gradients(*ours)
            except (TypeError, ValueError, RuntimeError) as refusal:  # the last, from a tensor with no memory
                route = self._route(override, "", "torch", str(refusal))
            else:
                route = known.get(key) or self._first_route(override, ours, args, kwargs, known, key)
            route.calls += 1
            return run(*ours) if route.side == "kgen" else torchs.call_boxed(keyset, *args, **kwargs)

        return kernel

    def _first_route(
        self,
        override: Override,
        ours: Sequence[Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        known: dict[Hashable, Route],
        key: Hashable,
    ) -> Route:
        try:
            task = task_for(override.operator, override.operator_arguments(*ours))
            if not all(one.numel() for one in ours if torch.is_tensor(one)):
                raise ValueError("the input is empty")
        except (TypeError, ValueError, IndexError) as refusal:
            remember(known, key, route := self._route(override, "", "torch", str(refusal)))
            return route
        # With dropout, a checkpoint's two forward passes must take one side, though only one has gradients.
        with_backward = override.composite is not None and (wants_gradients(*ours) or "dropout" in task.bucket.layout)
        bucket = bucket_text(
            task.bucket.dtype, task.bucket.layout + ", with backward" * with_backward, task.bucket.sizes
        )
        with made_current(task.device):
            side, reason, is_settled = self._choose(task, override, args, kwargs, with_backward)
        route = self._route(override, bucket, side, reason)
        if is_settled:
            remember(known, key, route)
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
            answer = "kgen" if record.variant == "kgen" else "torch", record.tuned_on.rpartition(": ")[2]
        except (ValueError, RuntimeError) as error:  # such as a lack of memory, which torch's own call may not meet
            answer = "torch", f"not compared: {describe_error(error)}"
        remember(self._by_bucket, moment, answer)
        return *answer, True

    def _route(self, override: Override, bucket: str, side: Side, reason: str) -> Route:
        key = override.operator.name, bucket, reason
        if (route := self.routes.get(key)) is None:
            remember(self.routes, key, route := Route(override.operator.name, bucket, side, reason))
        return route
