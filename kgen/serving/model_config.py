"""Derives jobs from a Hugging Face model's config.json."""

import json
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.autotune.operators.registry import operator_named
from kgen.dtypes import DTYPES
from kgen.ops.arguments import number
from kgen.ops.attention.problems import MOST_KEYS
from kgen.serving.probe.process import Request, run_probes
from kgen.serving.reading import blaming, read_limited
from kgen.serving.workload_file import add_new_buckets, sizes_between
from kgen.spelling import TOO_LARGE, parse_dtype

Config = Mapping[str, Any]
_logger = logging.getLogger("kgen")

# A classifier lists its labels twice, and ImageNet-21k's take 2 MiB.
MOST_BYTES = 32 << 20

DECODERS = {"cohere2", "gemma", "gemma2", "gemma3_text", "gpt2", "jetmoe", "llama", "mistral", "mixtral", "xglm"}
DECODERS |= {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
ENCODERS = {"albert", "bert", "camembert", "distilbert", "electra", "flaubert", "xlm", "roberta", "xlm-roberta"}
# The tokens that an image has besides its patches.
VISION = {"clip_vision_model": 1, "deit": 2, "dinov2": 1, "siglip_vision_model": 0, "vit": 1}
# Without `layer_types`, these alternate between layers with the window and layers without.
ALTERNATING = {"cohere2", "gemma2", "gemma3_text"}
# A saved config may leave out what equals its class's default.
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
DEFAULTS: dict[str, Config] = {
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
    "qwen3": {"head_dim": 128},
}
# Some types have their own names for the usual keys. Elsewhere the same names mean other things.
_XLM = {"emb_dim": "hidden_size", "n_heads": "num_attention_heads", "causal": "is_decoder"}
ALIASES = {
    "distilbert": {"dim": "hidden_size", "n_heads": "num_attention_heads"},
    "flaubert": _XLM,
    "jetmoe": {"kv_channels": "head_dim"},
    "xglm": {"d_model": "hidden_size", "attention_heads": "num_attention_heads"},
    "xlm": _XLM,
}


class ModelCall(NamedTuple):
    operator: str
    shape: tuple[int, ...]
    options: Mapping[str, Any]


def model_workloads(
    path: Path,
    *,
    batch_sizes: Sequence[int] = (1,),
    max_length: int | None = None,
    training: bool = False,
    dtypes: Sequence[torch.dtype] = (),
    probe: bool = False,
    patch: bool = False,
    warn: Callable[[str], None] = _logger.warning,
) -> list[Job]:
    """One job for each bucket that the model reaches. `path` is its config.json, or the folder of that.

    With `probe`, transformers also runs the model, and with `patch` a patched one too.
    """
    if min(batch_sizes, default=1) < 1 or (max_length is not None and max_length < 1):
        raise ValueError("batch sizes and the maximum length must be 1 or more")
    path, batch_sizes = path / "config.json" if path.is_dir() else path, batch_sizes or (1,)
    with blaming(path):
        whole, main = _read(path)
        dtypes, kind = dtypes or [_dtype(whole, main)], _kind(main)
        names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        requests = [Request(whole, *pair, max_length, training, patch) for pair in product(names, batch_sizes)]
        if probe and "model_type" not in whole:
            warn("kgen cannot run this model: its config has no `model_type`")
        findings = run_probes(requests if probe and "model_type" in whole else [])
        for message in findings.warnings:
            warn(message)
        if max_length is not None and (kind in VISION or findings.is_vision):
            warn(f"--max-length does not apply to {path}, whose images have one length")

        found: dict[Hashable, Job] = {}
        is_listed = kind in DECODERS or kind in ENCODERS or kind in VISION
        if is_listed or findings.is_decoder or not findings.has_run:
            try:
                add_new_buckets(found, _derived(whole, main, dtypes, batch_sizes, max_length, training))
            except (TypeError, ValueError):
                if not findings.has_run:  # else the keys that kgen looks for are not this model's
                    raise
        if not is_listed and not findings.has_run:
            advice = "" if probe else "; install transformers, and kgen finds the model's own calls"
            warn(f"kgen does not know the type {main.get('model_type')!r}, and takes it for a causal decoder{advice}")
        for name, *call in findings.calls:
            job = Job(operator_named(name), StoredCall(*call))
            found.setdefault(job.task().bucket, job)
        return list(found.values())


def _read(path: Path) -> tuple[Config, Config]:
    """The whole config, and that of the model's text half."""
    try:
        whole = json.loads(read_limited(path, MOST_BYTES))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from error
    if not isinstance(whole, dict):
        raise ValueError("it must hold one JSON object, as a model's config.json does")
    main = whole.get("text_config") or whole
    if not isinstance(main, dict):
        raise ValueError(f"`text_config` must be an object, not {main!r}")
    return whole, main


def _derived(
    whole: Config,
    main: Config,
    dtypes: Sequence[torch.dtype],
    batch_sizes: Sequence[int],
    max_length: int | None,
    training: bool,
) -> Iterator[Job]:
    parts = _parts(whole, main)
    calls = [call for batch in batch_sizes for part in parts for call in _calls(part, batch, max_length, training)]
    for dtype, (name, shape, options) in product(dtypes, calls):
        for each in (dtype,) if "attention" in name else (dtype, torch.float32):  # logits are often converted first
            yield Job(operator_named(name), Workload(shape, each, options=options))


def _parts(whole: Config, main: Config) -> list[Config]:
    """The model or its text half, and its vision tower if that is of a known kind."""
    if main.get("is_encoder_decoder") or main.get("kv_lora_rank"):
        cause = "is_encoder_decoder" if main.get("is_encoder_decoder") else "kv_lora_rank"
        raise ValueError(f"kgen cannot derive the attention of a model with `{cause}`; write a workload file")
    tower = whole.get("vision_config")
    towers: list[Config] = [tower] if isinstance(tower, dict) and _kind(tower) in VISION else []
    renamed = {usual: main[own] for own, usual in ALIASES.get(_kind(main), {}).items() if own in main}
    return [{**DEFAULTS.get(_kind(main), {}), **renamed, **main}, *towers]


def _calls(config: Config, batch: int, max_length: int | None, training: bool) -> Iterator[ModelCall]:
    heads, kv_heads, size = _heads(config)

    def attention(queries: int, keys: int, options: Mapping[str, Any]) -> ModelCall:
        return ModelCall("attention", (batch, heads, kv_heads, queries, keys, size), options)

    is_vision = _kind(config) in VISION
    is_decoder = not is_vision and (_kind(config) not in ENCODERS or bool(config.get("is_decoder")))
    if is_vision:
        lengths = [_patches(config) + VISION[_kind(config)]]
    else:
        longest = max_length or min(_count(config, "max_position_embeddings", "n_positions", "n_ctx"), MOST_KEYS)
        lengths = sizes_between(1, longest)

    whole_sequence: list[dict[str, Any]] = [{}]
    if is_decoder:
        softcap = _amount(config, "softcap", "attn_logit_softcapping")
        bands = [{"is_causal": True, **window, **softcap} for window in _windows(config)]
        # A padded batch has its band in the mask.
        padded = [{"mask": "boolean", **softcap}] * (batch > 1)
        whole_sequence = bands + padded
        cached = [band | {"causal_align": "bottom_right"} for band in bands]
        yield from (attention(1, keys, options) for options in [softcap, *cached, *padded] for keys in lengths)
        for options in cached:
            yield from (attention(queries, longest, options | {"kv_lengths": True}) for queries in lengths)
    elif not is_vision:
        whole_sequence += [{"mask": mask, "mask_per_key": True} for mask in ("boolean", "additive")]

    dropout = _amount(config, "dropout_p", "attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    for options in whole_sequence:
        yield from (attention(length, length, options) for length in lengths)
        if training:
            for name in "attention", "attention.backward":
                yield from (attention(n, n, options | dropout)._replace(operator=name) for n in lengths)

    if not is_vision:
        vocabulary = _count(config, "vocab_size")
        yield from (ModelCall(name, (batch, vocabulary), {}) for name in ("softmax", "log_softmax"))
        if training:
            for name in "cross_entropy", "cross_entropy.backward":
                yield from (ModelCall(name, (batch * length, vocabulary), {}) for length in lengths)


def _kind(config: Config) -> str:
    return str(config.get("model_type")).strip().lower()


def _given(config: Config, *keys: str) -> str | None:
    return next((key for key in keys if config.get(key) is not None), None)


def _count(config: Config, *keys: str, default: int | None = None) -> int:
    """The value of the first key that the config has."""
    if (key := _given(config, *keys)) is None:
        if default is None:
            raise ValueError(f"it has no {' or '.join(f'`{key}`' for key in keys)}")
        return default
    if type(value := config[key]) not in (int, float) or value < 1 or value % 1 != 0:
        raise ValueError(f"`{key}` must be a whole number above 0, not {value!r}")
    if value >= TOO_LARGE:
        raise ValueError(f"`{key}` is larger than any GPU's memory")
    return int(value)


def _amount(config: Config, option: str, *keys: str) -> dict[str, Any]:
    """An option of attention, unless the config has it as null or 0."""
    if (key := _given(config, *keys)) is None:
        return {}
    if type(value := config[key]) not in (int, float):
        raise ValueError(f"`{key}` must be a number, not {value!r}")
    return {option: number(f"`{key}`", value)} if value else {}


def _heads(config: Config) -> tuple[int, int, int]:
    heads = _count(config, "num_attention_heads", "n_head")
    kv_heads = _count(config, "num_key_value_heads", "num_kv_heads", default=1 if config.get("multi_query") else heads)
    if heads % kv_heads:
        raise ValueError(f"`num_key_value_heads`, {kv_heads}, does not divide the {heads} heads")
    if _given(config, "head_dim"):
        return heads, kv_heads, _count(config, "head_dim")
    if (width := _count(config, "hidden_size", "n_embd")) % heads:
        raise ValueError(f"it has no `head_dim`, and {heads} heads do not divide the hidden size, {width}")
    return heads, kv_heads, width // heads


def _windows(config: Config) -> list[dict[str, Any]]:
    """The option for each kind of layer."""
    if not config.get("sliding_window") or not config.get("use_sliding_window", True):
        return [{}]
    if layers := config.get("layer_types"):
        has_full, has_window = "full_attention" in layers, "sliding_attention" in layers
    elif _given(config, "max_window_layers"):  # Qwen's first so many layers have no window
        full = config["max_window_layers"] and _count(config, "max_window_layers")
        has_full, has_window = full > 0, full < _count(config, "num_hidden_layers", default=full + 1)
    else:
        has_full, has_window = _kind(config) in ALTERNATING, True
    window = {"window": (_count(config, "sliding_window") - 1, 0)}
    return [{}] * (has_full or not has_window) + [window] * has_window


def _patches(config: Config) -> int:
    def sides(key: str) -> list[int]:
        pair = value if isinstance(value := config.get(key), list) and len(value) == 2 else [value, value]
        return [_count({key: side}, key) for side in pair]

    (height, width), (patch_height, patch_width) = sides("image_size"), sides("patch_size")
    return (height // patch_height) * (width // patch_width)


def _dtype(*configs: Config) -> torch.dtype:
    for config in configs:
        if key := _given(config, "dtype", "torch_dtype"):
            with blaming(f"`{key}`"):
                return getattr(torch, DTYPES[parse_dtype(str(config[key]))].full_name)
    return torch.float32
