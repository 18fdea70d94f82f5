"""One model for each way of using transformers' attention interface. tools/transformers_sweep runs them all."""

import pytest
import torch
from helpers import DEVICE
from small_models import calls, needs, small_batch, small_model, transformers  # noqa: F401

import kgen
from tools.transformers_sweep import cases, comparison, configs, models

pytestmark = pytest.mark.slow


def tiny(model_type, implementation):
    needs(model_type)
    return models.build(models.classes(model_type)[0], next(configs.configs(model_type))(), implementation).to(DEVICE)


@pytest.mark.parametrize(
    "model_type, case",
    [
        pytest.param("nllb-moe", "unpadded", id="a decoder that says it is not causal"),
        pytest.param("splinter", "unpadded", id="an encoder that does not say"),
        pytest.param("aimv2_text_model", "unpadded", id="a layer that contradicts its mask"),
        pytest.param("bridgetower", "unpadded", id="an encoder that says it is causal"),
        pytest.param("phi4_multimodal_vision", "unpadded", id="the same, though it supports sdpa"),
        pytest.param("bigbird_pegasus", "padded", id="a layer that adds the mask itself"),
        pytest.param("doge", "unpadded", id="a mask made from the mask"),
        pytest.param("deepseek_v4", "unpadded", id="a mask that is extended"),
        pytest.param("deepseek_v32", "padded", id="indices"),
        pytest.param("inkling2", "padded", id="a sink for each query"),
        pytest.param("t5", "padded", id="a bias and cross-attention"),
        pytest.param("gemma4_text", "unpadded, logits_to_keep", id="fewer queries than keys"),
        pytest.param("gemma4_text", "unpadded, static cache", id="fewer queries than a static cache has keys"),
        pytest.param("qwen2_vl", "padded", id="an image, and positions on several axes"),
    ],
)
@torch.no_grad()
def test_a_model_matches_eager(model_type, case, calls):  # noqa: F811
    needs(model_type)
    subject = comparison.Subject(model_type)
    eager, model = subject.model.to(DEVICE), models.build(subject.kind, subject.config, "kgen").to(DEVICE)
    batch = {name: value.to(DEVICE) for name, value in subject.inputs.items()}
    run = cases.cases(eager, batch)[case]
    assert comparison.outcome(lambda: run(model), run(eager)) == "matched"
    assert calls


@pytest.mark.parametrize("model_type", ["sam", "gpt_neo", "git", "bloom"])
def test_a_model_with_its_own_attention_is_refused(model_type):
    with pytest.raises(ValueError, match=f'^{model_type}.* has its own attention.*attn_implementation="kgen"'):
        tiny(model_type, "kgen")(**small_batch(padded=False))


def test_sparse_blocks_are_refused():
    with pytest.raises(ValueError, match=r"minimax_m3.* passes `block_indices`"):
        tiny("minimax_m3_vl_text", "kgen")(**small_batch(padded=False))


def test_an_unknown_argument_is_refused_unless_it_is_none():
    model, batch = small_model("llama", "kgen"), small_batch(padded=False)
    with pytest.raises(ValueError, match=r"llama \(LlamaAttention\) passes `temperature`"):
        model(**batch, temperature=2.0)
    harmless = {"temperature": None, "token_type_ids": batch["attention_mask"], "num_items_in_batch": 3}
    assert torch.equal(model(**batch, **harmless).logits, model(**batch).logits)


class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"


class OwnModel(transformers.PreTrainedModel):
    """As a user may write it: it declares nothing, and has no `is_causal`."""

    config_class = OwnConfig

    def forward(self, states, masked=True, queries=None, **options):
        mask = transformers.masking_utils.create_causal_mask(self.config, states, None, None) if masked else None
        attend = transformers.AttentionInterface()[self.config._attn_implementation]
        return attend(self, states[:, None, :queries], states[:, None], states[:, None], mask, **options)[0][:, :, 0]


@pytest.mark.parametrize("masked", [False, True])
def test_a_users_model_is_causal_if_its_mask_is(masked, calls):  # noqa: F811
    states = torch.randn(2, 5, 16, device=DEVICE)
    found = OwnModel(OwnConfig(attn_implementation="kgen"))(states, masked)
    wanted = torch.nn.functional.scaled_dot_product_attention(states, states, states, is_causal=masked)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert calls == [(None, masked)]


def test_causal_queries_that_could_line_up_in_two_ways_are_refused():
    model = OwnModel(OwnConfig(attn_implementation="kgen"))
    with pytest.raises(ValueError, match=r"own .* 2 causal queries for 5 keys"):
        model(torch.randn(2, 5, 16, device=DEVICE), masked=False, queries=2, is_causal=True)


def test_the_sweep_notices_a_wrong_mask(monkeypatch):
    def without_a_mask(query, key, value, *args, **kwargs):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True), None

    monkeypatch.setattr(kgen, "attention", without_a_mask)
    result = comparison.judge(comparison.Subject("llama"))
    assert result["verdict"] == "wrong" and len(result["cases"]) == 8
    assert all(text.startswith("wrong by") for text in result["cases"].values())
