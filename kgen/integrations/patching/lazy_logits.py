"""Logits that hold only the head's inputs. The model's own loss code runs on them, up to its `cross_entropy`.

Scaling, a softcap, and views of the tokens are noted. Any other use makes the real logits, and carries on with those.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import kgen
from kgen.ops.arguments import autocast_dtype

_ADVICE = 'leave "head" out of kgen.patch(only=...)'
_METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device"))}


@dataclass(eq=False)
class Projection:
    """One call of the head, and all that was done to its logits since."""

    head: torch.nn.Linear
    hidden: Tensor
    version: int
    autocast: torch.dtype | None
    steps: list[tuple[Callable[..., Any], int, list[Any]]] = field(default_factory=list)
    """A function, the number of the logits that it took, and its other arguments. Step n gave the logits n + 1."""
    made: list[Tensor] = field(default_factory=list)
    has_loss: bool = False
    has_ended: bool = False

    def as_it_was(self) -> torch.autocast:
        if self.hidden._version != self.version:
            raise RuntimeError(f"the head's input was changed in place before the loss: {_ADVICE}")
        return torch.autocast(self.hidden.device.type, self.autocast, enabled=self.autocast is not None)

    def values(self, number: int) -> Tensor:
        """All are made at once, so that a change in place reaches just the views that it would have."""
        if not self.made:
            if self.has_ended:
                raise RuntimeError(f"these logits were never made: {_ADVICE}")
            with torch.enable_grad(), self.as_it_was():
                self.made.append(self.head(self.hidden))
                for function, taken, args in self.steps:
                    self.made.append(function(self.made[taken], *args))
        return self.made[number]


@dataclass(frozen=True)
class _Formula:
    """scale * head(hidden), or with a cap, cap * tanh(scale * head(hidden))."""

    hidden: Tensor
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class _Placeholder(torch.autograd.Function):
    """TorchScript and custom autograd Functions go past `__torch_function__`. They get NaN, and then an error."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return hidden.new_full((), torch.nan, dtype=dtype).expand(*hidden.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"the loss needs real logits: {_ADVICE}")


class LazyLogits(Tensor):
    projection: Projection
    formula: _Formula
    number: int

    @classmethod
    def of(cls, head: torch.nn.Linear, hidden: Tensor) -> "LazyLogits":
        projection = Projection(head, hidden, hidden._version, autocast_dtype(hidden))
        return cls._new(projection, _Formula(hidden, projection.autocast or hidden.dtype))

    @classmethod
    def _new(cls, projection: Projection, formula: _Formula) -> "LazyLogits":
        logits = _Placeholder.apply(formula.hidden, projection.head.weight, formula.dtype).as_subclass(cls)
        logits.projection, logits.formula, logits.number = projection, formula, len(projection.steps)
        return logits

    def made(self) -> Tensor:
        return self.projection.values(self.number)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _METADATA:
                return function(*args, **kwargs)
            logits, *rest = args or [None]
            is_alone = not any(isinstance(one, cls) for one in tree_leaves((rest, kwargs)))
            if isinstance(logits, cls) and is_alone and torch.is_grad_enabled():
                projection = logits.projection
                if not projection.made and not projection.has_ended:
                    if function is F.cross_entropy and (loss := _loss(logits, *rest, **kwargs)) is not None:
                        projection.has_loss = True
                        return loss
                    if not kwargs and function in _STEPS and (formula := _STEPS[function](logits, *rest)):
                        projection.steps.append((function, logits.number, rest))
                        return cls._new(projection, formula)
        args, kwargs = tree_map_only(cls, cls.made, (args, kwargs))
        return function(*args, **kwargs)


def _loss(
    logits: LazyLogits, target: Tensor, size_average: Any = None, reduce: Any = None, **options: Any
) -> Tensor | None:
    """`F.cross_entropy` hands on its other arguments by name, and they mean what `linear_cross_entropy`'s do."""
    formula, head, weight = logits.formula, logits.projection.head, options.get("weight")
    is_plain = type(target) is Tensor and target.dtype == torch.int64 and target.shape == logits.shape[:1]
    if logits.ndim != 2 or not is_plain or (size_average, reduce) != (None, None):
        return None
    if weight is not None and weight.requires_grad:
        return None
    dtype = torch.float32 if autocast_dtype(target) else formula.dtype
    options |= {"softcap": formula.cap, "logit_scale": formula.scale * (formula.cap or 1), "dtype": torch.float32}
    with logits.projection.as_it_was():
        return kgen.linear_cross_entropy(formula.hidden, head.weight, target, linear_bias=head.bias, **options).to(
            dtype
        )


def _times(logits: LazyLogits, factor: Any) -> _Formula | None:
    formula = logits.formula
    if type(factor) not in (int, float) or not 1e-9 < factor < 1e9:
        return None
    return replace(formula, cap=formula.cap * factor) if formula.cap else replace(formula, scale=formula.scale * factor)


def _over(logits: LazyLogits, divisor: Any) -> _Formula | None:
    return _times(logits, 1 / divisor) if type(divisor) in (int, float) and divisor else None


def _tanh(logits: LazyLogits) -> _Formula | None:
    return None if logits.formula.cap else replace(logits.formula, cap=1.0)


def _to(logits: LazyLogits, *where: Any) -> _Formula | None:
    if where == (torch.float32,):
        return replace(logits.formula, dtype=torch.float32)
    return logits.formula if where in [(logits.dtype,), (logits.device,)] else None


def _reshaped(logits: LazyLogits, *shape: Any) -> _Formula | None:
    *tokens, classes = shape[0] if isinstance(shape[0], tuple | list) else shape
    hidden = logits.formula.hidden
    return (
        replace(logits.formula, hidden=hidden.reshape(*tokens, hidden.shape[-1]))
        if classes == logits.shape[-1]
        else None
    )


def _sliced(logits: LazyLogits, index: Any) -> _Formula | None:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(isinstance(part, slice) or part is ... for part in parts):
        return None
    slices = [part for part in parts if part is not ...]
    reaches_classes = len(slices) == logits.ndim or (... in parts and parts[-1] is not ...)
    keeps_classes = not reaches_classes or slices[-1] == slice(None)
    return replace(logits.formula, hidden=logits.formula.hidden[index]) if keeps_classes else None


_STEPS: dict[Any, Any] = {
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), _times),
    **dict.fromkeys((Tensor.div, Tensor.__truediv__, torch.div), _over),
    **dict.fromkeys((Tensor.tanh, torch.tanh), _tanh),
    **dict.fromkeys((Tensor.view, Tensor.reshape), _reshaped),
    Tensor.__getitem__: _sliced,
    Tensor.to: _to,
    Tensor.float: lambda logits: _to(logits, torch.float32),
    Tensor.contiguous: lambda logits: logits.formula,
}
