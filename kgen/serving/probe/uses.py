"""The ways in which programs call a model, each at enough lengths to reach all its buckets."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kgen.runtime.compat import cache_argument
from kgen.serving.workload_file import sizes_between

Inputs = dict[str, Any]


class Run(NamedTuple):
    use: str
    """For a warning."""
    length: int
    call: Callable[[], object]


class Lengths:
    """From 1 to the longest. Within a power of two the largest comes first, and so is the one that is tuned."""

    def __init__(self, longest: int, windows: Sequence[int]) -> None:
        powers = (1 << bits for bits in range(longest.bit_length()))
        edges = sorted({0, longest, *(n for n in (*powers, *windows, *(n - 1 for n in windows)) if n < longest)})
        self.longest = longest
        self.spans = [sizes_between(low + 1, high) for low, high in pairwise(edges)]
        """A window changes a model's masks, so it ends a span as a power of two does."""
        self.keys = [size for span in self.spans for size in _of_each_alignment(span)]
        prompts = {*(span[-1] for span in self.spans), *self.keys, *(size - 1 for size in self.keys)} - {0}
        self.prompts = sorted(prompts, key=lambda size: (size.bit_length(), -size))
        """With the next token, they make each number of keys."""


def _of_each_alignment(sizes: Sequence[int]) -> list[int]:
    return [*{size % 8 == 0: size for size in reversed(sizes)}.values()]


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def on_text(model: Any, batch: int, lengths: Lengths, training: bool) -> Iterator[Run]:
    """Whole sequences: plain, padded and packed."""
    pairs = [(length, length) for span in lengths.spans for length in span]
    if model.config.is_encoder_decoder:
        pairs += product([span[0] for span in lengths.spans], lengths.keys)
    kinds = ["plain", "padded"] + ["packed"] * (takes(model, "position_ids") and not model.config.is_encoder_decoder)
    for kind, (length, source) in product(kinds, pairs):
        inputs = partial(_text, model, batch, length, source, kind)
        yield from _passes(f"a {kind} batch", max(length, source), model, inputs, training)


def on_images(model: Any, batch: int, training: bool) -> Iterator[Run]:
    yield from _passes("images", 0, model, partial(_images, model, batch), training)


def of_other_parts(model: Any, batch: int, training: bool) -> Iterator[Run]:
    """Inner models that text does not reach, such as a vision tower."""
    for child in model.children():
        if isinstance(child, transformers.PreTrainedModel) and not takes(child, "input_ids"):
            if not takes(child, "inputs_embeds") or takes(child, "pixel_values"):
                yield from (
                    run._replace(use=f"its {type(child).__name__}") for run in on_images(child, batch, training)
                )
        else:
            yield from of_other_parts(child, batch, training)


def generating(model: Any, batch: int, lengths: Lengths) -> Iterator[Run]:
    """A prompt and one step, on a dynamic cache and on a static one that is just long enough."""
    for kind, prompt in product(("plain", "padded"), lengths.prompts):
        steps = 1 + (prompt < lengths.longest)
        for cache, size in ("dynamic", None), ("static", min(prompt + 2, lengths.longest)):
            call = partial(_generate, model, batch, prompt, kind, size, steps)
            yield Run(f"generate on a {cache} cache", prompt + steps - 1, call)


def on_longer_caches(model: Any, batch: int, lengths: Lengths) -> Iterator[Run]:
    """`generate` sizes a static cache by `max_new_tokens`, so any prompt may meet any longer cache."""
    for kind, size in product(("plain", "padded"), lengths.keys):
        for prompt in *(min(span[0], size - 1) for span in lengths.spans if span[-1] < size), size:
            call = partial(_generate, model, batch, prompt, kind, size, steps=1 + (prompt < min(size, 3)))
            yield Run("generate on a static cache", size, call)
    if not model.config.is_encoder_decoder:
        for size in lengths.keys:
            yield Run("forward passes on a static cache", size, partial(_decode, model, batch, size))


def _passes(what: str, length: int, model: Any, inputs: Callable[[], Inputs], training: bool) -> Iterator[Run]:
    yield Run(f"a forward pass on {what}", length, partial(_infer, model, inputs, with_loss=training))
    if training:
        yield Run(f"training on {what}", length, partial(_train, model, inputs))


