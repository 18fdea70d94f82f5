"""What a window and a packed batch cost through transformers, beside the same work without a mask. Run it on a GPU.

It tunes into a database of its own.
"""

import os
import sys
import tempfile
from collections.abc import Mapping
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import kgen
from kgen.autotune.tuner.timing import Stopwatch
from kgen.bench.benchmark import Run

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


def windows(length: int = 8192, window: int = 1024) -> dict[str, Run]:
    """One layer's attention. Through transformers, that includes making the mask."""
    config = MistralConfig(
        **HEADS, sliding_window=window, num_hidden_layers=1, intermediate_size=64, vocab_size=64, hidden_size=4096
    )
    layer = AutoModelForCausalLM.from_config(config, attn_implementation="kgen").model.layers[0].self_attn
    q, k, v = (torch.randn(1, length, heads, 128).transpose(1, 2) for heads in (32, 8, 8))
    hidden = torch.empty(1, length, 1)

    def through_transformers() -> Any:
        mask = create_sliding_window_causal_mask(layer.config, hidden, None, None)  # no padding, and no cache
        return ALL_ATTENTION_FUNCTIONS["kgen"](layer, q, k, v, mask, sliding_window=window)

    dense = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    return {
        "window=": lambda: kgen.attention(q, k, v, is_causal=True, enable_gqa=True, window=(window - 1, 0)),
        "a window through transformers": through_transformers,
        "a window as a boolean mask": lambda: kgen.attention(q, k, v, dense, enable_gqa=True),
    }


def steps(is_compiled: bool, documents: int = 4, length: int = 2048) -> dict[str, Run]:
    """Llama 3.2 1B, forward and backward."""
    config = LlamaConfig(**LLAMA_1B, **HEADS, tie_word_embeddings=True, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="kgen")
    if is_compiled:
        model.compile(dynamic=False)
    tokens, positions = torch.randint(config.vocab_size, (documents, length)), torch.arange(length).repeat(1, documents)

    def step(tokens: torch.Tensor, **marks: torch.Tensor) -> None:
        model(tokens, labels=tokens, **marks).loss.backward()
        model.zero_grad()

    return {
        "a step in rows": lambda: step(tokens),
        "the same step packed": lambda: step(tokens.view(1, -1), position_ids=positions),
    }


def report(runs: Mapping[str, Run], repeats: int) -> None:
    stopwatch = Stopwatch(torch.device("cuda"))
    stopwatch.sample(runs, 2)
    times = {name: median(samples) for name, samples in stopwatch.sample(runs, repeats).items()}
    for name, time in times.items():
        print(f"| {name} | {time / 1e3:.3f} ms | {time / next(iter(times.values())):.2f}x |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KGEN_CACHE"] = f"{folder}/records.db"
        kgen.enable()
        kgen.disable()  # the name "kgen" stays registered
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("cuda"):
            runs = windows(), steps("--compile" in sys.argv)
        report(runs[0], 40)
        report(runs[1], 10)
