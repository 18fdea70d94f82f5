"""`kgen.patch` on the kernels: what it replaces, what it leaves, and that it touches only its own model."""

import copy
import importlib.util
import io
import linecache
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, needs_gpu
from small_models import SMALL, calls, small_batch, small_model, transformers  # noqa: F401
from torch import nn

import kgen
from kgen.autotune import Operator

PARTS = {"norm", "activation", "rotary", "attention", "head"}
OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"sliding_window": 4},
    "phi": {},
    "phi3": {"eos_token_id": 1, "partial_rotary_factor": 0.5},
    "cohere": {"eos_token_id": 1},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "glm4": {"eos_token_id": 1},
}


def pair(family="llama", **changes):
    """A model, and a patched copy. No norm's weight is left at 1."""
    model = small_model(family, "eager", **OPTIONS.get(family, {}) | changes).train()
    for weight in model.parameters():
        if weight.ndim == 1:
            nn.init.normal_(weight, 0.5, 0.3)
    patched = copy.deepcopy(model)
    return model, patched, kgen.patch(patched)


def step(model, batch, **options):
    model.zero_grad()
    output = model(**batch, labels=batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100), **options)
    output[0].backward()
    return output


def assert_same_step(model, patched, batch=None, tolerance=2e-4, **options):
    batch = batch or small_batch(padded=False)
    wanted, found = step(model, batch, **options), step(patched, batch, **options)
    assert found[0].dtype == wanted[0].dtype and abs(found[0] / wanted[0] - 1) < tolerance
    largest = max(one.grad.norm() for one in model.parameters() if one.requires_grad)
    for (name, theirs), ours in zip(model.named_parameters(), patched.parameters(), strict=True):
        if theirs.requires_grad:
            assert (ours.grad - theirs.grad).norm() < tolerance * max(theirs.grad.norm(), largest / 100), name
    return found


def left(findings):
    return {one.name: one.reason for one in findings if not one.replaced}


@pytest.fixture
def operators(monkeypatch):
    """How often each of kgen's operators is planned or looked up."""
    seen, prepared = Counter(), Operator.prepared

    def noting(self, *args, **kwargs):
        seen[self.name] += 1
        return prepared(self, *args, **kwargs)

    monkeypatch.setattr(Operator, "prepared", noting)
    return seen


