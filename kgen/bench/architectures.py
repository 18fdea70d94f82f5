"""The Hugging Face models of the benchmarks, built from their configs with random weights, and their batches."""

from typing import Any

import torch
import transformers
from torch import Tensor

from kgen.runtime.compat import INTERPRETING
from kgen.runtime.device import default_device

LLAMA, QWEN, GEMMA = "Llama 3.2 1B", "Qwen3 0.6B", "Gemma 3 1B"
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TOKENS = 4 if INTERPRETING else 2048

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
_LANGUAGE_MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    LLAMA: ("llama", (128256, 2048, 8192, 16, 32, 8, 64), {}),
    QWEN: ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128), {}),
    GEMMA: ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), {"sliding_window": 512}),
}


def built(kind: Any, config: Any) -> Any:
    """The same weights each time, in bf16."""
    torch.manual_seed(0)
    with default_device():
        return kind.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


def config_of(name: str, layers: int | None = None) -> Any:
    model_type, sizes, others = _LANGUAGE_MODELS[name]
    fields = dict(zip(_FIELDS.split(), sizes, strict=True)) | others
    if INTERPRETING:
        fields |= TINY | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    if layers:
        fields["num_hidden_layers"] = layers
    return transformers.AutoConfig.for_model(model_type, **fields, tie_word_embeddings=True)


def language_model(name: str, layers: int | None = None) -> Any:
    return built(transformers.AutoModelForCausalLM, config_of(name, layers))


def tokens_for(model: Any, sequences: int, length: int = TOKENS) -> Tensor:
    """By Zipf's law, and each said twice, so that there is something to learn."""
    shares = torch.rand(sequences, length // 2, device=default_device())
    return (model.config.vocab_size**shares - 1).long().repeat_interleave(2, 1)
