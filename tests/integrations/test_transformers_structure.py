"""Windows, padding, static caches, packed batches and continuous batching reach kgen with no mask of length squared."""

import functools
import inspect
import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, ON_GPU
from small_models import calls, small_model, transformers  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

import kgen
from kgen.integrations.huggingface import masks
from kgen.integrations.huggingface.lazy_mask import LazyMask
from kgen.integrations.huggingface.structure import Structure
from kgen.ops.attention.op import attention

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
LENGTH = 11
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "num_hidden_layers": 2, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, **EXPERTS},
    "bert": {"attention_probs_dropout_prob": 0.0},
    "modernbert": {"local_attention": 4, "num_hidden_layers": 2, "head_dim": 8},
}


@pytest.fixture
def sent(calls, monkeypatch):  # noqa: F811
    """The options of each call of kgen. Building a dense mask, or sending one, fails the test."""
    noted, attention, varlen_attention = [], kgen.attention, kgen.varlen_attention

    def by_rows(query, key, value, mask, *args, **options):
        assert mask is None or mask.shape[1:3] == (1, 1)
        noted.append({"packed": False, "mask": mask, **options})
        return attention(query, key, value, mask, *args, **options)

    def packed(*args, **options):
        noted.append({"packed": True, **options})
        return varlen_attention(*args, **options)

    def fail(*args, **kwargs):
        raise AssertionError("a dense mask was built")

    monkeypatch.setattr(kgen, "attention", by_rows)
    monkeypatch.setattr(kgen, "varlen_attention", packed)
    monkeypatch.setattr(masks, "_dense", fail)
    monkeypatch.setattr(Structure, "seen", fail)
    monkeypatch.setattr("transformers.generation.continuous_batching.input_outputs.build_attention_mask", fail)
    torch.compiler.reset()
    return noted


def pair(family, kind=transformers.AutoModel, **changes):
    model, eager = (small_model(family, name, kind, **MODELS[family] | changes) for name in ("kgen", "eager"))
    eager.load_state_dict(model.state_dict())
    return model, eager


def rows(padding=None):
    ids = torch.randint(3, 64, (2, LENGTH), device=DEVICE)
    ids[0, {None: slice(0), "left": slice(3), "right": slice(8, None), "middle": slice(4, 6)}[padding]] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def packed_rows(*lengths):
    positions = torch.stack([torch.cat([torch.arange(count) for count in row]) for row in lengths]).to(DEVICE)
    return {"input_ids": torch.randint(3, 64, positions.shape, device=DEVICE), "position_ids": positions}


def each_alone(eager, ids, lengths):
    return torch.cat([eager(part[None])[0][0] for part in ids.flatten().split(lengths)])


def generated(model, batch, **options):
    options = {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True} | options
    return torch.stack(model.generate(**batch, max_new_tokens=3, min_new_tokens=3, do_sample=False, **options).logits)


@pytest.mark.parametrize(
    "family, padding, windows",
    [
        ("mistral", None, [(3, 0)]),
        ("mistral", "middle", [(3, 0)]),
        ("llama", "left", [None]),
        ("gemma2", "right", [(3, 0), None]),
        ("gpt_oss", "left", [(3, 0)]),
        ("bert", "right", [None]),
        ("modernbert", "right", [None, (2, 2)]),
    ],
)
def test_windows_and_padding(family, padding, windows, sent):
    def outputs(model):
        states = model(**batch)[0][batch["attention_mask"].bool()]
        weights = [one for name, one in model.named_parameters() if "sinks" in name]
        return states, torch.autograd.grad(states[:, 0].sum(), [model.get_input_embeddings().weight, *weights])

    batch = rows(padding)
    torch.testing.assert_close(*map(outputs, pair(family)), rtol=1e-3, atol=1e-3)
    assert [call["window"] for call in sent] == windows
    assert all((call["mask"] is None) == (padding is None) for call in sent)
    assert (sent[0]["sinks"] is not None) == (family == "gpt_oss")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family, padding, window", [("gemma2", "left", 4), ("gemma2", None, 12), ("llama", None, 0)])
