"""The fields that an architecture needs beyond the general rules: to be built, or to show all its kinds of layer."""

from typing import Any

Fields = dict[str, Any]

# In place of timm's.
_RESNET = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16] * 4, "depths": [1] * 4}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}


def _each(model_types: str, **fields: Any) -> dict[str, Fields]:
    return dict.fromkeys(model_types.split(), fields)


FIELDS: dict[str, Fields] = {
    **_each(
        "informer time_series_transformer", prediction_length=8, context_length=16, num_time_features=1, feature_size=10
    ),
    **_each(
        "align_vision_model efficientnet", width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, image_size=64
    ),
    **_each("align", projection_dim=32),
    **_each("apertus1p5", text_config={"vocab_size": 270_000}),
    **_each(
        "autoformer", prediction_length=8, context_length=16, num_time_features=1, moving_average=3, feature_size=10
    ),
    **_each("bailing_hybrid", n_group=1, topk_group=1, num_experts=4, n_routed_experts=4),
    **_each("blip-2 instructblip", image_token_index=200, num_query_tokens=4),
    **_each("instructblipvideo", video_token_index=200, num_query_tokens=4),
    **_each("blt", encoder_hash_byte_group_vocab=64, patch_in_forward=False),
    **_each("clap_audio_model", patch_embeds_hidden_size=8, hidden_size=64, num_attention_heads=[1, 1, 1, 1]),
    **_each("cohere_compass_text", rope_parameters={"full_attention": _THREE_AXES, "sliding_attention": _THREE_AXES}),
    **_each("dac", decoder_hidden_size=64, encoder_hidden_size=4, hidden_size=64),
    **_each("esm", vocab_size=33, pad_token_id=1, mask_token_id=32),
    **_each("fun_asr_nano", adaptor_config={"intermediate_size": 16}),
    **_each("chameleon", vocabulary_map={"<image>": 200}),
    **_each("emu3", vocabulary_map={"<image>": 200, "<|extra_200|>": 201}),
    **_each("dbrx", attn_config={"rope_theta": 1e4, "clip_qkv": 8.0}),
    **_each("deepseek_ocr2_text", mlp_layer_types=["dense", "sparse"], num_hidden_layers=2),
    **_each(
        "detr conditional_detr dab-detr deformable_detr table-transformer",
        backbone_config=_RESNET | {"out_features": ["stage2", "stage3", "stage4"]},
    ),
    **_each(
        "gemma4_text gemma4_unified_text", **_SHARED_KEYS, per_layer_config={1: {"head_dim": 32}, 3: {"head_dim": 32}}
    ),
    **_each("gemma3n_text", **_SHARED_KEYS, intermediate_size=64, activation_sparsity_pattern=[0.0] * 4),
    **_each("gpt_neo", num_layers=2, attention_types=[[["global", "local"], 1]]),
}
