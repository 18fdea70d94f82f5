"""The public function."""

import inspect
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune import compat
from kgen.autotune.device import goes_to_torch
from kgen.autotune.operator import refuse_tracing, task_for
from kgen.ops.attention import references
from kgen.ops.attention.gradients import Attention
from kgen.ops.attention.operators import ATTENTION
from kgen.ops.attention.options import flag, gather_options
from kgen.ops.attention.shapes import Shape, arrange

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
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, causal_align, window, softcap
    if is_dynamo_compiling():
        return torch.compiler.disable(_attention)(*given, kv_lengths, return_lse)
    return _attention(*given, kv_lengths, return_lse)


def explained_arguments(*args: Any, **kwargs: Any) -> list[Any]:
    """The operator's arguments for a call of `attention`. It draws no seed."""
    call = inspect.signature(attention).bind(*args, **kwargs)
    call.apply_defaults()
    return _prepare(*list(call.arguments.values())[:-1])[0]


def _attention(*given: Any) -> Any:
    return_lse = flag("return_lse", given[-1])
    args, leading = _prepare(*given[:-1])
    query, key, value, mask, _, seed, _ = args
    refuse_tracing(ATTENTION)
    if seed is not None:
        seed.random_()
    wants_grad = (
        query.requires_grad or key.requires_grad or value.requires_grad or (mask is not None and mask.requires_grad)
    )
    if not query.is_cuda and goes_to_torch(query.device):
        task_for(ATTENTION, args)  # for the same errors as on a GPU
        with torch.autocast("cpu", enabled=False):
            outputs = references.forward(*args)
    elif (wants_grad and torch.is_grad_enabled()) or compat.in_forward_mode_ad():
        outputs = Attention.apply(*args)
    else:
        outputs = ATTENTION(*args)
    out, lse = outputs[:2]
    if leading is not None:
        out, lse = out.view(*leading, *out.shape[-2:]), lse.view(*leading, lse.shape[-1])
    return (out, lse) if return_lse else out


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
) -> tuple[list[Any], Shape | None]:
    bias = None
    if type(mask).__name__ == "CausalBias":  # of torch.nn.attention.bias: it stands for a mask, and holds none
        bias, mask, is_causal = mask, None, True
        causal_align = "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"
    tensors = [query, key, value, mask, lengths]
    shapes: list[Any] = [None] * len(tensors)
    for place, tensor in enumerate(tensors):
        if tensor is not None or place < 3:
            tensors[place] = _dense(_NAMES[place], tensor, query)
            shapes[place] = tensor.shape
    reshapings, leading = arrange(*shapes, flag("enable_gqa", enable_gqa))
    if bias is not None and (made_for := (bias.seq_len_q, bias.seq_len_kv)) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is for lengths {made_for}, but query is {list(query.shape)} and key {list(key.shape)}"
        )
    if compat.any_autocast() and torch.is_autocast_enabled(query.device.type):
        tensors = _autocast(tensors, torch.get_autocast_dtype(query.device.type))
    if reshapings:
        tensors = [how.apply(tensor) if how else tensor for how, tensor in zip(reshapings, tensors, strict=True)]
    tf32 = tensors[0].dtype == torch.float32 and query.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    options = gather_options(dropout_p, is_causal, scale, causal_align, window, softcap, tf32)
    seed = torch.empty((), dtype=torch.int64, device=query.device) if options.dropout_p else None
    return [*tensors, seed, options], leading


def _dense(name: str, tensor: Any, query: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not a {'nested' if tensor.is_nested else tensor.layout} one")
    if tensor.get_device() != query.get_device():
        raise ValueError(f"{name} is on {tensor.device}, and query on {query.device}")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _autocast(tensors: list[Any], dtype: torch.dtype) -> list[Any]:
    """As for torch's attention, except that a float32 mask keeps its range."""
    lowered = (torch.float16, torch.bfloat16, torch.float32)
    query, key, value, mask, lengths = tensors
    if mask is not None and mask.dtype in lowered[:2]:
        mask = mask.to(dtype)
    return [*(tensor.to(dtype) if tensor.dtype in lowered else tensor for tensor in (query, key, value)), mask, lengths]
