"""Shrinks an architecture's default config, by the names of its fields."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tools.transformers_sweep.exceptions import FIELDS

VOCABULARY = 320
DEPTH = r"(.*_)?(layers?|depth|num_blocks)"
# Each field that matches becomes the number. Windows and top-k are shorter than the inputs, so that they hide keys.
COUNTS = {
    r"(.*_)?(n|num)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|top_k|experts_per_token": 2,
    r"n_group|(mamba_)?n_?groups|n_shared_experts|topk_group": 1,
    r"first_k_dense_replace|num_dense_layers|index_local_blocks": 1,
    r"(.*_)?(intermediate_(size|dim)|ffn_dim|ffn_hidden_size|d_ff|n_inner|mlp_dim|feedforward)(_mlp)?": 64,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|keep_window_size|attention_window_size": 4,
    r"num_queries": 8,
    r"max_source_positions": 48,
    r"index_block_size|index_kpool|index_topk_blocks|local_radius": 2,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
}
WIDTHS = {
    r"(.*_)?(hidden_size|hidden_dim|d_model|embed_dim|embedding_size|embedding_dim)|n_embd|dim|emb_dim": 64,
    r"projection_dim|base_channels|output_dim|lru_width|hidden_size_per_layer_input|cross_attention_dim": 64,
    r"d_latents|hidden_size_global|.*_out_channels|adapter_.*_size": 64,
    r"(.*_)?(key_value|kv)_heads": 2,
    r"(.*_)?heads|n_head": 4,
    r"rotary_dim": 8,
    r"(.*_)?qk_head_dim|mamba_d_head|index_head_dim|global_head_dim": 32,
    r"mamba_d_ssm": 128,
    r"(.*_)?head_dim|d_kv|kv_channels|d_head|.*_lora_rank": 16,
}
# A model's default config may leave these for a checkpoint to set.
UNSET = r"n_routed_experts|n_shared_experts|num_experts_per_tok|top_k_experts|moe_intermediate_size|num_experts"
# These follow the hidden size if they were equal to it.
TIED_TO_WIDTH = r"(?!.*(vocab|image|patch|window|head|codebook_size|chunk|position|max)).*(_dim|_size|_channels)"
STAGE_WIDTHS = r"hidden_sizes|conv_dim"
NEEDED = "head_dim", "num_key_value_heads"
NOT_ARGUMENTS = "transformers_version", "model_type", "_name_or_path", "output_attentions"
PER_LAYER = r".*(layer|block)s?_?(block_)?types?|.*_per_layer|.*_layers|.*_types|.*_pattern|.*_ratios|layer_.*"


def configs(model_type: str) -> Iterator[Any]:
    """Functions that each make a config, the smallest first. Wider ones keep the ratios that some models need."""
    kind, fields = CONFIG_MAPPING[model_type], FIELDS.get(model_type, {})

    def make(rules: dict[str, int], shallow: bool) -> Any:
        try:
            default = kind()
        except Exception:
            default = kind(**copy.deepcopy(fields))
        return kind(**_merged(_shrunk(default, rules, shallow), fields))

    same_heads = {pattern: 4 if "kv)" in pattern else size for pattern, size in WIDTHS.items()}
    yield lambda: make(COUNTS | WIDTHS, True)
    yield lambda: make(COUNTS | same_heads, True)
    yield lambda: make(COUNTS | same_heads, False)
    yield lambda: make(COUNTS, True)


def _merged(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    def one(name: str, value: Any) -> Any:
        is_partial = isinstance(value, dict) and isinstance(fields.get(name), dict) and "model_type" not in value
        return _merged(fields[name], value) if is_partial and name != "per_layer_config" else copy.deepcopy(value)

    return fields | {name: one(name, value) for name, value in changes.items()}


def _shrunk(config: Any, rules: dict[str, int], shallow: bool) -> dict[str, Any]:
    fields = {name: value for name, value in config.to_dict().items() if name not in NOT_ARGUMENTS}
    width = fields.get("hidden_size") or fields.get("d_model")
    for name, value in fields.items():
        if name in config.sub_configs and isinstance(inner := getattr(config, name), PreTrainedConfig):
            fields[name] = _merged(_shrunk(inner, rules, shallow), FIELDS.get(inner.model_type, {}))
            fields[name] |= {"model_type": inner.model_type} if inner.model_type else {}
        elif WIDTHS.keys() <= rules.keys() and re.fullmatch(STAGE_WIDTHS, name) and isinstance(value, list | tuple):
            fields[name] = [one // 8 if one % 16 == 0 else one for one in value]
        elif name.endswith("softcapping") and value:
            fields[name] = 2.0
        elif re.fullmatch(r".*token_(id|index)|(pad|bos|eos)_index", name) and value is not None:
            fields[name] = [_token(one) for one in value] if isinstance(value, list | tuple) else _token(value)
        elif value is None and re.fullmatch(UNSET, name):
            fields[name] = next((size for rule, size in COUNTS.items() if re.fullmatch(rule, name)), None)
        elif value is None and name in config.__dataclass_fields__ and name in NEEDED and WIDTHS.keys() <= rules.keys():
            fields[name] = next(size for rule, size in rules.items() if re.fullmatch(rule, name))
        elif type(value) is int and value > 0:
            if "vocab" in name and value > 10_000:
                fields[name] = VOCABULARY
            elif name == "image_size" and rules and type(patch := fields.get("patch_size")) is int and patch > 4:
                fields[name] = 4 * patch
            elif name == "image_size" and value > 224:
                fields[name] = 224
            elif value == width and WIDTHS.keys() & rules.keys() and re.fullmatch(TIED_TO_WIDTH, name):
                fields[name] = min(value, 64)
            else:
                fields[name] = next((min(n, value) for rule, n in rules.items() if re.fullmatch(rule, name)), value)
    if type(fields.get("image_size")) in (list, tuple) and type(patch := fields.get("patch_size")) in (list, tuple):
        fields["image_size"] = (
            [min(side, 4 * patch[0]) for side in fields["image_size"]] if patch[0] > 7 else fields["image_size"]
        )
    if shallow:
        _drop_layers(fields)
    _fit_rotary_sections(fields, config)
    return fields


def _token(token: Any) -> Any:
    """Special tokens stay distinct, and above the inputs' own."""
    return 120 + token % 199 if type(token) is int and token >= VOCABULARY else token


