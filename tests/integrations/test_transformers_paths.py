"""Which path a layer takes: kgen's causal kernel, with no mask and no wait for the GPU, or torch."""

import copy
import pickle
import warnings

import pytest
import torch
from helpers import DEVICE, ON_GPU
from small_models import calls, small_batch, small_model, transformers  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

from kgen.integrations.huggingface import fallback
from kgen.integrations.huggingface.lazy_mask import LazyMask
from kgen.integrations.huggingface.structure import Structure

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_an_unpadded_prompt_needs_no_mask(cache, calls):  # noqa: F811
    options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 2, "min_new_tokens": 2}
    small_model("llama", "kgen").generate(**small_batch(padded=False), **options)
    assert calls[0] == (None, True)
    assert cache == "static" or calls[1] == (None, False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_needs_no_mask(reentrant, calls):  # noqa: F811
    model, ids = small_model("llama", "kgen").train(), small_batch(padded=False)["input_ids"]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(ids, labels=ids).loss.backward()
    assert calls == [(None, True)] * 2


@pytest.mark.parametrize("whole", [False, True], ids=["each layer", "the whole model"])
@torch.no_grad()
def test_compiling_an_unpadded_call(whole, calls):  # noqa: F811
    model, ids = small_model("llama", "kgen"), small_batch(padded=False)["input_ids"]
    wanted = model(ids).logits
    (model if whole else model.model.layers[0]).compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(model(ids).logits, wanted, **CLOSE)
    assert calls == [(None, True)] * 2


@torch.no_grad()
def test_decoding_reads_no_value_on_the_host():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **kwargs or {})

    model, ids, seen = small_model("llama", "kgen"), small_batch(padded=False)["input_ids"], set()
    cache, positions = model(ids).past_key_values, torch.full((2, 1), 7, device=DEVICE)
    with Reads():
        model(ids[:, :1], None, positions, cache)
    assert torch.ops.aten.mm.default in seen and torch.ops.aten._local_scalar_dense.default not in seen


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@torch.no_grad()
def test_a_cuda_graph_follows_the_positions():
    model, ids = small_model("llama", "kgen"), small_batch(padded=False)["input_ids"]
    positions = torch.arange(7, device=DEVICE).repeat(2, 1)
    restarting = positions % 4
    wanted = model(ids, position_ids=restarting).logits
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = model(ids, position_ids=positions).logits
    positions.copy_(restarting), graph.replay()
    torch.testing.assert_close(found, wanted, **CLOSE)


def test_a_model_can_be_copied_and_pickled():
    model, batch = small_model("llama", "kgen"), small_batch(padded=False)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(**batch).logits, model(**batch).logits)


def test_the_causal_mask_is_built_only_to_be_read():
    mask = LazyMask.of(Structure(right=0), (2, 1, 3, 4), torch.float32, DEVICE)
    assert mask[:, :, :, :4] is mask[..., :9] is mask.detach() is mask
    assert mask.shape == (2, 1, 3, 4) and type(mask.to(DEVICE)) is type(mask) is LazyMask
    wanted = torch.full((2, 1, 3, 4), torch.finfo(torch.float32).min, device=DEVICE).triu(1)
    assert torch.equal(mask[:, :, 1:], wanted[:, :, 1:]) and torch.equal(
        torch.cat([mask, mask]), wanted.repeat(2, 1, 1, 1)
    )


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("cause", ["heads larger than 256", "float64"])
@pytest.mark.parametrize(
    "family, changes",
    [("llama", {}), ("gemma2", {"attn_logit_softcapping": 0.5}), ("gpt_oss", EXPERTS), ("t5", {"num_heads": 4})],
    ids=["plain", "softcap", "sinks", "bias"],
)
def test_what_kgen_cannot_run_goes_to_torch(family, changes, cause, padded, calls, monkeypatch):  # noqa: F811
    def outputs():
        states = model(**batch)[0][:, 3:]
        return states, torch.autograd.grad(states[..., 0].sum(), model.get_input_embeddings().weight)[0]

    monkeypatch.setattr(fallback, "_warned", set())
    kind = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    sizes = {"num_hidden_layers": 2, "head_dim": 16 if cause == "float64" else 512, "initializer_range": 0.1}
    model, batch = small_model(family, "kgen", kind, **changes, **sizes), small_batch(padded)
    model.to(torch.float64 if cause == "float64" else torch.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = outputs()
    (message,) = [str(warning.message) for warning in caught if "kgen" in str(warning.message)]
    assert cause in message and family in message and not calls

    weights, model = model.state_dict(), small_model(family, "eager", kind, **changes, **sizes)
    model.load_state_dict(weights)
    for one, wanted in zip(found, outputs(), strict=True):
        torch.testing.assert_close(one.float(), wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


@torch.no_grad()
@pytest.mark.slow
def test_going_to_torch_breaks_no_graph(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    model, batch = small_model("llama", "kgen", head_dim=512), small_batch(padded=True)
    with pytest.warns(UserWarning, match="heads larger than 256"):
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(**batch).logits
    torch.testing.assert_close(found, model(**batch).logits, **CLOSE)
