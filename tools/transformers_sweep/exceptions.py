"""What some architectures need beyond the general rules."""

from typing import Any

Fields = dict[str, Any]

# In place of timm's.
_RESNET = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16] * 4, "depths": [1] * 4}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
_STAGES = ["stage2", "stage3", "stage4"]
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_BERT = {"model_type": "bert", "vocab_size": 320, **_SMALL}
_BERT_DECODER = _BERT | {"is_decoder": True, "add_cross_attention": True}
_VIT = {"model_type": "vit", "image_size": 64, **_SMALL}
_T5 = {"model_type": "t5", "vocab_size": 320, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
_TWO_HYBRIDS = {"num_hidden_layers": 2, "layers_block_type": ["hybrid"] * 2}
_ENCODEC = {"model_type": "encodec", "num_filters": 2, "hidden_size": 16}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}


def _each(model_types: str, **fields: Any) -> dict[str, Fields]:
    return dict.fromkeys(model_types.split(), fields)


# Where "eager" is itself at fault, what to compare with instead.
REFERENCES: dict[str, Any] = {
    "blt": "sdpa",  # it pools padding tokens, which see every token in "eager"
    "gemma4_audio": "sdpa",  # it reads an additive mask as boolean, and so inverts it
    # They do the same, and give NaN.
    **dict.fromkeys(["nemotron3_5_asr", "nemotron_asr_streaming", "nemotron_asr_streaming_encoder"], "sdpa"),
    # They give BERT a boolean mask, which "eager" adds to the scores.
    **dict.fromkeys(["grounding-dino", "mm-grounding-dino"], {"": "eager", "text_config": "sdpa"}),  # noqa: RUF024
}

# The fields with which it can be built, or shows all its kinds of layer.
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
    **_each("bailing_hybrid", num_local_experts=16, num_experts=16),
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
        backbone_config=_RESNET | {"out_features": _STAGES},
    ),
    **_each(
        "gemma4_text gemma4_unified_text", **_SHARED_KEYS, per_layer_config={1: {"head_dim": 32}, 3: {"head_dim": 32}}
    ),
    **_each("gemma3n_text", **_SHARED_KEYS, intermediate_size=64, activation_sparsity_pattern=[0.0] * 4),
    **_each("glm5_next_text esmc", num_key_value_heads=4),
    **_each("falcon_h1", mamba_d_head=32, mamba_n_heads=4, mamba_d_ssm=128),
    **_each("mamba2", head_dim=32),
    **_each("gemma4_audio", subsampling_conv_channels=[128, 4]),
    **_each(
        "granite4_vision",
        text_config={
            "attention_multiplier": 0.25,
            "embedding_multiplier": 1.0,
            "residual_multiplier": 1.0,
            "logits_scaling": 1.0,
        },
        deepstack_layer_map=[[-1, 0]],
        downsample_rate="1/2",
    ),
    **_each(
        "kolibri1_1",
        index_layers=None,
        index_num_heads=1,
        index_num_local_tokens=1,
        index_num_sink_tokens=1,
        index_compression=2,
    ),
    **_each("kosmos-2", latent_query_num=4),
    **_each("lfm2_moe", layer_types=["conv", "full_attention"]),
    **_each("llama4_vision_model", intermediate_size=256, projector_input_dim=64, projector_output_dim=64),
    **_each("moonshine_streaming", num_key_value_heads=4),
    **_each("pix2struct_text_model", initializer_range=0.02),
    **_each("pp_doclayout_v2", class_thresholds=[0.5] * 25, class_order=list(range(25))),
    **_each("emu3_vqgan chameleon_vqgan janus_vqgan", base_channels=32, channel_multiplier=[1, 1], num_res_blocks=1),
    **_each("hgnet_v2", stage_num_blocks=[1] * 4, stage_numb_of_layers=[1] * 4, stage_mid_channels=[8] * 4),
    **_each("florence_vision", embed_dim=[16] * 4, num_heads=[2] * 4, num_groups=[2] * 4),
    **_each("qwen4_exp_text", **_INDEXER),
    **_each("qwen3_omni_moe_talker_text", shared_expert_intermediate_size=64),
    **_each("sam_vision_model sam_hq_vision_model", output_channels=64, num_pos_feats=32, window_size=2),
    **_each("kosmos-2.5", latent_query_num=4),
    **_each("muse_spark_audio", hidden_sizes=[16] * 4, depths=[1] * 4),
    **_each("mimi mimi_encoder mimi_decoder", num_filters=4, upsample_groups=64, num_quantizers=8, codebook_size=64),
    **_each("shieldgemma2", yes_token_index=5, no_token_index=6),
    **_each("step3p5", sliding_window=4),
    **_each("t5gemma2_text t5gemma2_decoder", dropout_rate=0.0),
    **_each("nemotron_asr_streaming_encoder", sliding_window=15, default_num_lookahead_tokens=1),
    **_each("swin2sr", depths=[1, 1], num_heads=[2, 2], image_size=16),
    **_each("textnet", image_size=[64, 64]),
    **_each("videoprism_vision_model", num_frames=2, image_size=72),
    **_each("grounding-dino mm-grounding-dino", backbone_config=_RESNET | {"out_features": _STAGES}),
    **_each(
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder vibevoice_acoustic_tokenizer_decoder",
        num_filters=2,
    ),
    **_each("minimax_m3_vl_text", layer_types=["full_attention", "minimax_m3_sparse"]),
    **_each("vivit", num_frames=2, image_size=32),
    **_each("encoder-decoder", encoder=_BERT, decoder=_BERT_DECODER),
    **_each("vision-encoder-decoder", encoder=_VIT, decoder=_BERT_DECODER),
    **_each(
        "speech-encoder-decoder",
        encoder={"model_type": "wav2vec2", "conv_dim": [16] * 7, **_SMALL},
        decoder=_BERT_DECODER,
    ),
    **_each("vision-text-dual-encoder", vision_config=_VIT, text_config=_BERT),
    **_each("musicgen musicgen_melody", text_encoder=_T5, audio_encoder=_ENCODEC, decoder={}),
    **_each(
        "diffusion_gemma",
        vision_config={"model_type": "gemma4_vision", "head_dim": 16, "num_key_value_heads": 4, **_SMALL},
    ),
    **_each("sam sam_hq", prompt_encoder_config={"image_size": 64, "image_embedding_size": 4}),
    **_each("sam2", prompt_encoder_config={"image_size": 256}),
    **_each("sam2_hiera_det_model", hidden_size=16, embed_dim_per_stage=[16, 32, 64, 128], image_size=[256, 256]),
    **_each(
        "sam2_vision_model",
        backbone_channel_list=[128, 64, 32, 16],
        backbone_feature_sizes=[[64, 64], [32, 32], [16, 16]],
    ),
    **_each("moshi", audio_vocab_size=64),
    **_each("lw_detr", backbone_config={"out_indices": [1, 2]}),
    **_each("dots3_note_text", num_key_value_heads=4, head_dim=32, per_layer_config=None),
    **_each("xmod", default_language="en_XX"),
    **_each("zamba zamba2", **_TWO_HYBRIDS, attention_hidden_size=128, attention_head_dim=32),
    **_each("xclip_vision_model", num_frames=2),
    **_each("sam3_vision_model", backbone_feature_sizes=[[16, 16], [8, 8], [4, 4]]),
    **_each("qwen2_5_omni_bigvgan", upsample_initial_channel=64),
    **_each("gpt_neo", num_layers=2, attention_types=[[["global", "local"], 1]]),
}