@pytest.mark.parametrize("family", OPTIONS)
def test_a_family_gets_every_replacement(family):
    model, patched, findings = pair(family)
    assert not left(findings) and {one.part for one in findings} == PARTS
    assert assert_same_step(model, patched).logits is None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(patched, small_batch(padded=False))
    nodes = {event.name for event in profile.events() if event.name.endswith("Backward0")}
    assert not nodes & {f"{one}Backward0" for one in ("Rsqrt", "NativeLayerNorm", "Silu", "Gelu", "Neg", "LogSoftmax")}


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_positions_that_the_model_counts_are_not_read_back(family):
    def searches(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(small_batch(padded=False)["input_ids"], use_cache=False)
        return any(event.name == "aten::diff" for event in profile.events())

    model, patched, _ = pair(family)
    assert searches(model) and not searches(patched)


@pytest.mark.parametrize(
    "change", [lambda x: x[None].remainder_(4), lambda x: x[None, ::2], lambda x: x.view(2, 4).T, lambda x: x[None] % 4]
)
def test_counted_positions_that_were_changed_are_searched(change):
    from kgen.integrations.patching.positions import _counted

    pair()
    find = transformers.masking_utils.find_packed_sequence_indices
    assert torch.equal(find(change(_counted(torch.arange(8), 0))), find.__wrapped__(change(torch.arange(8))))


@needs_gpu
def test_a_training_step_never_waits_for_the_gpu():
    model, ids = pair("qwen3")[1], small_batch(padded=False)["input_ids"]
    step(model, {"input_ids": ids}, use_cache=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(model, {"input_ids": ids}, use_cache=False).loss
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("family, part", [("gpt2", "attention"), ("llama4_text", "head")])
def test_a_part_is_found_where_a_model_names_its_children_otherwise(family, part):
    found = [one for one in kgen.patch(small_model(family, "eager"), only=part) if one.part == part]
    assert found and all(one.replaced for one in found)


def test_the_residual_joins_its_norm(operators):
    step(pair("gemma3_text")[1], small_batch(padded=False))
    assert {"fuse.patch_Gemma3RMSNorm_Add_Gemma3RMSNorm", "fuse.patch_GELUTanh_Mult"} <= set(operators)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_weights_are_as_accurate_as_in_torch(dtype):
    exact, patched, _ = pair("qwen3")
    batch, plain = small_batch(padded=False), copy.deepcopy(exact.to(dtype).float()).to(dtype)
    for model in exact, plain, patched.to(dtype):
        assert step(model, batch).loss.dtype == torch.float32
    wanted, theirs, ours = (torch.cat([one.grad.flatten() for one in m.parameters()]) for m in (exact, plain, patched))
    assert (ours - wanted).norm() < 1.5 * (theirs - wanted).norm() < 0.3 * wanted.norm()


def test_autocast_with_a_gradient_scaler():
    model, patched, _ = pair(initializer_range=0.1)
    batch = small_batch(padded=False)
    for one in model, patched:
        with torch.autocast(torch.device(DEVICE).type, torch.float16):
            output = one(**batch, labels=batch["input_ids"])
        torch.amp.GradScaler(torch.device(DEVICE).type, init_scale=1024).scale(output.loss).backward()
    assert output.logits is None
    for theirs, ours in zip(model.parameters(), patched.parameters(), strict=True):
        assert ours.grad.dtype == torch.float32 and (ours.grad - theirs.grad).norm() < 0.01 * theirs.grad.norm()


@pytest.mark.parametrize(
    "options",
    [{"num_items_in_batch": 5}, {"num_items_in_batch": torch.tensor(31)}, {"return_dict": False}, {"ignore_index": 7}],
    ids=str,
)
def test_the_models_own_loss_options(options):
    batch = {"input_ids": torch.tensor([[3, 7, 9, 7, 1, 2]], device=DEVICE)}
    options |= {"shift_labels": batch["input_ids"].flip(1)} if "ignore_index" in options else {}
    output = assert_same_step(*pair()[:2], batch, use_cache=False, **options)
    assert all(one is None for one in output[1:])


def test_padding_and_packed_documents():
    model, patched, _ = pair()
    ids = torch.tensor([[3, 5, 9, 7, 0, 0], [4, 4, 8, 1, 2, 6]], device=DEVICE)
    assert_same_step(model, patched, {"input_ids": ids, "attention_mask": ids > 0})
    positions = torch.tensor([[0, 1, 2, 3, 0, 1]], device=DEVICE)
    assert_same_step(model, patched, {"input_ids": ids[1:], "position_ids": positions}, use_cache=False)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    model, patched, _ = pair("qwen3")
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_step(model, patched)


def test_the_logits_are_made_without_labels_in_evaluation_and_on_request():
    model, patched, _ = pair("gemma2")
    ids = small_batch(padded=False)["input_ids"]
    found = [patched(ids).logits, patched.eval()(ids, labels=ids).logits]
    kgen.patch(patched.train(), only=PARTS - {"head"})
    for logits in *found, patched(ids, labels=ids).logits:
        assert type(logits) is torch.Tensor
        torch.testing.assert_close(logits, model(ids).logits, rtol=1e-4, atol=1e-4)


def smoothed(logits, labels, vocab_size, **_):
    weight = torch.linspace(0.5, 2, vocab_size, device=DEVICE)
    shifted = (logits[..., :-1, :].contiguous() * 0.5).view(-1, vocab_size)
    return nn.CrossEntropyLoss(weight, label_smoothing=0.1)(shifted, labels[:, 1:].reshape(-1))


def with_z_loss(logits, labels, vocab_size, **_):
    return smoothed(logits, labels, vocab_size) + logits.logsumexp(-1).square().mean()


def of_some_classes(logits, labels, vocab_size, **_):
    return nn.functional.cross_entropy(logits[:, :, :40, ...].reshape(-1, 40), labels.view(-1) % 40)


def edited_in_place(logits, labels, vocab_size, **_):
    view, copied = logits.view(-1, vocab_size), logits * 2
    logits[..., 0] = -50
    return sum(nn.functional.cross_entropy(one, labels.view(-1)) for one in (view, copied.view(-1, vocab_size)))


@pytest.mark.parametrize(
    "loss, needs_logits", [(smoothed, False), (with_z_loss, True), (of_some_classes, True), (edited_in_place, True)]
)
def test_a_loss_function_that_is_set_later(loss, needs_logits):
    model, patched, _ = pair()
    model.loss_function = patched.loss_function = loss
    assert (assert_same_step(model, patched).logits is not None) == needs_logits


def test_a_custom_autograd_loss_is_an_error_and_not_a_lost_gradient():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: logits.sum())
        backward = staticmethod(lambda ctx, grad: grad.expand(2, 7, 64))

    patched = pair()[1]
    patched.loss_function = lambda logits, **_: Total.apply(logits)
    with pytest.raises(RuntimeError, match="needs real logits"):
        step(patched, small_batch(padded=False))


def test_settings_hooks_and_children_that_change_later():
    model, patched, _ = pair("gemma2")
    assert_same_step(model, patched)
    for one in model, patched:
        layer, one.config.final_logit_softcapping = one.model.layers[0], 0.7
        layer.input_layernorm.eps, layer.mlp.act_fn = 0.5, nn.Softmax(1)
        layer.post_attention_layernorm.register_forward_hook(lambda module, args, out: out * 3)
        layer.pre_feedforward_layernorm.forward = torch.cos
        layer.pre_feedforward_layernorm.weight.requires_grad_(False)
    assert assert_same_step(model, patched).logits is None
    for one in model, patched:
        one.lm_head.register_forward_hook(lambda module, args, out: out + out.roll(1, -1))
    with pytest.warns(RuntimeWarning, match="the head has hooks"):
        assert_same_step(model, patched)


EDITS = {
    "norm": ("variance = hidden_states.pow(2)", "variance = hidden_states.cumsum(-1).pow(2)", "cumsum"),
    "rotary": ("return torch.cat((-x2, x1), dim=-1)", "return torch.cat((-x2, x1 * 2), -1)", "rotations"),
    "attention": (
        "    if attention_mask is not None:\n",
        "    attn_weights = attn_weights.tanh()\n\\0",
        '"eager"',
    ),
    "rotary, for long inputs": ("    return q_embed, k", "    q_embed[:, :, 99:] *= 2\n\\0", "`99`"),
    "attention, of the top keys": ("    if attention_mask is not None:\n", "    assert torch.topk\n\\0", "`topk`"),
    "norm, with a counter": ("        input_dtype =", "        self.variance_epsilon *= 1.0001\n\\0", "its attributes"),
    "head": ("        loss = None\n", "        logits = logits.clamp(max=30)\n\\0", "needs the logits"),
}


def edited_llama(tmp_path, monkeypatch, old, new):
    from transformers.models.llama import modeling_llama

    source = Path(modeling_llama.__file__).read_text()
    assert old in source
    (path := tmp_path / "modeling_edited.py").write_text(source.replace(old, new.replace("\\0", old), 1))
    spec = importlib.util.spec_from_file_location("transformers.models.llama.modeling_edited", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    config = transformers.LlamaConfig(**SMALL, attn_implementation="eager")
    return module.LlamaForCausalLM(config).to(DEVICE), path


@pytest.mark.parametrize("part", EDITS)
def test_an_edited_part_stays_as_it_was(part, tmp_path, monkeypatch):
    model, _ = edited_llama(tmp_path, monkeypatch, *EDITS[part][:2])
    findings = kgen.patch(patched := copy.deepcopy(model))
    assert {one.part for one in findings if not one.replaced} == {part.partition(",")[0]}
    assert all(EDITS[part][2] in reason for reason in left(findings).values())
    assert f"{part.partition(',')[0]}: left " in str(findings)
    assert_same_step(model, patched)


def test_an_edit_that_can_be_fused_is_followed(tmp_path, monkeypatch):
    old = "hidden_states = residual + hidden_states\n"
    model, _ = edited_llama(tmp_path, monkeypatch, old, "hidden_states = residual * 0.5 - hidden_states / 3\n")
    findings = kgen.patch(patched := copy.deepcopy(model))
    assert not left(findings)
    assert_same_step(model, patched)


def test_a_file_that_changed_since_its_import_is_not_trusted(tmp_path, monkeypatch):
    model, path = edited_llama(tmp_path, monkeypatch, "import torch\n", "\\0")
    path.write_text(path.read_text().replace("* self.up_proj(x)", "+ self.up_proj(x)"))
    linecache.clearcache()
    findings = kgen.patch(patched := copy.deepcopy(model))
    assert "has changed" in left(findings)["LlamaMLP.act_fn"]
    assert_same_step(model, patched)


def test_attention_that_drops_a_softcap_is_left():
    model = small_model("gemma2", "eager", attn_logit_softcapping=50.0)
    model.config._attn_implementation = "sdpa"
    assert "sdpa" in left(kgen.patch(model))["Gemma2Attention"] and model.config._attn_implementation == "sdpa"


def test_other_models_the_state_and_the_random_numbers_are_unchanged():
    config = transformers.LlamaConfig(**SMALL)
    model, other = (transformers.LlamaForCausalLM(config).to(DEVICE) for _ in range(2))
    kinds, state, text, random = [*map(type, model.modules())], model.state_dict(), repr(model), torch.get_rng_state()
    with torch.inference_mode():
        assert not left(kgen.patch(model))
    assert torch.equal(random, torch.get_rng_state()) and repr(model) == text
    assert [(name, one.data_ptr()) for name, one in model.state_dict().items()] == [
        (name, one.data_ptr()) for name, one in state.items()
    ]
    assert [*map(type, other.modules())] == kinds and other.config._attn_implementation == "sdpa"
    assert model.model.layers[0].self_attn.config is model.config and model.config._attn_implementation == "kgen"
    assert kgen.patch(model) == kgen.patch(model)
    kgen.unpatch(model)
    assert [*map(type, model.modules())] == kinds and model.config._attn_implementation == "sdpa"
    assert step(model, small_batch(padded=False)).logits is not None


def test_a_model_with_no_weights_yet():
    with torch.device("meta"):
        assert not left(kgen.patch(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64)).bfloat16()))


