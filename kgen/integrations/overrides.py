"""The torch operators that kgen can stand in for, and how their arguments become kgen's."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.autotune import Operator
from kgen.integrations import memory_order
from kgen.ops import attention, cross_entropy, rms_norm
from kgen.ops.arguments import autocast_dtype
from kgen.ops.attention.functions import attention as attend
from kgen.ops.cross_entropy.functions import loss_of
from kgen.ops.rms_norm.functions import rms_norm as normalise
from kgen.ops.softmax import operators as softmax

aten = torch.ops.aten
REDUCTIONS = dict(enumerate(["none", "mean", "sum"]))


class Override(NamedTuple):
    function: str
    """As `enable(only=...)` has it."""
    aten_op: Any
    operator: Operator
    convert: Callable[..., tuple[Any, ...]]
    """From torch's arguments to those of `run`. It raises TypeError or ValueError for a call that must stay."""
    composite: Callable[..., Tensor] | None = None
    """For an op that torch has no derivative for, since it is made of others: kgen's function, with its autograd."""
    operator_arguments: Callable[..., Sequence[Any]] = lambda *args: args
    trained: int = 3
    """Training wants the gradients of the tensors among so many first arguments."""
    order: Callable[..., memory_order.Order] | None = None
    """That of torch's result, if it is not always contiguous."""
    settings: Callable[[], Hashable] = lambda: None
    """What else that order depends on."""

    @property
    def run(self) -> Callable[..., Tensor]:
        return self.composite or self.operator


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> tuple[Any, ...]:
    return x, dim, torch.float32 if half_to_float else None


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> tuple[Any, ...]:
    if not x.is_floating_point():
        raise TypeError(f"the input is {x.dtype}")
    return x, tuple(dim), keepdim


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> tuple[Any, ...]:
    if label_smoothing:
        raise ValueError("it has label smoothing")
    if weight is not None and weight.dtype != x.dtype and not autocast_dtype(x):
        raise TypeError("the weight's dtype is not the input's, which torch refuses")
    return cross_entropy.operator_arguments(x, target, weight, ignore_index, REDUCTIONS.get(reduction))


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> tuple[Any, ...]:
    return x, tuple(shape), weight, eps


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    # SDPA's math backend has a second derivative, which a program may rely on.
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError("the tensors do not all have 4 dimensions, so SDPA takes its math backend")
    if not any(memory_order.attention_backends()):
        raise ValueError("the program has chosen SDPA's math backend")
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


OVERRIDES = [
    Override("softmax", aten._softmax.default, softmax.SOFTMAX, lambda *args: (*_log_softmax(*args), None, None)),
    Override(
        "softmax",
        aten._softmax_backward_data.default,
        softmax.SOFTMAX_BACKWARD,
        lambda dy, y, dim, dtype: (y, dy, dim, dtype, None),
    ),
    Override("log_softmax", aten._log_softmax.default, softmax.LOG_SOFTMAX, _log_softmax),
    Override(
        "log_softmax",
        aten._log_softmax_backward_data.default,
        softmax.LOG_SOFTMAX_BACKWARD,
        lambda dy, y, dim, dtype: (y, dy, dim, dtype),
    ),
    Override("logsumexp", aten.logsumexp.default, softmax.LOGSUMEXP, _logsumexp),
    Override(
        "cross_entropy",
        aten.cross_entropy_loss.default,
        cross_entropy.CROSS_ENTROPY,
        _cross_entropy,
        loss_of,
        trained=1,
    ),
    Override(
        "rms_norm",
        aten.rms_norm.default,
        rms_norm.RMS_NORM,
        _rms_norm,
        normalise,
        rms_norm.operator_arguments,
        order=memory_order.of_rms_norm,
    ),
    Override(
        "attention",
        aten.scaled_dot_product_attention.default,
        attention.ATTENTION,
        _attention,
        attend,
        attention.explained_arguments,
        order=memory_order.of_attention,
        settings=memory_order.attention_backends,
    ),
]
