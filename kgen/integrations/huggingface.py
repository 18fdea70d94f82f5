"""`attn_implementation="kgen"` for Hugging Face transformers."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

import kgen

_verdicts: dict[str, bool] = {}


def register() -> None:
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        return warnings.warn(f'attn_implementation="kgen" will not work: {error}', RuntimeWarning, stacklevel=3)
    is_served = torch.compiler.assume_constant_result(_uses_the_interface)

    def mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
        """As for SDPA: boolean, or None where causality alone will do."""
        if config is not None and not is_served(config.model_type):
            raise ValueError(f'{config.model_type} has its own attention, so it cannot take attn_implementation="kgen"')
        return sdpa_mask(*args, config=config, **kwargs)

    AttentionMaskInterface.register("kgen", mask)
    return AttentionInterface.register("kgen", attend)


def _uses_the_interface(model_type: str) -> bool:
    """A model that does not would misread the mask, and transformers lets it."""
    if model_type not in _verdicts:
        import transformers
        from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

        model = getattr(transformers, str(MODEL_MAPPING_NAMES.get(model_type)), None)
        _verdicts[model_type] = getattr(model, "_can_set_attn_implementation", lambda: True)()
    return _verdicts[model_type]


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
        mask = _with_bias(mask, position_bias)
    out, lse = kgen.attention(
        query, key, value, mask, dropout, is_causal, scaling, True, softcap=softcap, return_lse=True
    )
    if s_aux is not None:
        out = (out * (lse - s_aux[:, None]).sigmoid()[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else bias.where(mask, -math.inf)
