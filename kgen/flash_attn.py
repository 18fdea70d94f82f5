"""FlashAttention-2's three functions, with its signatures, on kgen's kernels.

Tensors are [batch, length, heads, size], and a diagonal goes through the last query and the last key.
"""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.arguments import check_shape, dense
from kgen.ops.attention.op import attention
from kgen.ops.varlen_attention.op import varlen_attention
from kgen.ops.write_cache.op import write_cache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

NO_SLOT = -2
"""Fails `write_cache`'s assertion, where -1 would be skipped."""


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(alibi_slopes=alibi_slopes)
    options = _options(softmax_scale, causal, window_size, softcap)
    out, lse = _dense(q, k, v, dropout_p=dropout_p, deterministic=bool(deterministic), **options)
    return _with_probabilities(out, lse, dropout_p) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The backward pass is deterministic, whether or not that is asked for."""
    _refuse(alibi_slopes=alibi_slopes)
    options = _options(softmax_scale, causal, window_size, softcap)
    options.update(dropout_p=dropout_p, return_lse=True)
    if block_table is not None:
        options |= {"block_table": block_table, "kv_lengths": dense("cu_seqlens_k", cu_seqlens_k).diff()}
    key_offsets = cu_seqlens_k if block_table is None else None
    out, lse = varlen_attention(q, k, v, cu_seqlens_q, key_offsets, max_seqlen_q, max_seqlen_k, **options)
    return _with_probabilities(out, lse, dropout_p) if return_attn_probs else out


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`k` and `v` are first stored in the caches, after the `cache_seqlens` keys that those hold."""
    _refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    _refuse(alibi_slopes=alibi_slopes, num_splits=num_splits or None)
    options, known = _options(softmax_scale, causal, window_size, softcap), dict[str, int]()
    check_shape("q", dense("q", q).shape, "batch queries heads size", known)
    rows = "batch keys" if block_table is None else "pages page_size"
    check_shape("k_cache", dense("k_cache", k_cache).shape, f"{rows} key_heads size", known)
    if block_table is not None:
        check_shape("block_table", dense("block_table", block_table).shape, "batch most_pages", known)
    (batch, queries), room = q.shape[:2], k_cache.shape[1] * known.get("most_pages", 1)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("to store new keys, give all of k, v and cache_seqlens")
    lengths = room if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    check_shape("cache_seqlens", lengths.shape, "batch", known)
    if k is not None and v is not None:
        for name, tensor in ("k", k), ("v", v):
            check_shape(name, dense(name, tensor).shape, f"batch new_keys key_heads {name}_size", known)
        slots = _slots(lengths, k.shape[1], k_cache.shape[1], block_table)
        write_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
        lengths = lengths + k.shape[1]

    if block_table is None:
        out, lse = _dense(q, k_cache, v_cache, kv_lengths=lengths, **options)
    else:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * queries
        options |= {"kv_lengths": lengths, "block_table": block_table, "return_lse": True}
        out, lse = varlen_attention(q.flatten(0, 1), k_cache, v_cache, offsets, None, queries, room, **options)
        out, lse = out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1)
    return (out, lse.contiguous()) if return_softmax_lse else out


def _refuse(**options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise NotImplementedError(f"kgen.flash_attn does not take {' or '.join(given)}")


def _options(scale: float | None, causal: bool, window_size: Any, softcap: float | None) -> dict[str, Any]:
    """FlashAttention turns a bound off with a negative number, and the softcap with 0."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size must be (left, right), not {window_size!r}")
    window = tuple(None if bound is None or bound < 0 else bound for bound in window_size)
    return {"scale": scale, "is_causal": bool(causal), "window": window, "softcap": softcap or None}


def _dense(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    known: dict[str, int] = {}
    check_shape("q", dense("q", q).shape, "batch queries heads size", known)
    check_shape("k", dense("k", k).shape, "batch keys key_heads size", known)
    check_shape("v", dense("v", v).shape, "batch keys key_heads value_size", known)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, lse = attention(q, k, v, enable_gqa=True, causal_align="bottom_right", return_lse=True, **options)
    return out.transpose(1, 2).contiguous(), lse


def _with_probabilities(out: Tensor, lse: Tensor, dropout_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Programs ask for these to get the log-sum-exp. Without dropout, FlashAttention's own are empty too."""
    if dropout_p:
        raise NotImplementedError("kgen.flash_attn does not take return_attn_probs together with dropout")
    return out, lse, out.new_empty(0)


def _slots(lengths: Tensor, count: int, page_size: int, table: Tensor | None) -> Tensor:
    """Of the next `count` keys of each sequence. Without a table, each sequence has one page: its own."""
    places = lengths.long()[:, None] + torch.arange(count, device=lengths.device)
    table = torch.arange(len(lengths), device=lengths.device)[:, None] if table is None else table
    pages = table.gather(1, (places // page_size).clamp(0, table.shape[1] - 1)).long()
    fits = (places >= 0) & (places < table.shape[1] * page_size) & (pages >= 0)
    return (pages * page_size + places % page_size).where(fits, NO_SLOT)
