"""The public function."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.ops.arguments import autocast_dtype, dense, lowered, number
from kgen.ops.attention.options import Options, uses_tf32
from kgen.ops.calling import in_graph, wants_gradients
from kgen.ops.pair_attention.gradients import PAIR_ATTENTION
from kgen.ops.pair_attention.shapes import broadcast


def pair_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    gate: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale + bias + mask) @ value * sigmoid(gate)`, as in AlphaFold.

    Args:
        query: [B, N, H, Q, D], with any strides. `gate` has this shape too.
        key: [B, N, H, K, D], as is `value`.
        bias: [B, 1, H, Q, K], in the query's dtype or float32.
        mask: [B, N, 1, 1, K]. A floating mask is added. Where a boolean one is False, the score is replaced by -1e9.
        scale: D ** -0.5 by default.

    B stands for any number of leading dimensions, or none. Sizes of 1 broadcast, except D and the key's K.
    """
    if is_dynamo_compiling():
        return in_graph("pair_attention", query, key, value, bias, mask, gate, scale)
    args, leading = _prepare(query, key, value, bias, mask, gate, scale)
    if wants_gradients(mask):
        raise NotImplementedError("pair_attention has no gradient for mask: detach it, or make it part of bias")
    out = PAIR_ATTENTION(*args)[0]
    return out if leading is None else out.view(*leading, *out.shape[-2:])


def operator_arguments(
    query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, gate: Any = None, scale: Any = None
) -> list[Any]:
    return _prepare(query, key, value, bias, mask, gate, scale)[0]


def _prepare(
    query: Any, key: Any, value: Any, bias: Any, mask: Any, gate: Any, scale: Any
) -> tuple[list[Any], tuple[int, ...] | None]:
    query = dense("query", query)
    key, value = dense("key", key, query), dense("value", value, query)
    bias = None if bias is None else dense("bias", bias, query)
    mask = None if mask is None else dense("mask", mask, query)
    gate = None if gate is None else dense("gate", gate, query)
    if dtype := autocast_dtype(query):
        query, key, value, gate = (lowered(tensor, dtype) for tensor in (query, key, value, gate))
        bias, mask = (lowered(tensor, dtype, keep_float32=True) for tensor in (bias, mask))
    options = Options(None if scale is None else number("scale", scale), tf32=uses_tf32(query))
    tensors, leading = broadcast(query=query, key=key, value=value, bias=bias, mask=mask, gate=gate)
    return [*tensors, options], leading
