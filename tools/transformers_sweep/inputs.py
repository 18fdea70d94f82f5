"""Guesses a model's inputs from the names of its arguments."""

import inspect
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tools.transformers_sweep.special_inputs import INPUTS

BATCH, TOKENS, DECODER_TOKENS = 2, 12, 7
Inputs = dict[str, Any]


def guesses(model: Any) -> Iterator[Inputs]:
    """Batches of two, those with the most kinds of input first."""
    torch.manual_seed(1)
    special = INPUTS.get(model.config.model_type, lambda config: {})(model.config)
    if special:
        yield from (guess | special for guess in _by_name(model))
        yield special
    yield from _by_name(model)


def _by_name(model: Any) -> Iterator[Inputs]:
    names, config = inspect.signature(model.forward).parameters, model.config
    media = [*_images(config, names), *_sounds(config, names), *_series(config, names)]
    texts = list(_texts(config, names))
    for medium, text in product(media, texts):
        if placeholder := _setting(config, "image_token_id", "image_token_index"):
            if "input_ids" in text and "pixel_values" in medium:
                yield from _with_placeholders(model, medium, text, placeholder)
        else:
            yield medium | text
    yield from texts
    if _setting(config, "image_token_id", "image_token_index"):
        yield from (medium | text for medium, text in product(media, texts))
    yield from (text | {"use_cache": False} for text in texts if "use_cache" in names)
    yield from media
    if "query_embeds" in names:
        states = torch.randn(BATCH, TOKENS, config.encoder_hidden_size)
        queries = {"query_embeds": torch.randn(BATCH, 4, config.hidden_size), "encoder_hidden_states": states}
        yield queries | ({"input_ids": texts[0]["input_ids"]} if texts else {})
    if "hidden_states" in names and (width := _setting(config, "input_dim")):
        yield {"hidden_states": torch.randn(BATCH, 24, width)}
    for name in {"inputs_embeds", "hidden_states", "inputs"} & set(names):
        width = _setting(config, "hidden_size", "d_model") or 64
        yield _masked(names, name, torch.randn(BATCH, TOKENS, width), TOKENS)
        yield {name: torch.randn(BATCH, TOKENS, width)}
        yield {name: torch.randn(BATCH, 3, 64, 64)}


def padded(inputs: Inputs, left: bool) -> Inputs | None:
    """The first sequence loses a quarter of its length, or as much as comes before its first special token."""
    if "attention_mask" not in inputs:
        return None
    masks = {name: inputs[name].clone() for name in ("attention_mask", "decoder_attention_mask") if name in inputs}
    for name, mask in masks.items():
        count = 3 if "input_ids" in inputs and name == "attention_mask" else mask.shape[1] // 4
        mask[0, slice(count) if left and name == "attention_mask" else slice(-count, None)] = 0
    return inputs | masks


