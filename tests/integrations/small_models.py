"""What the tests of attn_implementation="kgen" share."""

import pytest
import torch
from helpers import DEVICE

import kgen

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.3}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Registers "kgen", and notes the mask and `is_causal` of each call of `kgen.attention`."""
    noted, attention = [], kgen.attention

    def noting(query, key, value, mask, dropout, is_causal, *args, **kwargs):
        noted.append((mask, is_causal))
        return attention(query, key, value, mask, dropout, is_causal, *args, **kwargs)

    monkeypatch.setattr(kgen, "attention", noting)
    kgen.enable(only=["attention"]), kgen.disable()
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that nothing is tuned
    yield noted
    torch.use_deterministic_algorithms(False)


def needs(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")


def small_batch(padded):
    ids = torch.randint(1, 64, (2, 7), device=DEVICE)
    ids[0, : 3 * padded] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def small_model(family, implementation, kind=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(family, **SMALL | changes)
    return kind.from_config(config, attn_implementation=implementation).to(DEVICE).eval()