def test_copies_pickles_and_saved_models(tmp_path):
    model, patched, _ = pair()
    torch.save(patched, file := io.BytesIO())
    patched.save_pretrained(tmp_path / "saved")
    copies = copy.deepcopy(patched), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(patched.model.norm.weight)
    for one in copies:
        assert assert_same_step(model, one).logits is None
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(DEVICE).train()
    assert type(loaded) is type(model) and loaded.config.architectures == ["LlamaForCausalLM"]
    assert assert_same_step(model, loaded).logits is not None


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model, patched, _ = pair("qwen3")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= small_batch(padded=True) | {"cache_implementation": cache, "disable_compile": True}
    wanted, found = (torch.stack(one.eval().generate(**options).logits) for one in (model, patched))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_hidden_states_are_still_recorded():
    model, patched, _ = pair()
    wanted, found = (
        one(torch.tensor([[4, 2, 9]], device=DEVICE), output_hidden_states=True) for one in (model, patched)
    )
    torch.testing.assert_close(found.hidden_states, wanted.hidden_states, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_under_torch_compile(whole):
    model, patched, _ = pair()
    (patched if whole else patched.model.layers[0]).compile(backend="aot_eager", fullgraph=True)
    assert (assert_same_step(model, patched, use_cache=False).logits is not None) == whole


def test_float64_goes_to_torch():
    model, patched, _ = pair()
    with pytest.warns(Warning):
        assert_same_step(model.double(), patched.double(), tolerance=1e-6)


def test_outputs_keep_their_places():
    output = step(pair()[1], small_batch(padded=False), return_dict=False, use_cache=True)
    assert len(output) == 3 and output[1] is None


def test_a_method_that_the_class_gets_later(monkeypatch):
    model, patched, _ = pair()
    monkeypatch.setattr(
        type(model.model.layers[0].mlp), "forward", lambda self, x: self.down_proj(self.gate_proj(x) + self.up_proj(x))
    )
    assert_same_step(model, patched)


def test_the_class_of_a_patched_model_builds_a_plain_one():
    model, patched, _ = pair()
    assert type(type(patched)(model.config)) is type(model)


def test_the_comparison_leaves_a_models_statistics_alone(tmp_path, monkeypatch):
    old = "        return CausalLMOutputWithPast("
    model, _ = edited_llama(tmp_path, monkeypatch, old, "        self.seen.append(self.total.add_(1))\n\\0")
    model.seen, model.total = [], torch.tensor(0)
    assert not left(kgen.patch(model)) and not model.seen and not model.total


def test_a_config_that_asks_for_attention_weights_keeps_them():
    model, patched, findings = pair(output_attentions=True)
    assert [*left(findings)] == ["LlamaAttention"] and len(assert_same_step(model, patched).attentions) == 1


@pytest.mark.filterwarnings("ignore:kgen's attention does not take")
def test_under_torch_func():
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, ids, {"labels": ids}).loss

        return torch.func.grad(loss)(dict(model.named_parameters()))

    ids, (model, patched, _) = small_batch(padded=False)["input_ids"], pair("mistral")
    torch.testing.assert_close(gradients(patched), gradients(model), rtol=1e-3, atol=1e-3)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"transformers model.*not a Linear"):
        kgen.patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"only.*'rope'"):
        kgen.patch(small_model("llama", "eager"), only=["rope"])


@pytest.mark.parametrize("only", ["head", ["rotary", "norm"], []], ids=str)
def test_only_some_parts(only):
    model, parts = small_model("llama", "eager").train(), {only} if only == "head" else {*only}
    findings = kgen.patch(patched := copy.deepcopy(model), only)
    assert {one.part for one in findings} == parts
    assert (assert_same_step(model, patched).logits is None) == ("head" in parts)
    assert patched.config._attn_implementation == "eager"
