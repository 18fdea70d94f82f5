"""Inputs that cannot be guessed from their names, as functions of the config. They join the guesses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randn


def _ids(*shape: int) -> Tensor:
    return torch.randint(4, 30, shape)


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.long)


def _strips(config: Any) -> dict[str, Any]:
    """Two images of 4 x 4 patches, in one row."""
    patch = config.patch_size
    return {"pixel_values": randn(1, 3, patch, 32 * patch), "target_sizes": torch.tensor([[4, 4]] * 2).int()}


def _tiles(config: Any) -> dict[str, Any]:
    pixels = randn(2, 1, config.max_num_tiles, 3, config.image_size, config.image_size)
    return {"pixel_values": pixels, "aspect_ratio_ids": _ones(2, 1), "aspect_ratio_mask": _ones(*pixels.shape[:3])}


def _spectrograms(config: Any) -> dict[str, Any]:
    return {"input_features": randn(config.num_mel_bins, 96), "feature_lens": torch.tensor([48, 48])}


def _idefics(config: Any) -> dict[str, Any]:
    side = config.vision_config.image_size
    return {"pixel_values": randn(2, 1, 3, side, side), "image_attention_mask": _ones(2, 12, 1)}


def _kosmos(config: Any) -> dict[str, Any]:
    side = config.vision_config.image_size
    return {
        "pixel_values": randn(2, 3, side, side),
        "image_embeds_position_mask": (torch.arange(12) // 4 == 1).repeat(2, 1).long(),
    }


INPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "deepseek_ocr2_encoder": lambda config: {"inputs_embeds": randn(2, 12, config.hidden_size), "num_patches": 6},
    "blt_global_transformer": lambda config: {"attention_mask": torch.full((2, 1, 12, 12), -1e30).triu(1)},
    "idefics": _idefics,
    "idefics2_perceiver": lambda config: {"context": randn(2, 12, config.hidden_size), "attention_mask": _ones(2, 12)},
    "instructblip": lambda config: {"qformer_input_ids": _ids(2, 5)},
    "instructblipvideo": lambda config: {"qformer_input_ids": _ids(2, 5)},
    "dia_decoder": lambda config: {
        "input_ids": _ids(2, 12, config.num_channels),
        "encoder_hidden_states": randn(2, 5, config.cross_hidden_size),
    },
    "moshi_depth": lambda config: {
        "input_ids": _ids(2, 6),
        "attention_mask": _ones(2, 6),
        "last_hidden_state": randn(2, 6, config.input_size),
    },
    "voxtral_realtime_text": lambda config: {"input_ids": _ids(2, 12), "t_cond": randn(2, 1, config.hidden_size)},
    "t5gemma2_decoder": lambda config: {"encoder_hidden_states": randn(2, 5, config.hidden_size)},
    "sam2": lambda config: {"pixel_values": randn(2, 3, 256, 256)},
    "xcodec": lambda config: {"input_values": randn(2, 1, 6400)},
    "wavtokenizer_encoder": lambda config: {"hidden_states": randn(2, 1, 6400)},
    "muse_spark_audio": lambda config: {"input_values": randn(2, 7680)},
    "seggpt": lambda config: {
        name: randn(2, 3, 32, 64) for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    },
    "kosmos-2": _kosmos,
    "lxmert": lambda config: {"visual_feats": randn(2, 4, config.visual_feat_dim), "visual_pos": randn(2, 4, 4)},
    "minicpm_ocr_vision": _strips,
    "minicpmv4_6_vision": _strips,
    "minicpmv4_7_vision": _strips,
    "mllama_vision_model": _tiles,
    "qwen2_5_omni_audio_encoder": _spectrograms,
    "qwen3_omni_moe_audio_encoder": _spectrograms,
    "qwen3_asr_encoder": lambda config: {
        "input_features": randn(2, config.num_mel_bins, 100),
        "input_features_mask": _ones(2, 100),
    },
    "video_llama_3_vision": lambda config: {"merge_sizes": _ones(2)},
    "oneformer": lambda config: {"task_inputs": _ids(2, config.task_seq_len)},
    "phi4_multimodal_audio": lambda config: {"hidden_states": randn(2, 96, config.input_size), "mask": _ones(2, 96)},
}
