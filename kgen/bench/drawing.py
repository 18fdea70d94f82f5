"""Draws the cases of `kgen bench --random`: shapes, dims, dtypes and layouts like those of real models."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named
from kgen.bench.results import LARGE_BYTES
from kgen.strides import ceil_div

T = TypeVar("T")

MIB = 1 << 20
VOCABULARIES = 30522, 32000, 32768, 49152, 50257, 50304, 51865, 100352, 128256, 151936, 201088, 250002, 256000, 262144
HIDDEN_SIZES = 768, 1024, 1152, 1280, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 5120, 7168, 8192, 12288, 16384
# Text prompts, vision transformers with their class token, audio frames, and full contexts.
KEY_COUNTS = 49, 77, 128, 197, 257, 512, 577, 729, 1024, 1370, 1500, 2048, 4096
EXPERTS_AND_CLASSES = 3, 5, 8, 10, 16, 20, 32, 60, 64, 100, 128, 160, 256
PIXEL_CLASSES = 2, 4, 14, 19, 21, 59, 81, 150, 171
IMAGES = (64, 64), (96, 96), (128, 128), (129, 129), (160, 160), (224, 224), (256, 512), (512, 512), (513, 513)
# Query heads and key heads, by head size.
HEADS = {
    64: [(12, 12), (16, 16), (20, 20), (32, 32), (14, 2), (32, 8), (64, 8)],
    80: [(16, 16), (32, 32), (32, 8)],
    96: [(16, 16), (32, 32), (32, 8)],
    128: [(16, 16), (24, 24), (32, 32), (24, 8), (28, 4), (32, 8), (40, 8), (64, 8)],
    256: [(8, 8), (16, 16), (8, 1), (8, 4), (16, 8)],
}
OPERATIONS_PER_MICROSECOND, MOST_MICROSECONDS = 600_000_000, 5000
MOST_ATTENTION_BYTES = 256 * MIB


class Dice:
    """Of `random`, Python promises to keep only the seeding and `random()`. The rest here is in integers."""

    def __init__(self, *seed: object) -> None:
        self._source = random.Random(" ".join(map(str, seed)))

    def between(self, least: int, most: int) -> int:
        return least + int(self._source.random() * (most - least + 1))

    def size(self, least: int, most: int) -> int:
        """Each doubling is as likely as the next."""
        while (drawn := self.between(least, most)) * self._source.random() > least:
            pass
        return drawn

    def one_in(self, count: int) -> bool:
        return self.between(1, count) == 1

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def weighted(self, weights: Mapping[T, int]) -> T:
        return self.pick(_repeated(weights))

    def shuffled(self, choices: Sequence[T]) -> list[T]:
        return sorted(choices, key=lambda _: self._source.random())


Kind = Callable[[Dice, torch.dtype], Workload]


def _repeated(weights: Mapping[T, int]) -> list[T]:
    return [choice for choice, weight in weights.items() for _ in range(weight)]


def _elements(dice: Dice, dtype: torch.dtype) -> int:
    return dice.size(LARGE_BYTES, 512 * MIB) // dtype.itemsize


def _batched(elements: int, *entry: int) -> tuple[int, ...]:
    return ceil_div(elements, math.prod(entry)), *entry


def _tokens(dice: Dice, dtype: torch.dtype, width: int) -> tuple[int, ...]:
    """Half the time in whole batches, and otherwise as many as were packed together."""
    tokens, step = ceil_div(_elements(dice, dtype), width), dice.pick([1, 64])
    return ceil_div(tokens, step) * step, width


def _vocabulary(dice: Dice) -> int:
    return dice.pick(VOCABULARIES) + (dice.between(1, 7) if dice.one_in(4) else 0)  # a fine-tune adds tokens


def _image(dice: Dice, dtype: torch.dtype) -> tuple[int, ...]:
    elements, classes = _elements(dice, dtype), dice.pick(PIXEL_CLASSES)
    return _batched(elements, classes, *dice.pick([one for one in IMAGES if 2 * classes * math.prod(one) <= elements]))


def _laid_out(layout: str) -> dict[str, str]:
    return {} if layout == "contiguous" else {"layout": layout}


# The softmax family.


def _scores(dice: Dice, dtype: torch.dtype) -> Workload:
    elements, heads = _elements(dice, dtype), dice.pick([8, 12, 16, 32])
    keys = dice.pick(KEY_COUNTS) if dice.one_in(2) else dice.size(32, 8192)
    queries = min(keys, ceil_div(elements, heads * keys))  # a long prompt comes in chunks
    entry = heads * queries * keys
    batch = max(elements // entry, ceil_div(LARGE_BYTES, entry * dtype.itemsize))
    layout = dice.weighted({"contiguous": 7, "transposed": 1})
    return Workload((batch, heads, queries, keys), dtype, options=_laid_out(layout))


def _short_rows(dice: Dice, dtype: torch.dtype) -> Workload:
    return Workload(
        _tokens(dice, dtype, dice.pick(EXPERTS_AND_CLASSES) if dice.one_in(2) else dice.size(3, 256)), dtype
    )


def _logits(dice: Dice, dtype: torch.dtype) -> Workload:
    tokens, classes = _tokens(dice, dtype, _vocabulary(dice))
    layout, batch = dice.weighted({"contiguous": 4, "padded": 1, "sliced": 1}), dice.pick([2, 4, 8])
    shape = (batch, ceil_div(tokens, batch), classes) if layout == "sliced" else (tokens, classes)
    return Workload(shape, dtype, options=_laid_out(layout))


def _hidden_rows(dice: Dice, dtype: torch.dtype) -> Workload:
    return Workload(_tokens(dice, dtype, dice.pick(HIDDEN_SIZES)), dtype)


def _pixels(dice: Dice, dtype: torch.dtype) -> Workload:
    return Workload(_image(dice, dtype), dtype, 1, options=_laid_out(dice.pick(["contiguous", "channels_last"])))


def _columns(dice: Dice, dtype: torch.dtype) -> Workload:
    """Over a batch, as in a contrastive loss, or over a sequence, as in attention pooling."""
    elements = _elements(dice, dtype)
    columns = dice.size(200, 5000) if dice.one_in(3) else dice.pick([256, 384, 512, 768, 1000, 1024, 1280, 2048, 4096])
    if dice.one_in(2):
        return Workload(_batched(elements, columns), dtype, 0)
    length = dice.size(512, min(32768, elements // (2 * columns)))
    return Workload(_batched(elements, length, columns), dtype, 1)


def _decoding(dice: Dice, dtype: torch.dtype) -> Workload:
    batch = dice.size(1, 64)
    return Workload((batch, 32, 1, dice.size(128, 8192)) if dice.one_in(3) else (batch, _vocabulary(dice)), dtype)


# The others.


def _attention(*head_sizes: int) -> Kind:
    def kind(dice: Dice, dtype: torch.dtype) -> Workload:
        size = dice.pick(head_sizes)
        heads, kv_heads = dice.pick(HEADS[size])
        queries = keys = 256 << dice.between(0, 6) if dice.one_in(2) else dice.size(196, 16384)
        if is_cross := dice.one_in(6):
            keys = dice.pick([226, 256, 512, 1024, 1500, 1601])
        is_causal = not is_cross and not dice.one_in(3)
        per_head = (2 if is_causal else 4) * queries * keys * size
        while heads * per_head > MOST_MICROSECONDS * OPERATIONS_PER_MICROSECOND and kv_heads % 2 == 0:
            heads, kv_heads = heads // 2, kv_heads // 2  # as under tensor parallelism
        operations = dice.size(100, MOST_MICROSECONDS) * OPERATIONS_PER_MICROSECOND
        that_fit = MOST_ATTENTION_BYTES // (max(heads * queries, kv_heads * keys) * size * dtype.itemsize)
        batch = max(1, min(operations // (heads * per_head), that_fit))
        options = ({"is_causal": True} if is_causal else {}) | _laid_out(dice.pick(["contiguous", "transposed"]))
        return Workload((batch, heads, kv_heads, queries, keys, size), dtype, options=options)

    return kind


def _norm(dice: Dice, dtype: torch.dtype) -> Workload:
    return replace(_hidden_rows(dice, dtype), options={"residual": True} if dice.one_in(3) else {})


def _head_norm(dice: Dice, dtype: torch.dtype) -> Workload:
    return Workload(_tokens(dice, dtype, dice.pick([64, 128, 256])), dtype)


def _token_loss(dice: Dice, dtype: torch.dtype) -> Workload:
    return Workload(_tokens(dice, dtype, _vocabulary(dice)), dtype)


def _pixel_loss(dice: Dice, dtype: torch.dtype) -> Workload:
    return Workload(_image(dice, dtype), dtype)


def _scaled_whole(dice: Dice, dtype: torch.dtype) -> Workload:
    return replace(_hidden_rows(dice, dtype), options={"tensorwise": True})


def _scaled_by_columns(dice: Dice, dtype: torch.dtype) -> Workload:
    return replace(_hidden_rows(dice, dtype), dim=0)


# For the interpreter.


def _cut(size: int, most: int) -> int:
    """It stays as ragged as it was."""
    return size if size <= most else most - (most - size) % 8


def _small_rows(workload: Workload, dim: int | None = None) -> Workload:
    shape = [min(size, 2) for size in workload.shape]
    for place, most in (-1, 16), (workload.dim if dim is None else dim, 136):
        shape[place] = _cut(workload.shape[place], most)
    return replace(workload, shape=tuple(shape))


def _small_attention(workload: Workload) -> Workload:
    _, heads, kv_heads, queries, keys, size = workload.shape
    lengths = _cut(queries, 24), _cut(keys, 24 if queries == keys else 40)
    return replace(workload, shape=(1, 2, 2 if heads == kv_heads else 1, *lengths, size))


class Family(NamedTuple):
    operators: Sequence[str]
    kinds: Mapping[Kind, int]
    """With the number of each in a deck. Whole decks are dealt, so even a short run has these proportions."""
    dtypes: Mapping[torch.dtype, int] = {torch.bfloat16: 4, torch.float16: 1, torch.float32: 1}
    shrink: Callable[[Workload], Workload] = _small_rows

    def case(self, seed: int, index: int, dtypes: Sequence[torch.dtype]) -> Workload:
        deck, name = _repeated(self.kinds), self.operators[0]
        deal, place = divmod(index, len(deck))
        kind, dice = Dice(name, seed, "deck", deal).shuffled(deck)[place], Dice(name, seed, index)
        # Sorted, so that the order on the command line does not matter.
        weights = {dtype: self.dtypes.get(dtype, 1) for dtype in sorted(dtypes or self.dtypes, key=str)}
        return kind(dice, dice.weighted(weights))


FAMILIES = [
    Family(
        ["softmax", "log_softmax", "logsumexp"],
        {_scores: 4, _short_rows: 3, _logits: 4, _hidden_rows: 2, _pixels: 3, _columns: 3, _decoding: 1},
    ),
    Family(
        ["attention"],
        {_attention(64): 4, _attention(128): 5, _attention(256): 2, _attention(80, 96): 1},
        {torch.bfloat16: 3, torch.float16: 1},
        _small_attention,
    ),
    Family(["rms_norm"], {_norm: 4, _head_norm: 1}),
    Family(
        ["cross_entropy"],
        {_token_loss: 3, _pixel_loss: 1},
        {torch.bfloat16: 2, torch.float32: 1},  # the gradient of a mean over so many tokens underflows in fp16
        lambda workload: _small_rows(workload, 1),
    ),
    Family(["quantize_float8"], {_hidden_rows: 1, _scaled_whole: 1, _scaled_by_columns: 1}),
]
DRAWABLE = [name for family in FAMILIES for name in family.operators]


def draw_jobs(
    names: Sequence[str], count: int, seed: int = 0, dtypes: Sequence[torch.dtype] = (), *, small: bool = False
) -> list[Job]:
    """`count` cases of each family that is named, or of all. Its named operators take them in turn.

    A case depends only on its family, its number, the seed and the dtypes. `small` cuts it down for the interpreter.
    """
    if refused := [name for name in names if name.removesuffix(".backward") not in DRAWABLE]:
        raise ValueError(f"--random cannot draw cases for {refused[0]}; choose from {', '.join(DRAWABLE)}")
    named, jobs = operators_named(names or DRAWABLE), list[Job]()
    for family in FAMILIES:
        passes = ([one for one in named if one.name.removesuffix(".backward") == name] for name in family.operators)
        turns = [operators for operators in passes if operators]
        for index in range(count if turns else 0):
            workload = family.case(seed, index, dtypes)
            jobs += [Job(one, family.shrink(workload) if small else workload) for one in turns[index % len(turns)]]
    return jobs