def _drop_layers(fields: dict[str, Any]) -> None:
    """Keeps one layer of each kind, and two at least."""
    original = dict(fields)
    for name, depth in original.items():
        if name == "depths" and isinstance(depth, list | tuple):
            fields[name] = [min(one, 2) for one in depth]
        if "depths" in original and name.startswith("num_"):  # it counts the stages
            continue
        if type(depth) is not int or depth <= 2 or not re.fullmatch(DEPTH, name) or re.search("index|per_|feat", name):
            continue
        lists = {
            key: value
            for key, value in original.items()
            if isinstance(value, list | tuple) and len(value) == depth and (depth > 6 or re.fullmatch(PER_LAYER, key))
        }
        kinds = [
            str([values[layer] for key, values in lists.items() if re.fullmatch(PER_LAYER, key)])
            for layer in range(depth)
        ]
        kept = sorted({kinds.index(kind) for kind in kinds})[:5]
        kept = kept if len(kept) > 1 else [0, 1]
        fields[name] = len(kept)
        fields |= {key: [values[layer] for layer in kept] for key, values in lists.items()}
        if isinstance(overrides := original.get("per_layer_config"), dict) and lists:
            by_layer = {int(layer): changes for layer, changes in overrides.items()}
            fields["per_layer_config"] = {
                place: {
                    key: min(one, 32) if "dim" in key else min(one, 2) if "heads" in key else one
                    for key, one in by_layer[layer].items()
                }
                for place, layer in enumerate(kept)
                if layer in by_layer
            }
    for name in "out_features", "out_indices", "stage_names":
        if "depths" not in fields and fields.get("num_hidden_layers") != original.get("num_hidden_layers"):
            fields.pop(name, None)


def _fit_rotary_sections(fields: dict[str, Any], config: Any) -> None:
    """Positions on three axes share out the head's frequencies."""
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and "mrope_section" in {
        *rope,
        *(getattr(config, "ignore_keys_at_rope_validation", None) or ()),
    }:
        size = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
        for one in [inner for inner in rope.values() if isinstance(inner, dict)] or ([rope] if rope else []):
            pairs = int(size * one.get("partial_rotary_factor", 1)) // 2
            axes = len(one.get("mrope_section") or range(3))
            one["mrope_section"] = [pairs // axes] * (axes - 1) + [pairs - pairs // axes * (axes - 1)]
