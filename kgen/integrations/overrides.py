"""The torch operators that kgen can stand in for, and how their arguments become kgen's."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.autotune import Operator
from kgen.fusion.operator import operator_for
from kgen.integrations import memory_order
from kgen.ops.arguments import autocast_dtype
from kgen.ops.attention.op import Attention, attention
from kgen.ops.attention.options import matmul_precision
from kgen.ops.cross_entropy.op import CrossEntropy, cross_entropy
from kgen.ops.layer_norm.op import layer_norm
from kgen.ops.rms_norm.op import RmsNorm, rms_norm
from kgen.ops.softmax.op import LogSoftmax, LogSoftmaxBackward, LogSumExp, Softmax, SoftmaxBackward

aten = torch.ops.aten
REDUCTIONS = dict(enumerate(["none", "mean", "sum"]))


class Override(NamedTuple):
    function: str
    """As `enable(only=...)` has it."""
    aten_op: Any
    operator: Operator
    convert: Callable[..., tuple[Any, ...]]
    """From torch's arguments to kgen's. It raises TypeError or ValueError for a call that must stay with torch."""
    composite: Callable[..., Tensor] | None = None
    """For an op that torch has no derivative for, since it is made of others: kgen's function, with its autograd."""
    trained: int = 3
    """Training wants the gradients of the tensors among so many first arguments."""
    order: Callable[..., memory_order.Order] | None = None
    """That of torch's result, if it is not always contiguous."""
    settings: Callable[[Tensor], Hashable] | None = None
    """Given the first argument, the global state that `convert`, `composite` and `order` read and a signature lacks."""
    labels: Sequence[int] = ()
    """The arguments whose values matter to a timing, and cannot be drawn at random."""
    draws: Callable[..., object] = lambda *args: False
    """Whether the call takes random numbers."""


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
    if weight is not None and weight.dtype != x.dtype and not autocast_dtype(x):
        raise TypeError("the weight's dtype is not the input's, which torch refuses")
    return x, target, weight, ignore_index, REDUCTIONS.get(reduction), label_smoothing


def _loss(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str, smoothing: float) -> Tensor:
    return cross_entropy(x, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> tuple[Any, ...]:
    return x, tuple(shape), weight, eps


def _layer_norm(
    x: Tensor,
    shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> tuple[Any, ...]:
    if any(tensor is not None and tensor.dtype != x.dtype for tensor in (weight, bias)):
        raise TypeError("the weight's or the bias's dtype is not the input's, which torch may refuse")
    return x, tuple(shape), weight, bias, eps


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


def _attention_settings(query: Tensor) -> Hashable:
    # The precision is slow to read, and matters only in float32.
    return memory_order.attention_backends(), query.dtype is torch.float32 and matmul_precision()


OVERRIDES = [
    Override("softmax", aten._softmax.default, Softmax.operator, lambda *args: (*_log_softmax(*args), None, None)),
    Override(
        "softmax",
        aten._softmax_backward_data.default,
        SoftmaxBackward.operator,
        lambda dy, y, dim, dtype: (y, dy, dim, dtype, None),
    ),
    Override("log_softmax", aten._log_softmax.default, LogSoftmax.operator, _log_softmax),
    Override(
        "log_softmax",
        aten._log_softmax_backward_data.default,
        LogSoftmaxBackward.operator,
        lambda dy, y, dim, dtype: (y, dy, dim, dtype),
    ),
    Override("logsumexp", aten.logsumexp.default, LogSumExp.operator, _logsumexp),
    Override(
        "cross_entropy",
        aten.cross_entropy_loss.default,
        CrossEntropy.operator,
        _cross_entropy,
        _loss,
        trained=1,
        labels=[1],
    ),
    Override(
        "rms_norm",
        aten.rms_norm.default,
        RmsNorm.operator,
        _rms_norm,
        rms_norm,
        order=memory_order.of_rms_norm,
    ),
    Override("layer_norm", aten.layer_norm.default, operator_for("layer_norm"), _layer_norm, layer_norm, trained=4),
    Override(
        "attention",
        aten.scaled_dot_product_attention.default,
        Attention.operator,
        _attention,
        attention,
        draws=lambda query, key, value, mask, dropout_p, *rest: dropout_p,
        order=memory_order.of_attention,
        settings=_attention_settings,
    ),
]
