"""`attn_implementation="kgen"` for Hugging Face transformers."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

import kgen


def register() -> None:
    """Models get the masks that they would for SDPA: boolean, or None where causality alone will do."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionMaskInterface.register("kgen", AttentionMaskInterface()["sdpa"])
        AttentionInterface.register("kgen", attend)
    except ImportError as error:
        warnings.warn(f'attn_implementation="kgen" will not work: {error}', RuntimeWarning, stacklevel=3)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, length, size] to [batch, length, heads, size]. `s_aux` is each head's attention sink."""
    if others.get("output_attentions"):
        raise ValueError('kgen never holds the attention weights: output_attentions needs attn_implementation="eager"')
    mask = None if attention_mask is None else attention_mask[..., : key.shape[-2]]
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    # A mask has causality in it, and a lone query sees the whole cache.
    is_causal = bool(is_causal and mask is None and query.shape[-2] > 1)
    if position_bias is not None:
        is_additive = mask is not None and mask.is_floating_point()
        mask = (
            position_bias
            if mask is None
            else position_bias + mask
            if is_additive
            else position_bias.where(mask, -math.inf)
        )
    out, lse = kgen.attention(
        query, key, value, mask, dropout, is_causal, scaling, True, softcap=softcap, return_lse=True
    )
    if s_aux is not None:
        out = (out * (lse - s_aux[:, None]).sigmoid()[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None
