"""Made-up batches with the ragged lengths of real ones, for tuning and for benchmarks."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from kgen.autotune import Buffer, current_gpu
from kgen.ops.caches import resized
from kgen.ops.varlen_attention.problems import decoding_queries
from kgen.strides import ceil_div, memory_of

# For each tensor: several times any GPU's L2 cache, and little beside a model.
MOST_BYTES = 128 << 20
# A power of two, so that the reference can dequantise without rounding.
SCALE = 0.5


def document_lengths(longest: int) -> Iterator[int]:
    draws = random.Random(0)
    while True:
        yield int(longest ** draws.uniform(0.5, 1))


def documents_in(tokens: int, longest: int) -> int:
    ends = accumulate(document_lengths(longest), initial=0)
    return next(count for count, end in enumerate(ends) if end >= tokens)


def cache_lengths(count: int, longest: int) -> list[int]:
    draws = random.Random(0)
    return [draws.randint(ceil_div(longest, 64), longest) for _ in range(count)]


def fill(call: Any) -> None:
    """Gives a call on random tensors its offsets, lengths, table and scales."""
    count = len(call.query_offsets) - 1
    if call.table is None:
        for offsets, tokens, longest in (
            (call.key_offsets, len(call.key), call.most_keys),
            (call.query_offsets, len(call.query), call.most_queries),
        ):
            _write(
                offsets, [min(end, tokens) for end in accumulate(islice(document_lengths(longest), count), initial=0)]
            )
        if call.lengths is not None:
            call.lengths.copy_(call.key_offsets.diff())
        return
    # Each sequence decodes one token. What is left goes in chunks to the last ones, as the third of their prompts.
    longest = min(call.most_keys, call.table.shape[1] * call.key.shape[1])
    queries, lengths, spare = (
        [min(1, call.most_queries)] * count,
        cache_lengths(count, longest),
        len(call.query) - count,
    )
    for place in reversed(range(count)):
        if (more := min(spare, call.most_queries - 1)) > 0:
            queries[place], lengths[place], spare = 1 + more, min(3 * (1 + more), longest), spare - more
    _write(call.query_offsets, [min(end, len(call.query)) for end in accumulate(queries, initial=0)])
    _write(call.lengths, lengths)
    shuffled = torch.randperm(max(len(call.key), 1), generator=torch.Generator().manual_seed(0), device="cpu")
    firsts = torch.tensor([*accumulate((ceil_div(n, call.key.shape[1]) for n in lengths), initial=0)], device="cpu")
    call.table.copy_(shuffled[(firsts[:-1, None] + torch.arange(call.table.shape[1], device="cpu")) % len(shuffled)])
    for scale in call.k_scale, call.v_scale:
        if isinstance(scale, Tensor):
            memory_of(scale).fill_(SCALE)


def _write(tensor: Tensor, values: list[int]) -> None:
    tensor.copy_(torch.tensor(values, device="cpu"))


def typical(call: Any) -> Any:
    """The call on Buffers, with the sizes of a busy step. One bucket serves all sizes, so it is tuned on these."""
    is_interpreted = current_gpu().capability == (0, 0)
    token_bytes = call.query.numel() // max(call.query.shape[0], 1) * call.query.element_size()
    tokens = 40 if is_interpreted else min(32768, MOST_BYTES // token_bytes)
    if call.table is None:
        longest, keys = min(max(call.most_queries, 512), 4096, tokens // 2), tokens
        count, changes = documents_in(tokens, longest), {"most_queries": longest}
        changes["key_offsets"] = resized(call.key_offsets, count + 1)
    else:
        count, longest, page_size = *((2, 24) if is_interpreted else (64, 4096)), call.key.shape[1]
        few = decoding_queries(call.query.shape[1] // call.key.shape[2])
        most_queries = 1 if call.most_queries <= few else max(few + 1, longest // 3)
        tokens, pages = count - 1 + most_queries, ceil_div(longest, page_size)
        keys = max(
            1, min(count * pages, MOST_BYTES // (call.key.numel() // call.key.shape[0] * call.key.element_size()))
        )
        changes = {"most_queries": most_queries, "table": resized(call.table, count, pages)}
        changes |= {
            name: SCALE
            for name in ("k_scale", "v_scale")
            if not isinstance(scale := getattr(call, name), Buffer) and scale != 1
        }
    return replace(
        call,
        query=resized(call.query, tokens),
        key=resized(call.key, keys),
        value=resized(call.value, keys),
        query_offsets=resized(call.query_offsets, count + 1),
        lengths=call.lengths and resized(call.lengths, count),
        most_keys=longest,
        **changes,
    )