@torch.no_grad()
def _infer(model: Any, inputs: Callable[[], Inputs], with_loss: bool) -> None:
    given = inputs()
    _in_mode(model, training=False)(**given, **_labels(model, given) if with_loss else {})


@torch.enable_grad()
def _train(model: Any, inputs: Callable[[], Inputs]) -> None:
    given = inputs()
    outputs = _in_mode(model, training=True)(**given, **_labels(model, given))
    ends = [one for one in tree_leaves(outputs) if isinstance(one, Tensor) and one.requires_grad]
    weights = [one for one in model.parameters() if one.requires_grad]
    torch.autograd.grad(ends[0], weights, torch.ones_like(ends[0]), allow_unused=True)


def _generate(model: Any, batch: int, prompt: int, kind: str, size: int | None, steps: int) -> None:
    inputs = _text(model, batch, prompt, prompt, kind)
    if size is not None:
        cache = _static_cache(model, size)
        if model.config.is_encoder_decoder:
            cache = transformers.EncoderDecoderCache(cache, _static_cache(model, prompt))
        inputs |= cache_argument(model, cache)
    # None of the config's own settings, which may stop early. Choosing a token is the same for every prompt, and
    # renormalising takes the log_softmax that a beam search would.
    settings = {"do_sample": prompt == 1, "renormalize_logits": prompt == 1, "use_cache": True, "disable_compile": True}
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=steps, pad_token_id=0, decoder_start_token_id=_token(model), **settings
    )
    _in_mode(model, training=False).generate(**inputs)


@torch.no_grad()
def _decode(model: Any, batch: int, size: int) -> None:
    """A program's own loop, which unlike `generate` may pass no mask."""
    cache, token = _static_cache(model, size), torch.full((batch, 1), _token(model))
    for _ in range(min(size, 2)):
        _in_mode(model, training=False)(token, **cache_argument(model, cache), use_cache=True)


def _static_cache(model: Any, size: int) -> Any:
    return transformers.StaticCache(model.config.get_text_config(decoder=True), max_cache_len=size)


def _in_mode(model: Any, training: bool) -> Any:
    return model if model.training == training else model.train(training)


def _token(model: Any) -> int:
    return 4 if getattr(model.config, "pad_token_id", None) == 3 else 3


def _text(model: Any, batch: int, length: int, source: int, kind: str) -> Inputs:
    """`source` is the length of the encoder's input, and differs only in a model that has a decoder too."""
    inputs = {"input_ids": torch.full((batch, source), _token(model))}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.full((batch, length), _token(model))
    if kind == "padded":  # so much that a window always sees some
        inputs["attention_mask"] = torch.ones(batch, source, dtype=torch.int64)
        inputs["attention_mask"][0, slice(-1) if model.can_generate() else slice(1, None)] = 0
    if kind == "packed":
        inputs["position_ids"] = torch.arange(length).repeat(batch, 1) % max(length - 1, 1)
    if takes(model, "pixel_values") and not model.can_generate() and hasattr(model, "get_text_features"):  # as CLIP
        inputs |= _images(model, batch)
    return inputs


def _images(model: Any, batch: int) -> Inputs:
    config = getattr(model.config, "vision_config", model.config)
    if not takes(model, "pixel_values"):
        raise ValueError(f"{type(model).__name__} takes neither text nor plain images")
    if not (size := getattr(config, "image_size", None)):
        raise ValueError("its config has no `image_size`")
    sides = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.zeros(batch, getattr(config, "num_channels", 3), *sides, dtype=model.dtype)}


def _labels(model: Any, inputs: Inputs) -> Inputs:
    name, tokens = type(model).__name__, inputs.get("decoder_input_ids", inputs.get("input_ids"))
    by_row = torch.zeros(len(next(iter(inputs.values()))), dtype=torch.int64)
    if takes(model, "start_positions"):
        return {"start_positions": by_row, "end_positions": by_row}
    if not takes(model, "labels"):
        return {}
    if name.endswith(("ForSequenceClassification", "ForImageClassification")):
        is_single = model.config.num_labels > 1 and model.config.problem_type in (None, "single_label_classification")
        return {"labels": by_row if is_single else torch.zeros(len(by_row), model.config.num_labels)}
    return {} if tokens is None else {"labels": torch.zeros_like(tokens)}
