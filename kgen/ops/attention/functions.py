"""The public function."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune import compat
from kgen.ops.arguments import autocast_dtype, dense, flag, lowered
from kgen.ops.attention.gradients import ATTENTION
from kgen.ops.attention.options import gather_options, uses_tf32
from kgen.ops.attention.shapes import Shape, arrange
from kgen.ops.calling import in_graph, new_seed, undrawn_seed

_NAMES = "query", "key", "value", "attn_mask", "kv_lengths"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    causal_align: Literal["top_left", "bottom_right"] = "top_left",
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, with more options.

    Args:
        causal_align: "bottom_right" puts the diagonal through the last query and the last key.
        window: A query sees (left, right) keys on either side of its diagonal, and the key on it. None is unbounded.
        softcap: Scores become softcap * tanh(score / softcap), before the mask.
        kv_lengths: How many keys of each batch entry are valid, as an integer tensor on the same device.
        return_lse: Also return each query's log-sum-exp, in float32.
    """
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if is_dynamo_compiling():
        options = {"causal_align": causal_align, "window": window, "softcap": softcap, "kv_lengths": kv_lengths}
        return in_graph("attention", *given, **options, return_lse=return_lse)
    flag("return_lse", return_lse)
    args, leading = _prepare(*given, causal_align, window, softcap, kv_lengths, new_seed)
    out, lse = ATTENTION(*args)[:2]
    if leading is not None:
        out, lse = out.view(*leading, *out.shape[-2:]), lse.view(*leading, lse.shape[-1])
    return (out, lse) if return_lse else out


_SIGNATURE = inspect.signature(attention)


def explained_arguments(*args: Any, **kwargs: Any) -> list[Any]:
    """The operator's arguments for a call of `attention`."""
    call = _SIGNATURE.bind(*args, **kwargs)
    call.apply_defaults()
    given: Any = *list(call.arguments.values())[:-1], undrawn_seed
    return _prepare(*given)[0]


def _prepare(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
    causal_align: Any,
    window: Any,
    softcap: Any,
    lengths: Any,
    make_seed: Callable[[torch.device], Tensor],
) -> tuple[list[Any], Shape | None]:
    bias = None
    if type(mask).__name__ == "CausalBias":  # of torch.nn.attention.bias: it stands for a mask, and holds none
        bias, mask, is_causal = mask, None, True
        causal_align = "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"
    tensors = [query, key, value, mask, lengths]
    shapes: list[Any] = [None] * len(tensors)
    for place, tensor in enumerate(tensors):
        if tensor is not None or place < 3:
            tensors[place] = dense(_NAMES[place], tensor, query)
            shapes[place] = tensor.shape
    # Symbolic sizes cannot be a cache's key.
    reshapings, leading = (arrange.__wrapped__ if compat.dispatch_modes() else arrange)(
        *shapes, flag("enable_gqa", enable_gqa)
    )
    if bias is not None and (made_for := (bias.seq_len_q, bias.seq_len_kv)) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is for lengths {made_for}, but query is {list(query.shape)} and key {list(key.shape)}"
        )
    if dtype := autocast_dtype(query):
        tensors[:4] = [lowered(tensor, dtype, keep_float32=place == 3) for place, tensor in enumerate(tensors[:4])]
    if reshapings:
        tensors = [how.apply(tensor) if how else tensor for how, tensor in zip(reshapings, tensors, strict=True)]
    options = gather_options(dropout_p, is_causal, scale, causal_align, window, softcap, uses_tf32(tensors[0]))
    seed = make_seed(query.device) if options.dropout_p else None
    return [*tensors, seed, options], leading
