"""Hugging Face models, on kgen's kernels."""

import json

import pytest
import torch
from helpers import DEVICE, ON_GPU, python
from small_models import small_batch, small_model, transformers

import kgen
from kgen.autotune import Operator
from kgen.runtime import compat

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Notes each run of an operator's plan. Nothing is tuned."""
    noted, finished = [], Operator._finished

    def noting(operator, plan, args):
        return finished(operator, lambda args: noted.append(operator.name) or plan(args), args)

    monkeypatch.setattr(compat, "deterministic", lambda: True)
    monkeypatch.setattr(Operator, "_finished", noting)
    yield noted
    kgen.disable()


def generated(model, batch, tokens, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    result = model.generate(**batch, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, **options)
    return result.sequences, torch.stack(result.logits)


def test_distilgpt2_gives_torchs_logits_and_tokens_for_a_left_padded_batch(launches):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["She poured herself a cup of", "The capital"], padding=True, return_tensors="pt").to(DEVICE)
    kgen.enable(force=True)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="kgen")
    tokens, logits = generated(model.to(DEVICE), batch, 3)
    assert launches.count("attention") == 3 * model.config.n_layer

    kgen.disable(), launches.clear(), model.set_attn_implementation("eager")
    wanted_tokens, wanted_logits = generated(model, batch, 3)
    assert not launches and not batch["attention_mask"][1, 0] and torch.equal(tokens, wanted_tokens)
    torch.testing.assert_close(logits, wanted_logits, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_grouped_heads_with_each_cache(cache, padded, launches):
    kgen.enable(only=["attention"])
    model, batch = small_model("llama", "kgen"), small_batch(padded)
    found = generated(model, batch, 3, cache_implementation=cache)
    assert launches == ["attention"] * 3
    model.set_attn_implementation("eager")
    torch.testing.assert_close(found, generated(model, batch, 3), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "family, changes",
    [
        ("gemma2", {"sliding_window": 3, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
    ids=["window and softcap", "sinks"],
)
def test_what_sdpa_leaves_out(family, changes, launches):
    kgen.enable(only=["attention"])
    model, batch = small_model(family, "kgen", **changes), small_batch(padded=True)
    with torch.no_grad():
        found = model(**batch).logits
        model.set_attn_implementation("eager")
        torch.testing.assert_close(found[:, 3:], model(**batch).logits[:, 3:], rtol=1e-4, atol=1e-4)
    assert launches == ["attention"]


def test_a_compiled_model_keeps_kgens_attention(launches):
    kgen.enable(only=["attention"])
    model, batch = small_model("llama", "kgen"), small_batch(padded=True)
    with torch.no_grad():
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(**batch, use_cache=False).logits
        assert launches == ["attention"]
        torch.testing.assert_close(found, model(**batch).logits)


@pytest.mark.skipif(ON_GPU, reason="on a GPU the models are full size, and take minutes")
def test_kgen_bench_runs_every_model():
    report = json.loads(python("-m", "kgen", "bench", "models", "--json").stdout)
    assert len(report["models"]) == 8 and not report["cases"]
    assert all(
        {"torch", "enable()", "forced"} <= set(case["milliseconds"]) and case["left"] for case in report["models"]
    )
    torch.testing.assert_close(*report["losses"].values(), rtol=0.01, atol=0)


def test_a_model_that_asks_for_sdpa_trains_along_torchs_loss_curve(launches):
    def losses():
        torch.manual_seed(1)
        model, ids = small_model("llama", "sdpa").train(), torch.randint(1, 64, (1, 9), device=DEVICE)
        optimiser, curve = torch.optim.AdamW(model.parameters(), 2e-3), []
        for _ in range(50 if ON_GPU else 4):
            (loss := model(ids, labels=ids).loss).backward()
            optimiser.step(), optimiser.zero_grad(), curve.append(loss.detach())
        return torch.stack(curve)

    wanted = losses()
    with kgen.enable(force=True):
        torch.testing.assert_close(losses(), wanted, rtol=2e-3, atol=0)
    assert wanted[-1] < 0.9 * wanted[0]
    assert {"attention", "attention.backward", "cross_entropy", "cross_entropy.backward"} <= set(launches)
