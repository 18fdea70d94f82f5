"""The keyword arguments that reach a layer's attention and change nothing that it computes.

A model hands down to every layer whatever it was given and has no use for.
"""

from typing import Any

_HARMLESS = frozenset(
    [
        # The mask, the keys or the queries have them in already.
        *("sliding_window", "cache_position", "position_embeddings", "token_type_ids", "mm_token_type_ids"),
        *("cache_offset", "cycle_offset", "prev_topk_indices", "always_partition", "padding_mask"),
        # For cross-attention, which gets them as its keys and its mask.
        *("encoder_hidden_states", "encoder_attention_mask", "encoder_outputs", "image_attention_mask"),
        *("cross_attention_mask", "cross_attention_gate", "full_text_row_masked_out_mask"),
        # For other layers.
        *("input_ids", "inputs_embeds", "t_cond", "timestep_embeds", "cache_params", "padding_cache", "use_streaming"),
        *("decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask", "decoder_position_ids"),
        # About images and sound.
        *("pixel_values", "pixel_values_videos", "pixel_attention_mask", "interpolate_pos_encoding", "image_sizes"),
        *("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "vision_feature_layer", "input_features_mask"),
        *("vision_feature_select_strategy", "num_soft_tokens_per_image", "grid_thw"),
        *("input_values", "input_features"),
        # Hints for FlashAttention.
        *("max_length_q", "max_length_k", "max_seqlen", "deterministic"),
        # What the model returns.
        *("use_cache", "return_dict", "logits_to_keep", "output_router_logits", "output_hidden_states"),
        "output_hidden_states_before_downsampling",
        # For the loss.
        *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "return_loss"),
        # For `generate`, which some models pass on to an encoder.
        *("max_new_tokens", "min_new_tokens", "max_length", "do_sample", "num_beams", "output_logits", "output_scores"),
        *("cache_implementation", "disable_compile", "return_dict_in_generate", "guidance_scale", "top_p"),
        *("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id"),
        # From a tokenizer.
        *("special_tokens_mask", "offset_mapping", "overflow_to_sample_mapping", "length", "assistant_masks"),
    ]
)


def is_harmless(name: str, value: Any) -> bool:
    if name in ("cache", "past_key_values"):  # attention itself has to fill and read a paged one
        return "Paged" not in type(value).__name__
    return name in _HARMLESS
