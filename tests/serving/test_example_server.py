"""examples/serve.py gives the tokens that `generate` does."""

import runpy

import pytest
import torch
import transformers
from helpers import DEVICE, ON_GPU, ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/serve.py"))
Request, Server = EXAMPLE["Request"], EXAMPLE["Server"]
pytestmark = pytest.mark.usefixtures("deterministic")


def random_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1 + ON_GPU, initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()


def assert_serves_as_generate(model, prompts, counts, **room):
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    wanted = [
        model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=count, **options)[0].tolist()
        for prompt, count in zip(prompts, counts, strict=True)
    ]
    requests = [Request([*prompt], len(tokens)) for prompt, tokens in zip(prompts, wanted, strict=True)]
    Server(model, temperature=0, **room).serve(requests)
    assert [request.tokens for request in requests] == wanted


def test_requests_wait_for_rows_and_pages_and_long_prompts_go_in_chunks():
    prompts = [torch.randint(3, 100, (length,)).tolist() for length in (3, 30, 14, 1)]
    assert_serves_as_generate(random_llama(), prompts, [4, 3, 5, 2], rows=2, tokens=16, longest=48, pages=4)


def test_a_requests_draws_do_not_depend_on_the_others():
    server, (alone, together) = Server(random_llama(), rows=2, tokens=8), (Request([5, 6], 6, 7) for _ in range(2))
    server.serve([alone])
    server.serve([other := Request([5, 6], 6, 8), together])
    assert alone.tokens == together.tokens != other.tokens


@pytest.mark.slow
def test_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    except OSError:
        pytest.skip(f"cannot download {name}")
    prompts = transformers.AutoTokenizer.from_pretrained(name)(["The capital of France is", "1, 2, 3,"]).input_ids
    assert_serves_as_generate(model, prompts, [3, 2], rows=2, tokens=8, longest=16, pages=2)
