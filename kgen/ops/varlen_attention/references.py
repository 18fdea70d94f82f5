"""A packed batch in torch, one sequence at a time, through the dense operator's reference. It waits for the GPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.ops.attention import references
from kgen.ops.attention.op import Attention, AttentionBackward
from kgen.ops.attention.references import Region
from kgen.strides import ceil_div

# A batch of no more sequences than this is checked whole.
FEW_SEQUENCES = 8


class Sequence(NamedTuple):
    """The tokens before the first offset and those after the last are sequences too, with a length of 0."""

    number: int
    queries: slice
    keys: slice
    length: int


def _spans(name: str, offsets: Tensor, tokens: int) -> list[slice]:
    spans = [slice(*pair) for pair in pairwise([0, *offsets.tolist(), tokens])]
    if any(span.stop < span.start for span in spans):
        raise ValueError(f"{name} must not fall, and must lie from 0 to {tokens}")
    return spans


def sequences_of(call: Any) -> list[Sequence]:
    """It raises where a kernel would fail an assertion."""
    if call.query.is_meta:
        return [Sequence(-1, slice(0, len(call.query)), slice(0, len(call.key)), 0)]
    queries = _spans("cu_seqlens_q", call.query_offsets, len(call.query))
    if call.table is None:
        keys = _spans("cu_seqlens_k", call.key_offsets, len(call.key))
    else:
        keys = [slice(0, call.table.shape[1] * call.key.shape[1])] * len(queries)
    lengths = [span.stop - span.start for span in keys[1:-1]] if call.lengths is None else call.lengths.tolist()
    sequences = [*map(Sequence, range(-1, len(queries)), queries, keys, [0, *lengths, 0])]
    if call.table is not None:
        sequences = [one if one.queries.stop > one.queries.start else one._replace(length=0) for one in sequences]
    for number, own_queries, own_keys, length in sequences[1:-1]:
        if (count := own_queries.stop - own_queries.start) > call.most_queries:
            raise ValueError(f"sequence {number} has {count} queries, and max_seqlen_q is {call.most_queries}")
        if length > call.most_keys:
            raise ValueError(f"sequence {number} has {length} keys, and max_seqlen_k is {call.most_keys}")
        if not 0 <= length <= (room := own_keys.stop - own_keys.start):
            raise ValueError(f"kv_lengths must be from 0 to {room} for sequence {number}, not {length}")
    return sequences


def _from_pages(call: Any, cache: Tensor, scale: Any, sequence: Sequence) -> Tensor:
    """Pages that no query sees are not read."""
    size, queries, left = cache.shape[1], sequence.queries.stop - sequence.queries.start, call.options.left
    first = 0 if left is None else max(sequence.length - queries - left, 0) // size
    pages = call.table[sequence.number, : ceil_div(sequence.length, size)] if sequence.length else call.lengths[:0]
    if pages[first:].numel() and not 0 <= pages[first:].min() <= pages[first:].max() < len(cache):
        raise ValueError(f"block_table names a page for sequence {sequence.number} that is not among the {len(cache)}")
    # As bytes, since torch cannot index every float8.
    own = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    tokens = own[pages.clamp(0, len(cache) - 1)].view(cache.dtype).flatten(0, 1)[: sequence.length]
    scale = scale.reshape(-1, 1) if isinstance(scale, Tensor) else scale
    return (tokens.to(torch.promote_types(call.query.dtype, torch.float32)) * scale).to(call.query.dtype)


def _by_heads(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1)[None]


def _by_tokens(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)


def _inputs(call: Any, sequence: Sequence) -> list[Any]:
    """The arguments that both dense operators start with."""
    if call.table is None:
        key, value = call.key[sequence.keys], call.value[sequence.keys]
    else:
        key = _from_pages(call, call.key, call.k_scale, sequence)
        value = _from_pages(call, call.value, call.v_scale, sequence)
    length = torch.full((1,), sequence.length, device=key.device)
    return [*map(_by_heads, (call.query[sequence.queries], key, value)), None, length, call.seed, call.options]


def forward_call(call: Any, sequence: Sequence) -> Attention:
    return Attention(*_inputs(call, sequence), sinks=call.sinks)


def _backward_call(call: Any, sequence: Sequence) -> AttentionBackward:
    dout, out = (_by_heads(tensor[sequence.queries]) for tensor in (call.dout, call.out))
    dlse, lse = (None if tensor is None else tensor[None, :, sequence.queries] for tensor in (call.dlse, call.lse))
    return AttentionBackward(*_inputs(call, sequence), dout, dlse, out, lse, None, False, sinks=call.sinks)


def forward(call: Any) -> tuple[Tensor, Tensor]:
    results = [
        references.forward(forward_call(call, sequence), Region(first_token=sequence.queries.start))
        for sequence in sequences_of(call)
    ]
    return torch.cat([_by_tokens(out) for out, _, _ in results]), torch.cat([lse[0] for _, lse, _ in results], 1)


def backward(call: Any) -> tuple[Tensor | None, ...]:
    results: Any = [
        references.backward(_backward_call(call, sequence), Region(first_token=sequence.queries.start))
        for sequence in sequences_of(call)
    ]
    *gradients, _, dsinks = zip(*results, strict=True)
    shares = None if call.sinks is None else torch.cat(dsinks, 2)[0]
    return *(torch.cat([*map(_by_tokens, pieces)]) for pieces in gradients), shares


def _to_check(call: Any) -> list[Sequence]:
    sequences = sequences_of(call)
    if len(sequences) > FEW_SEQUENCES + 2:
        sequences = [sequences[1], max(sequences, key=lambda one: one.length), *sequences[-2:]]
    return [one for one in sequences if one.queries.stop > one.queries.start]


def _placed(parts: Any, sequence: Sequence) -> Iterator[Any]:
    for part, pieces in parts:
        yield replace(part, region=part.region._replace(first_token=sequence.queries.start)), pieces


def forward_parts(call: Any, out: Tensor, lse: Tensor) -> Iterator[Any]:
    """For `Definition.sample`: the corners of a few sequences."""
    for sequence in _to_check(call):
        own = _by_heads(out[sequence.queries]), lse[None, :, sequence.queries], None
        yield from _placed(forward_call(call, sequence).sample(*own), sequence)


def backward_parts(call: Any, dq: Tensor, dk: Tensor, dv: Tensor, dsinks: Tensor | None) -> Iterator[Any]:
    for sequence in _to_check(call):
        own = map(_by_heads, (dq[sequence.queries], dk[sequence.keys], dv[sequence.keys]))
        shares = None if dsinks is None else dsinks[None, :, sequence.queries]
        yield from _placed(_backward_call(call, sequence).sample(*own, None, shares), sequence)