def test_generating(family, padding, window, cache, sent):
    model, eager = pair(family, transformers.AutoModelForCausalLM, **{"sliding_window": window} if window else {})
    batch = rows(padding)
    torch.testing.assert_close(generated(model, batch, cache_implementation=cache), generated(eager, batch), **CLOSE)
    assert (sent[-1]["kv_lengths"] is not None) == (cache == "static")


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_prompt_in_pieces(static, sent):
    (model, eager), batch = pair("gemma2", sliding_window=6), rows("left")
    cache = transformers.StaticCache(model.config, 16) if static else transformers.DynamicCache(config=model.config)
    ids, kept = batch.values()
    found = [model(ids[:, a:b], kept[:, :b], past_key_values=cache)[0] for a, b in [(0, 2), (2, 5), (5, 8), (8, 11)]]
    torch.testing.assert_close(torch.cat(found, 1)[:, 3:], eager(**batch)[0][:, 3:], **CLOSE)
    assert sent[-1]["causal_align"] == "bottom_right"


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True], ids=["generate makes the mask", "the graph makes the mask"])
@torch.no_grad()
def test_one_graph_serves_every_step_on_a_static_cache(inside, sent, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    (model, eager), batch, graphs = pair("llama", transformers.AutoModelForCausalLM), rows("left"), []
    monkeypatch.setattr(kgen, "attention", attention)  # Dynamo would compile again whenever the notes grew
    if inside:
        ids, cache = batch["input_ids"], transformers.StaticCache(model.config, 16)
        model(ids[:, :8], past_key_values=cache)
        step = torch.compile(model, backend=backend, fullgraph=True)
        found = torch.cat([step(one.clone(), past_key_values=cache).logits for one in ids[:, 8:].split(1, 1)], 1)
        torch.testing.assert_close(found, eager(ids).logits[:, 8:], **CLOSE)
    else:
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
        model.get_compiled_call = lambda _: torch.compile(model.__call__, backend=backend, fullgraph=True)
        found = generated(model, batch, cache_implementation="static", disable_compile=False, compile_config=config)
        torch.testing.assert_close(found, generated(eager, batch), **CLOSE)
    assert len(graphs) == 1


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@torch.no_grad()
def test_a_cuda_graph_follows_a_static_cache(sent):
    (model, eager), ids = pair("llama"), rows()["input_ids"]
    cache, token = transformers.StaticCache(model.config, 16), ids[:, 8:9].clone()
    model(ids[:, :7], past_key_values=cache), model(ids[:, 7:8], past_key_values=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = model(token, past_key_values=cache)[0]
    for place in range(8, LENGTH):
        token.copy_(ids[:, place, None]), graph.replay()
        torch.testing.assert_close(found[:, 0], eager(ids)[0][:, place], **CLOSE)


@pytest.mark.parametrize(
    "family, use_cache",
    [("llama", False), ("gemma2", False), ("mistral", True), ("gpt_oss", False), ("bert", None), ("modernbert", None)],
)
@torch.no_grad()
def test_packed_rows(family, use_cache, sent):
    (model, eager), batch = pair(family), packed_rows([7, 1, 3], [2, 9])
    found = model(**batch, use_cache=use_cache)[0].flatten(0, 1)
    torch.testing.assert_close(found, each_alone(eager, batch["input_ids"], [7, 1, 3, 2, 9]), **CLOSE)
    assert sent and all(call["packed"] for call in sent)


@pytest.mark.parametrize("marks", ["return_position_ids", "return_flash_attn_kwargs", "return_seq_idx"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_training_on_a_collators_batch(marks, reentrant, sent):
    (model, eager), ids = pair("mistral"), rows()["input_ids"][0]
    collate = transformers.DataCollatorWithFlattening(**{"return_position_ids": False} | {marks: True})
    batch = collate([{"input_ids": part.tolist()} for part in ids.split([7, 4])])
    batch = {name: one.to(DEVICE) if torch.is_tensor(one) else one for name, one in batch.items() if name != "labels"}
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**batch)[0][..., 0].sum().backward(), each_alone(eager, ids, [7, 4])[:, 0].sum().backward()
    torch.testing.assert_close(model.embed_tokens.weight.grad, eager.embed_tokens.weight.grad, rtol=1e-3, atol=1e-3)
    assert [call["packed"] for call in sent] == [True, True]


@pytest.mark.parametrize("family", ["llama", "bert"])
@torch.no_grad()
def test_packed_rows_that_end_in_padding(family, sent):
    (model, eager), batch, kept = pair(family), packed_rows([5, 6], [2, 9]), rows("right")["attention_mask"]
    found = model(**batch, attention_mask=kept)[0][kept.bool()]
    torch.testing.assert_close(found, each_alone(eager, batch["input_ids"][kept.bool()], [5, 3, 2, 9]), **CLOSE)
    assert sent[0]["packed"]


@torch.no_grad()
def test_padding_inside_a_document_keeps_the_dense_mask(calls):  # noqa: F811
    (model, eager), batch, kept = pair("llama"), packed_rows([8, 3]), rows("middle")["attention_mask"][:1]
    found = model(**batch, attention_mask=kept)[0]
    torch.testing.assert_close(found[:, 6:8], eager(batch["input_ids"][:, :8], kept[:, :8])[0][:, 6:], **CLOSE)
    assert calls[0][0].shape[2:] == (LENGTH, LENGTH)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["each layer", "the whole model"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_compiled_training(packed, whole, sent):
    (model, eager), batch = pair("mistral"), packed_rows([7, 4], [2, 9]) if packed else rows("right")
    (model if whole else model.layers[0]).compile(backend="aot_eager", fullgraph=True)
    found = model(**batch, use_cache=False)[0].flatten(0, 1)
    wanted = each_alone(eager, batch["input_ids"], [7, 4, 2, 9]) if packed else eager(**batch)[0].flatten(0, 1)
    kept = batch["input_ids"].flatten() > 0
    found[kept, 0].sum().backward(), wanted[kept, 0].sum().backward()
    torch.testing.assert_close(found[kept], wanted[kept], **CLOSE)
    torch.testing.assert_close(model.embed_tokens.weight.grad, eager.embed_tokens.weight.grad, rtol=1e-3, atol=1e-3)
    assert [(call["packed"], call["window"]) for call in sent] == [(packed, (3, 0))]


@pytest.mark.parametrize("batch", [lambda: rows("left"), lambda: packed_rows([7, 4])], ids=["padded", "packed"])
@torch.no_grad()
def test_more_layers_wait_for_the_device_no_more_often(batch, sent, monkeypatch):
    class Waits(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return function(*args, **kwargs or {})

    def waits(layers):
        model = small_model("mistral", "kgen", sliding_window=4, num_hidden_layers=layers)
        with Waits() as mode:
            model(**batch(), use_cache=False)
        return mode.count

    monkeypatch.setattr(kgen, "attention", lambda query, *args, **kwargs: (query, None))
    monkeypatch.setattr(kgen, "varlen_attention", lambda query, *args, **kwargs: query)
    assert 0 < waits(1) == waits(3)


@pytest.mark.parametrize("is_boolean", [True, False])
@pytest.mark.parametrize("how", ["directly", "through a view", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_layer_may_edit_its_mask(how, is_boolean, monkeypatch):
    monkeypatch.setattr("kgen.integrations.huggingface.models.takes_boolean_masks", lambda kind: is_boolean)

    def hide_a_key(layer, args, kwargs):
        mask = kwargs["attention_mask"][..., :8] if how == "through a view" else kwargs["attention_mask"]
        mask[:, :, 6:, 5] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min

    (model, eager), batch = pair("mistral"), rows("left")
    for one in model, eager:
        one.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    torch.testing.assert_close(model(**batch, use_cache=False)[0][:, 3:], eager(**batch)[0][:, 3:], **CLOSE)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_later_layer_may_read_the_mask_of_a_checkpointed_one(compiled, calls, monkeypatch):  # noqa: F811
    def read(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        mask = mask if compiled else mask[:, :, 1:]
        seen = mask.clone() if mask.dtype == torch.bool else mask == 0
        return args, kwargs | {"hidden_states": kwargs["hidden_states"] * seen.float().mean()}

    models, batch = pair("mistral", num_hidden_layers=2), rows("right")
    for model in models:
        model.layers[1].self_attn.register_forward_pre_hook(read, with_kwargs=True)
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    if compiled:
        monkeypatch.setattr(kgen, "attention", attention)  # a checkpointed part of a graph can take no notes
        layer = type(models[0].layers[0].self_attn)  # nor can it run the wrapper that the `kernels` package adds
        monkeypatch.setattr(layer, "forward", inspect.unwrap(layer.forward))
        models[0].compile(backend="aot_eager", fullgraph=True)
    for model in models:
        model(**batch, use_cache=False)[0][..., 0].sum().backward()
    torch.testing.assert_close(*(model.embed_tokens.weight.grad for model in models), rtol=1e-3, atol=1e-3)
    assert compiled or [mask.shape for mask, _ in calls] == [(2, 1, 1, LENGTH)] * 4


def test_a_packed_batch_has_no_second_derivative():
    model = small_model("llama", "kgen", transformers.AutoModel)
    loss = model(**packed_rows([7, 4]))[0][..., 0].sum()
    with pytest.raises((RuntimeError, NotImplementedError), match="varlen_attention"):
        torch.autograd.grad(loss, model.embed_tokens.weight, create_graph=True)[0].square().sum().backward()


@pytest.mark.parametrize("kind", ["causal", "bidirectional"])
@pytest.mark.parametrize("window", [None, 1, 3, 20])
def test_a_mask_reads_as_transformers_would_build_it(kind, window):
    name = f"{kind}_mask_function"
    function = getattr(masking_utils, f"sliding_window_{name}")(window) if window else getattr(masking_utils, name)
    lazy = 0
    for queries, keys, first_query, first_key in itertools.product([1, 3, 6], [1, 3, 6], [0, 2, 3, 5], [0, 2]):
        for padding in None, torch.rand(2, first_query + queries, device=DEVICE) > 0.3:
            is_cached = first_key <= first_query <= first_key + keys - queries
            for offset in [first_query] + [torch.tensor(first_query, device=DEVICE)] * is_cached:
                options = {"q_offset": offset, "kv_offset": first_key, "attention_mask": padding, "device": DEVICE}
                options |= {"mask_function": function, "allow_is_causal_skip": False}
                found = masks.make_mask(2, queries, keys, **options)
                lazy += isinstance(found, LazyMask)
                assert torch.equal(found, masking_utils.sdpa_mask(2, queries, keys, **options))
    assert lazy > 20


@pytest.mark.parametrize("how", ["and", "or", "wrapped", "scattered groups"])
@torch.no_grad()
def test_a_mask_function_that_is_not_known_stays_dense(how, calls):  # noqa: F811
    def even(batch, head, query, key):
        return key % 2 == 0

    groups = torch.arange(LENGTH, device=DEVICE).repeat(2, 1) % 2
    function = masking_utils.packed_sequence_mask_function(groups) if how == "scattered groups" else even
    function = functools.wraps(masking_utils.sliding_window_overlay(3))(even) if how == "wrapped" else function
    options, ids, found = {f"{'or' if how == 'or' else 'and'}_mask_function": function}, rows()["input_ids"], []
    for model in pair("llama"):
        found.append(
            model(ids, masking_utils.create_causal_mask(model.config, model.embed_tokens(ids), None, None, **options))[
                0
            ]
        )
    torch.testing.assert_close(*found, **CLOSE)
    assert calls[0][0].shape[2:] == (LENGTH, LENGTH)


@torch.no_grad()
def test_heads_of_512_run_on_kgen_in_half_precision(sent):
    (model, eager), batch = pair("llama", head_dim=512, initializer_range=0.05), rows("right")
    torch.testing.assert_close(model.half()(**batch)[0].float(), eager(**batch)[0], rtol=0.02, atol=0.02)
    assert len(sent) == 1


def batched(model, prompts, **options):
    sizes = {"num_blocks": 16, "max_batch_tokens": 16, "use_cuda_graph": ON_GPU} | options
    has_pages = "page_size" in transformers.ContinuousBatchingConfig.__dataclass_fields__
    config = transformers.ContinuousBatchingConfig(**sizes, **{"page_size" if has_pages else "block_size": 16})
    generation = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = model.generate_batch(prompts, generation, continuous_batching_config=config, progress_bar=False)
    return [SimpleNamespace(tokens=one.generated_tokens, error=one.error) for one in results.values()]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch(family, sent):
    model, eager = pair(family, transformers.AutoModelForCausalLM)
    prompts = [torch.randint(3, 64, (count,)).tolist() for count in (3, 21, 14)]  # the second takes two steps
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": -1}
    wanted = [eager.generate(torch.tensor([ids], device=DEVICE), **options)[0, -4:].tolist() for ids in prompts]
    if family == "gpt_oss":
        model.set_experts_implementation("batched_mm")  # in fp32 the default waits for the GPU, which a graph cannot
    assert [one.tokens for one in batched(model, prompts)] == wanted
    assert sent[-1]["packed"] and model.config._attn_implementation == "kgen"


@pytest.mark.slow
def test_generate_batch_compiled_and_so_padded():
    (model, eager), prompt = pair("llama", transformers.AutoModelForCausalLM), [5, 9, 2]
    wanted = eager.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=4, do_sample=False, eos_token_id=-1)
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False)
    assert batched(model, [prompt], varlen_compile_config=config)[0].tokens == wanted[0, -4:].tolist()


def test_generate_batch_refuses_a_layer_that_needs_torch(caplog):
    results = batched(small_model("llama", "kgen", head_dim=512), [[5, 9, 2]])
    assert not any(one.tokens for one in results)
    assert "heads larger than 256" in "".join(str(one.error) for one in results) + caplog.text
