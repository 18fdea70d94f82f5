"""Continuous batching over a paged cache, for a Llama-like model from transformers.

    python examples/serve.py HuggingFaceTB/SmolLM2-135M "The capital of France is" "def fibonacci(n):"

Every step has the same shape, so one CUDA graph runs them all. A step decodes one token of each running request, and
spends the rest of its tokens on prompts. Requests start as soon as there is room for them.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kgen

PAGE = 16


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then what was generated."""
    limit: int
    """The most tokens, with the prompt."""
    seed: int = 0
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, _: None, server: "Server", **given: Any) -> Any:
    """Takes the place of each layer's attention. Its tensors are [1, heads, tokens, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    caches, step, window = server.cache[layer.layer_idx], server.step, given.get("sliding_window")
    kgen.write_cache(key, value, *caches, step["slots"])
    out = kgen.varlen_attention(
        query,
        *caches,
        step["offsets"],
        None,
        len(query),
        server.longest,
        is_causal=True,
        scale=given.get("scaling"),
        window=window and (window - 1, 0),
        softcap=given.get("softcap"),
        sinks=given.get("s_aux"),
        kv_lengths=step["lengths"],
        block_table=step["table"],
    )
    return out[None], None


AttentionInterface.register("kgen_server", attend)


class Server:
    def __init__(
        self, model: Any, *, rows: int = 8, tokens: int = 64, longest: int = 1024, pages: int = 256, **sampling: Any
    ) -> None:
        """A step has up to `rows` requests, and `tokens` tokens. `sampling` has options of `kgen.sample`."""
        model.set_attn_implementation("kgen_server")
        self.model, self.rows, self.tokens, self.longest, self.sampling = model, rows, tokens, longest, sampling
        config, self.free, self.graph = model.config, [*range(pages)], None
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shape = config.num_hidden_layers, 2, pages, PAGE, config.num_key_value_heads, size
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.step = {name: tensor.to(model.device) for name, tensor in self._describe([]).items()}
        self.drawn = self._forward()  # which tunes and compiles the kernels, as a capture must not
        if model.device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.drawn = self._forward()

    def _describe(self, batch: list[tuple[Request, int]]) -> dict[str, Tensor]:
        """The inputs of a step that takes so many further tokens of each request. Padding has no slot."""
        places = [(request, request.cached + i) for request, count in batch for i in range(count)]

        def padded(values: list[int], length: int, padding: int = 0) -> Tensor:
            return torch.tensor(values + [padding] * (length - len(values)))

        table = [padded(request.pages, -(-self.longest // PAGE)) for request, _ in batch]
        return {
            "ids": padded([request.tokens[i] for request, i in places], self.tokens),
            "positions": padded([i for _, i in places], self.tokens),
            "slots": padded([request.pages[i // PAGE] * PAGE + i % PAGE for request, i in places], self.tokens, -1),
            "offsets": padded([0, *accumulate(count for _, count in batch)], self.rows + 1, len(places)),
            "lengths": padded([request.cached + count for request, count in batch], self.rows),
            "seeds": padded([request.seed for request, _ in batch], self.rows),
            "table": torch.stack(table + [padded([], -(-self.longest // PAGE))] * (self.rows - len(batch))),
        }

    @torch.no_grad()
    def _forward(self) -> Tensor:
        step = self.step
        inputs = {"position_ids": step["positions"][None], "logits_to_keep": (step["offsets"][1:] - 1).clamp(min=0)}
        logits = self.model(step["ids"][None], **inputs, use_cache=False, server=self).logits[0]
        # A request's tokens then depend on its own seed, and not on what else is in the batch.
        return kgen.sample(logits, **self.sampling, seeds=step["seeds"], offsets=step["lengths"])

    def _run(self, batch: list[tuple[Request, int]]) -> list[int]:
        for name, tensor in self._describe(batch).items():
            self.step[name].copy_(tensor)
        if self.graph is None:
            return self._forward().tolist()
        self.graph.replay()
        return self.drawn.tolist()

    def serve(self, requests: list[Request], end: int | None = None) -> None:
        """Extends each request's tokens up to its limit, or until it draws `end`."""
        room = min(self.longest, len(self.free) * PAGE)
        if not all(0 < len(request.tokens) < request.limit <= room for request in requests):
            raise ValueError(f"each request needs a prompt, and a limit above its length and up to {room}")
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            while waiting and len(running) < self.rows and waiting[0].limit <= len(self.free) * PAGE:
                running.append(request := waiting.popleft())
                request.pages = [self.free.pop() for _ in range(0, request.limit, PAGE)]
            batch, spare = [], self.tokens
            for request in running:  # the oldest first, and so those that decode before those that have a prompt left
                batch.append((request, count := min(len(request.tokens) - request.cached, spare)))
                spare -= count
            for (request, count), token in zip(batch, self._run(batch), strict=False):
                request.cached += count
                if request.cached == len(request.tokens):
                    request.tokens.append(token)
                    if token == end or len(request.tokens) == request.limit:
                        running.remove(request)
                        self.free += request.pages


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    prompts = tokenizer(args.prompts).input_ids
    requests = [Request(prompt, len(prompt) + args.new_tokens, seed) for seed, prompt in enumerate(prompts)]
    server = Server(model.to("cuda" if torch.cuda.is_available() else "cpu"), temperature=args.temperature)
    server.serve(requests, tokenizer.eos_token_id)
    for request in requests:
        print(tokenizer.decode(request.tokens), end="\n\n")
