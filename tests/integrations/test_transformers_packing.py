"""Documents packed into one row give what each gives alone."""

import pytest
import torch
from helpers import DEVICE
from small_models import calls, small_model, transformers  # noqa: F401

DOCUMENTS = [[5, 9, 2, 7], [3], [8, 1, 4, 6, 2, 11, 30]]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def tensor(rows):
    return torch.tensor(rows, device=DEVICE)


def packed(**options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in DOCUMENTS])
    return {name: one.to(DEVICE) if torch.is_tensor(one) else one for name, one in batch.items() if name != "labels"}


def each_alone(model):
    model.set_attn_implementation("eager")
    return torch.cat([model(tensor([ids]))[0] for ids in DOCUMENTS], 1)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("extra", [None, "return_flash_attn_kwargs", "return_seq_idx", "attention_mask"])
def test_however_they_are_marked(extra, use_cache):
    model, batch = small_model("llama", "kgen"), packed(**{extra: True} if str(extra).startswith("return") else {})
    if extra == "attention_mask":
        batch[extra] = torch.ones_like(batch["input_ids"])
    torch.testing.assert_close(model(**batch, use_cache=use_cache)[0], each_alone(model), **CLOSE)


def test_offsets_are_enough():
    model = small_model("llama", "kgen")  # its rotary positions are relative, so they need not restart
    batch = packed(return_flash_attn_kwargs=True, return_position_ids=False)
    torch.testing.assert_close(model(**batch)[0], each_alone(model), **CLOSE)


@pytest.mark.parametrize(
    "family, changes",
    [("bert", {}), ("gpt2", {}), ("mistral", {"sliding_window": 3}), ("doge", {})],
    ids=["an encoder", "layers that get no positions", "a window", "a mask made from the mask"],
)
def test_in_other_models(family, changes):
    model = small_model(family, "kgen", transformers.AutoModel, **changes)
    torch.testing.assert_close(model.forward(**packed())[0], each_alone(model), **CLOSE)


@pytest.mark.parametrize("offsets", [False, True])
def test_in_a_layer_outside_any_model(offsets):
    states, attend = torch.randn(1, 2, 12, 16, device=DEVICE), transformers.AttentionInterface()["kgen"]
    marks = packed(return_flash_attn_kwargs=offsets, return_position_ids=not offsets)
    del marks["input_ids"]
    found = attend(torch.nn.Module(), states, states, states, None, is_causal=True, **marks)[0]
    parts = states.split([len(ids) for ids in DOCUMENTS], 2)
    wanted = [torch.nn.functional.scaled_dot_product_attention(one, one, one, is_causal=True) for one in parts]
    torch.testing.assert_close(found, torch.cat(wanted, 2).transpose(1, 2), **CLOSE)


def test_in_a_layer_taken_out_of_its_model():
    model, batch = small_model("llama", "kgen").model, packed()
    states, positions = model.embed_tokens(batch["input_ids"]), batch["position_ids"]
    found = model.layers[0](states, position_embeddings=model.rotary_emb(states, positions), position_ids=positions)
    torch.testing.assert_close(model.norm(found), each_alone(model), **CLOSE)


def test_a_model_whose_mask_cannot_keep_them_apart_is_refused():
    model = small_model("layoutlm", "kgen", transformers.AutoModel)
    with pytest.raises(ValueError, match=r"layoutlm .* does not keep packed documents apart"):
        model(**packed())


@pytest.mark.slow
def test_compiled():
    model = small_model("llama", "kgen")
    with torch.no_grad():
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(**packed(), use_cache=True)[0]
        torch.testing.assert_close(found, each_alone(model), **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_with_checkpointing(reentrant):
    model = small_model("llama", "kgen").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    weight = model.model.layers[0].self_attn.k_proj.weight
    model(**packed(return_flash_attn_kwargs=True))[0].square().mean().backward()
    found, weight.grad = weight.grad, None
    each_alone(model).square().mean().backward()
    torch.testing.assert_close(found, weight.grad, **CLOSE)


@pytest.mark.parametrize(
    "positions, kept",
    [
        ([1, 1, 1, 0, 1, 2, 3], [0, 0, 0, 1, 1, 1, 1]),
        ([0, 0, 0, 0, 1, 2, 3], [0, 0, 0, 1, 1, 1, 1]),
        ([0, 1, 2, 0, 0, 3, 4], [1, 1, 1, 0, 0, 1, 1]),
        ([0, 1, 2, 2, 2, 3, 9], [1] * 7),
    ],
    ids=["left padding", "left padding at 0", "padding in the middle", "repeats and jumps"],
)
def test_what_is_not_packing(positions, kept):
    model, kept = small_model("llama", "kgen"), tensor([kept])
    batch = {"input_ids": tensor(DOCUMENTS[2:]), "position_ids": tensor([positions]), "attention_mask": kept}
    found = model(**batch)[0][kept.bool()]
    model.set_attn_implementation("eager")
    torch.testing.assert_close(found, model(**batch)[0][kept.bool()], **CLOSE)


def test_a_callers_own_mask_is_not_narrowed():
    model, mask = small_model("llama", "kgen"), torch.full((1, 1, 12, 12), -1e30, device=DEVICE).triu(1)
    found = model(**packed(), attention_mask=mask)[0]
    model.set_attn_implementation("eager")
    torch.testing.assert_close(found, model(**packed(), attention_mask=mask)[0], **CLOSE)
