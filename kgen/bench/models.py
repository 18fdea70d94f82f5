"""Times whole steps of Hugging Face models, built from their configs with random weights, with and without kgen."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

import kgen
from kgen.bench.architectures import LLAMA, TINY, TOKENS, built, language_model, tokens_for
from kgen.bench.results import ModelCase
from kgen.bench.sample import by_sorting
from kgen.bench.setups import seconds, taking_turns
from kgen.runtime.compat import INTERPRETING, cache_argument
from kgen.runtime.device import default_device

Step = Callable[[], object]
Case = tuple[Any, Callable[[bool], Step]]
"""The model if there is one, and a function that makes a step. That is told whether kgen is on."""

VIT: dict[str, Any] = {"num_labels": 1000}  # ViT-B/16 is the default
IMAGES, TRAINING_STEPS, ROUNDS, SECONDS_A_TURN = 128, 50, 15, 0.04
if INTERPRETING:
    VIT |= TINY | {"image_size": 32, "num_labels": 4}
    IMAGES, TRAINING_STEPS, ROUNDS, SECONDS_A_TURN = 1, 2, 1, 0


def _prefill() -> Case:
    tokens = tokens_for(model := language_model(LLAMA).eval(), 4)
    return model, lambda is_on: torch.no_grad()(partial(model, tokens, use_cache=False, logits_to_keep=1))


def _decoding(sample: Callable[..., Tensor]) -> Case:
    """One token for each of 8 sequences, replayed from a CUDA graph, at the end of a static cache.

    `sample` takes the place of sorting when kgen is on.
    """
    prompt = tokens_for(model := language_model(LLAMA).eval(), 8, TOKENS - 2)
    cache, token = transformers.StaticCache(model.config, max_cache_len=TOKENS), prompt[:, -1:].clone()
    with_cache = cache_argument(model, cache)
    with torch.no_grad():
        model(prompt, **with_cache, logits_to_keep=1)
    lengths: Any = [cache.get_seq_length(layer) for layer in range(len(cache.layers))]

    @torch.no_grad()
    def decode(is_on: bool) -> None:
        logits = model(token, **with_cache).logits[:, -1]
        token[:, 0] = (sample if is_on else by_sorting)(logits, 0.8, 0, 0.9)
        torch._foreach_sub_(lengths, 1)  # so that the cache never fills

    def make_step(is_on: bool) -> Step:
        decode(is_on)
        if INTERPRETING:
            return partial(decode, is_on)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            decode(is_on)
        return graph.replay

    return model, make_step


def _trainer(model: Any) -> Callable[..., Tensor]:
    optimiser = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def train(**batch: Any) -> Tensor:
        (loss := model(**batch).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return train


def _training() -> Case:
    train, tokens = _trainer(model := language_model(LLAMA)), tokens_for(model, 2)
    return model, lambda is_on: partial(train, input_ids=tokens, labels=tokens, use_cache=False)


def _vit(training: bool) -> Case:
    model = built(transformers.AutoModelForImageClassification, config := transformers.ViTConfig(**VIT)).eval()
    side: Any = config.image_size
    images = torch.randn(IMAGES, 3, side, side, dtype=torch.bfloat16, device=default_device())
    labels = torch.randint(VIT["num_labels"], [IMAGES], device=images.device)
    step = partial(_trainer(model), labels=labels) if training else torch.no_grad()(model)
    return model, lambda is_on: partial(step, pixel_values=images)


def _segmentation(*shape: int) -> Case:
    """The loss and its gradient, for logits of [images, classes, height, width]."""
    shape = (1, shape[1], 2, 2) if INTERPRETING else shape
    logits = torch.randn(shape, dtype=torch.bfloat16, device=default_device(), requires_grad=True)
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=logits.device)
    return None, lambda is_on: lambda: torch.autograd.grad(cross_entropy(logits, labels), logits)


CASES: dict[str, Callable[[], Case]] = {
    "Llama 1B prefill": _prefill,
    "Llama 1B decoding, kgen.sample": partial(_decoding, kgen.sample),
    "Llama 1B decoding, same sampler": partial(_decoding, by_sorting),
    "Llama 1B training": _training,
    "ViT-B inference": partial(_vit, training=False),
    "ViT-B training": partial(_vit, training=True),
    "segmentation loss, 21 classes": partial(_segmentation, 16, 21, 512, 512),
    "segmentation loss, 150 classes": partial(_segmentation, 32, 150, 128, 128),
}


@contextmanager
def _by_name(model: Any) -> Iterator[None]:
    with kgen.enable():
        model.set_attn_implementation("kgen")
        yield
        model.set_attn_implementation("sdpa")


def measure(name: str, build: Callable[[], Case]) -> ModelCase:
    """The setups take turns in a changing order. Each turn starts with a step that is not timed."""
    model, make_step = build()
    setups: dict[str, Callable[[], AbstractContextManager[None]]] = {"torch": nullcontext, "enable()": kgen.enable}
    setups["forced"] = partial(kgen.enable, force=True)
    if model is not None:
        setups['"kgen" attention'] = partial(_by_name, model)
    steps, routes = {}, {}
    for setup, context in setups.items():
        with context():
            steps[setup] = make_step(setup != "torch")
            steps[setup]()
            routes[setup] = kgen.report()
    repeats = 1 + int(SECONDS_A_TURN / _warm_seconds(steps["torch"], 1))
    timings: dict[str, list[float]] = {setup: [] for setup in setups}
    for setup in taking_turns(setups, ROUNDS):
        with setups[setup]():
            timings[setup].append(_warm_seconds(steps[setup], repeats) * 1e3)
    taken, left = (
        sorted({route.operator for route in routes["enable()"] if route.side == side}) for side in ("kgen", "torch")
    )
    return ModelCase(name, {setup: median(samples) for setup, samples in timings.items()}, taken, left)


def _warm_seconds(step: Step, repeats: int) -> float:
    step()
    return seconds(step, repeats)


def loss_curve(change: Callable[[Any], object] = lambda model: None) -> list[float]:
    """Of the Llama's training steps, always from the same weights and on the same batches."""
    model = language_model(LLAMA)
    batches = [tokens_for(model, 2) for _ in range(TRAINING_STEPS)]
    change(model)
    train = _trainer(model)
    return torch.stack([train(input_ids=batch, labels=batch, use_cache=False) for batch in batches]).tolist()


def loss_curves() -> dict[str, list[float]]:
    plain = loss_curve()
    with kgen.enable(force=True):
        return {"torch": plain, "kgen": loss_curve()}
