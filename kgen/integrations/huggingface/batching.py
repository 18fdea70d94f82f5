"""Continuous batching, as `generate_batch` runs it: one packed row of requests, whose keys lie in a paged cache."""

from functools import wraps
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from kgen.integrations.huggingface import models

PAGED = "paged|kgen"
_ARGUMENTS = "cache", "read_index", "write_index", "block_table", "max_seqlen_q", "max_length_q", "max_seqlen_k"
_FOR_SAMPLING = "logits_indices", "logits_processor_args"
_ADVICE = 'Use "paged|eager" for continuous batching.'


class Requests(NamedTuple):
    """The keys and values of one layer, as [tokens, heads, size]."""

    key: Tensor
    value: Tensor
    offsets: Tensor
    window: tuple[int, int] | None
    most_queries: int


def has_paged_names() -> bool:
    """Older versions of transformers give each implementation a second name, for which they make no mask."""
    return "paged|sdpa" in AttentionInterface().valid_keys()


def install() -> None:
    """transformers would trade "kgen" for FlashAttention, or refuse it."""
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None or hasattr(switch, "tells_kgen"):
        return

    @wraps(switch)
    def keep_kgen(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "kgen":
            switch(manager, model, *args, **kwargs)
        elif has_paged_names():
            model.set_attn_implementation(PAGED)
            manager._original_attn_impl = "kgen"  # which it puts back when it stops

    keep_kgen.tells_kgen = True  # type: ignore[attr-defined]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_kgen  # type: ignore[method-assign, assignment]


def take_arguments(others: dict[str, Any]) -> dict[str, Any] | None:
    """Removes those of continuous batching from a layer's arguments. None if this is another kind of call."""
    if others.get("write_index") is None:
        return None
    return {name: others.pop(name, None) for name in (*_ARGUMENTS, *_FOR_SAMPLING)}


def refusal(module: Any, cause: str) -> ValueError:
    return models.refusal(models.name_of(module), f"{cause} in continuous batching", _ADVICE)


def requests(module: Any, key: Tensor, value: Tensor, offsets: Any, window: Any, given: dict[str, Any]) -> Requests:
    """Stores the new [1, heads, tokens, size] keys and values, unless the layer has, and gives each request's."""
    kind, size = _kind_of(module)
    if window is not None and window != size:
        raise refusal(module, f"has a window of {window} in a layer that is cached as {kind}")
    if given["block_table"] is not None:
        raise refusal(module, "is given a `block_table`")
    if has_paged_names() and given["cache"] is not None:
        key, value = given["cache"].update(key, value, module.layer_idx, given["read_index"], given["write_index"])
        offsets = offsets[kind] if isinstance(offsets, dict) else offsets
    elif has_paged_names() or not isinstance(offsets, Tensor):  # the cache picks the layer's offsets when it is updated
        raise refusal(module, "has a layer that does not use the paged cache")
    else:
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    most_queries = given["max_seqlen_q" if has_paged_names() else "max_length_q"]
    return Requests(key, value, offsets, None if size is None else (size - 1, 0), most_queries)


def _kind_of(module: Any) -> tuple[str, int | None]:
    """The layer's type and window. There is no mask, so they come from the config, as the cache's do."""
    config = module.config
    size, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    kind = kinds[module.layer_idx] if kinds else "full_attention" if size is None else "sliding_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise refusal(module, f"has a layer of {kind}")
    if not getattr(config, "is_causal", True):
        raise refusal(module, "is not causal")
    return kind, size if kind == "sliding_attention" else None