def _setting(config: Any, *names: str, part: str = "") -> Any:
    """The first of these fields that the config has, or one of its parts."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    owners = [getattr(config, part, None), config, *parts]
    fields = [vars(owner) for owner in owners if owner is not None]
    return next((one[name] for one in fields for name in names if one.get(name)), None)


def _masked(names: Any, name: str, tensor: Tensor, length: int) -> Inputs:
    mask = {"attention_mask": torch.ones(BATCH, length, dtype=torch.long)} if "attention_mask" in names else {}
    return {name: tensor} | mask


def _texts(config: Any, names: Any) -> Iterator[Inputs]:
    top = min(_setting(config, "vocab_size", part="text_config") or 30, 100)
    text, decoder = {}, {}
    if "input_ids" in names:
        text = _masked(names, "input_ids", torch.randint(min(4, top - 1), top, (BATCH, TOKENS)), TOKENS)
    if "decoder_input_ids" in names:
        decoder = {"decoder_input_ids": torch.randint(min(4, top - 1), top, (BATCH, DECODER_TOKENS))}
    if text and "bbox" in names:
        yield text | decoder | {"bbox": torch.randint(50, (BATCH, TOKENS, 4)).sort().values}
    if text:
        yield text | decoder
    if decoder and (books := _setting(config, "num_channels", part="decoder_config")) and text:
        yield text | {"decoder_input_ids": torch.randint(4, top, (BATCH, DECODER_TOKENS, books))}
    if decoder:
        yield decoder
    if text and (books := _setting(config, "num_codebooks", "num_channels")):
        yield text | {"decoder_input_ids": torch.randint(4, top, (BATCH * books, DECODER_TOKENS))}
        yield text | {"input_ids": torch.randint(4, top, (BATCH, TOKENS, books))}


def _images(config: Any, names: Any) -> Iterator[Inputs]:
    def setting(*fields: str, default: int) -> Any:
        return _setting(config, *fields, part="vision_config") or default

    def pair(value: Any) -> list[int]:
        return [value, value] if isinstance(value, int) else list(value.values() if isinstance(value, dict) else value)

    patch = pair(setting("patch_size", default=16))[-1]
    channels = setting("num_channels", "in_channels", default=3)
    for grid in {"image_grid_thw", "grid_thw"} & set(names):
        name = "pixel_values" if "pixel_values" in names else "hidden_states"
        frames, grids = setting("temporal_patch_size", "patch_temporal", default=1), torch.tensor([[1, 4, 4]] * BATCH)
        yield {name: torch.randn(16 * BATCH, channels * frames * patch**2), grid: grids}
        yield {name: torch.randn(16 * BATCH, channels, patch, patch), grid: grids}
        yield {name: torch.randn(1, 16 * BATCH, channels, patch, patch), grid: grids}
    if "flattened_patches" in names:
        places = torch.randint(1, 4, (BATCH, TOKENS, 2)).float()
        patches = torch.randn(BATCH, TOKENS, setting("patch_embed_hidden_size", default=768))
        yield _masked(names, "flattened_patches", torch.cat([places, patches], -1), TOKENS)
    for name in [name for name in ("pixel_values", "pixel_values_videos") if name in names][:1]:
        for mask in {"pixel_attention_mask", "attention_mask"} & set(names) if "spatial_shapes" in names else ():
            shapes, kept = torch.tensor([[4, 4], [4, 2]]), torch.arange(16) < torch.tensor([[16], [8]])
            yield {name: torch.randn(BATCH, 16, channels * patch**2), "spatial_shapes": shapes, mask: kept.long()}
        for positions in {"pixel_position_ids", "image_position_ids"} & set(names):
            places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
            yield {name: torch.rand(BATCH, 36, channels * patch**2), positions: places}
        size = pair(setting("image_size", default=64))[-2:]
        sizes = {"image_sizes": torch.tensor([size] * BATCH)} if "image_sizes" in names else {}
        yield {name: torch.randn(BATCH, channels, *size)} | sizes
        frames = _setting(config, "num_frames", "frames_per_clip", part="vision_config") or 1
        yield {name: torch.randn(BATCH, frames, channels, *size)} | sizes
        yield {name: torch.randn(BATCH, 2, channels, *size)}  # pairs to match
        yield {name: torch.randn(BATCH, size[0] * size[1] // patch**2, channels * patch**2)}
        if size == [64, 64]:
            yield {name: torch.randn(BATCH, channels, 224, 224)}


def _sounds(config: Any, names: Any) -> Iterator[Inputs]:
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim") or 80
    if "input_features_mask" in names:
        for shape in (96, bins), (bins, 96), (96, _setting(config, "input_size") or 128), (96, 560):
            yield {"input_features": torch.randn(BATCH, *shape), "input_features_mask": torch.ones(BATCH, 96).bool()}
    if "input_features" in names:
        if positions := _setting(config, "max_source_positions"):
            features = {"input_features": torch.randn(BATCH, bins, 2 * positions)}
            yield features
            yield features | {"input_features_mask": torch.ones(BATCH, 2 * positions, dtype=torch.long)}
        yield _masked(names, "input_features", torch.randn(BATCH, 96, bins), 96)
        yield _masked(names, "input_features", torch.randn(BATCH, bins, 96), 96)
        yield {"input_features": torch.randn(BATCH, 1, 96, bins)}
        for width in 128, 320:
            yield _masked(names, "input_features", torch.randn(BATCH, 96, width), 96)
    if "input_values" in names:
        yield _masked(names, "input_values", torch.randn(BATCH, 6400), 6400)
        yield {"input_values": torch.randn(BATCH, 1, 9600)}
        yield {"input_values": torch.randn(BATCH, _setting(config, "max_length") or 96, bins)}


def _series(config: Any, names: Any) -> Iterator[Inputs]:
    if "past_values" not in names:
        return
    length = (_setting(config, "context_length") or 64) + max(_setting(config, "lags_sequence") or [0])
    if "past_time_features" in names:
        future = config.prediction_length
        yield {
            "past_values": torch.randn(BATCH, length),
            "past_time_features": torch.randn(BATCH, length, config.num_time_features),
            "past_observed_mask": torch.ones(BATCH, length),
            "future_values": torch.randn(BATCH, future),
            "future_time_features": torch.randn(BATCH, future, config.num_time_features),
        }
    yield {"past_values": torch.randn(BATCH, length, 1)}
    yield {"past_values": torch.randn(BATCH, length)} | (
        {"freq": torch.zeros(BATCH, 1).long()} if "freq" in names else {}
    )


def _with_placeholders(model: Any, image: Inputs, text: Inputs, placeholder: int) -> Iterator[Inputs]:
    """The text needs one special token for each of the image's features."""
    try:
        features = model.base_model.get_image_features(**image)
        features = getattr(features, "pooler_output", features)
        count = sum(one.numel() // one.shape[-1] for one in features) // BATCH
    except Exception:
        if not (count := getattr(model.config, "num_query_tokens", None)):
            return
    if (ids := text["input_ids"]).ndim > 2:
        return
    ids = torch.cat([ids[:, :5], torch.full((BATCH, count), placeholder), ids[:, 5:]], 1)
    inputs = image | text | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name in {"mm_token_type_ids", "token_type_ids"} & set(inspect.signature(model.forward).parameters):
        yield inputs | {name: (ids == placeholder).long()}
    yield inputs
