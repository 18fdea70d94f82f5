"""Checks a call, and describes it to the tuner and to the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer
from kgen.dtypes import short_name
from kgen.ops.arguments import check_float, check_shape
from kgen.ops.attention.layout import Strided
from kgen.ops.attention.options import LONGEST
from kgen.ops.attention.problems import AttentionProblem
from kgen.ops.pair_attention.shapes import DIMENSIONS
from kgen.primitives.attention.heads import Sizes
from kgen.primitives.attention.scores import Rules
from kgen.primitives.tiles import VECTOR, tag, untag
from kgen.strides import broadcast_strides

LARGEST_HEAD = 128
# Past these the winner no longer changes, and a longer input should not wait for tuning.
MOST_GROUPS, MOST_SHARERS, SHORTEST, LONGEST_TUNED = 512, 32, 32, 1024


@dataclass(frozen=True, kw_only=True)
class PairProblem(AttentionProblem):
    tables: Mapping[str, Strided]
    """The bias and the mask, if given, as kgen.primitives.attention.pairs reads them."""

    @property
    def sharers(self) -> int:
        return untag(self.shape.batch[1])

    def rules_reading(self, tables: Mapping[str, Strided], columns: int) -> Rules:
        operands = {name: table.operand() for name, table in tables.items()}
        return self.rules._replace(**operands, columns=columns)


def _check(
    query: Buffer, key: Buffer, value: Buffer, bias: Buffer | None, mask: Buffer | None, gate: Buffer | None
) -> None:
    known: dict[str, int] = {}
    for (name, letters), buffer in zip(DIMENSIONS.items(), (query, key, value, bias, mask, gate), strict=True):
        if buffer is not None:
            check_shape(name, buffer.shape, " ".join(f"B{letters}"), known)
    check_float("pair_attention", query.dtype)
    for name, buffer in ("key", key), ("value", value), ("gate", gate):
        if buffer is not None and buffer.dtype != query.dtype:
            raise TypeError(f"{name} must have the query's dtype, {query.dtype}, not {buffer.dtype}")
    if bias is not None and bias.dtype not in (torch.float32, query.dtype):
        raise TypeError(f"bias must be float32 or the query's {query.dtype}, not {bias.dtype}")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"mask must be boolean, float32 or the query's {query.dtype}, not {mask.dtype}")
    if not 1 <= known["D"] <= LARGEST_HEAD:
        raise ValueError(f"pair_attention takes head sizes from 1 to {LARGEST_HEAD}, not {known['D']}")
    if (longest := max(known["Q"], known["K"])) > LONGEST:
        raise ValueError(f"pair_attention takes up to {LONGEST} queries or keys, not {longest}")


def describe_pairs(call: Any, per_head: Mapping[str, Any], others: Mapping[str, Any], *last_words: str) -> PairProblem:
    """`per_head` has the further tensors that are laid out as the query or the key is. `last_words` end the layout."""
    bias, mask, options = call.bias, call.mask, call.options
    _check(call.query, call.key, call.value, bias, mask, call.gate)
    buffers = {"q": call.query, "k": call.key, "v": call.value, "gate": call.gate, **per_head}
    tensors = {name: _strided(buffer) for name, buffer in buffers.items() if buffer}
    query, keys = tensors["q"].buffer, tensors["k"].buffer.shape[-2]
    entries, sharers, heads, queries, head_size = query.shape
    tables = {name: as_table(name, buffer) for name, buffer in [("bias", bias), ("mask", mask)] if buffer}
    groups, is_boolean = entries * sharers * heads, mask is not None and mask.dtype == torch.bool
    counts = (tag(entries), tag(sharers)), tag(heads), tag(groups), tag(queries), tag(keys, keys % VECTOR == 0)
    kinds = "".join(tensor.kind for tensor in tensors.values())
    words = {
        f"head={head_size}": True,
        f"strides={kinds}": set(kinds) != {"a"},
        "empty": not groups * queries * keys,
        "ragged": keys % VECTOR != 0,
        **{f"{name}={short_name(table.buffer.dtype)},{table.kind}": True for name, table in tables.items()},
        "gate": "gate" in tensors,
        "tf32": options.tf32,
        **dict.fromkeys(last_words, True),
    }
    return PairProblem(
        dtype=query.dtype,
        sizes={
            "groups": min(groups, MOST_GROUPS),
            "sharers": min(sharers, MOST_SHARERS),
            "queries": min(queries, LONGEST_TUNED),
            "keys": min(max(keys, SHORTEST), LONGEST_TUNED),
        },
        layout=" ".join(word for word, applies in words.items() if applies),
        tensors=tensors,
        others={name: None for name in buffers if name not in tensors} | dict(others),
        tables=tables,
        shape=Sizes(*counts, *map(constexpr, (1, head_size, head_size))),
        rules=Rules(options.scale_for(head_size), REPLACES=constexpr(is_boolean), TF32=constexpr(options.tf32)),
    )


def as_table(name: str, buffer: Buffer) -> Strided:
    entry, sharer, head, query, key = _strided(buffer).strides
    return Strided(buffer, (entry, 0, head, query, key) if name == "bias" else (entry, 0, 0, sharer, key))


def _strided(buffer: Buffer) -> Strided:
    """A size of 1 gets a stride that is as aligned as the others, so that it compiles as larger sizes do."""
    *outer, column = broadcast_strides(buffer)
    unused = 0 if Strided(buffer, (*outer, column)).is_aligned else 1
    return Strided(
        buffer, (*(own if size > 1 else unused for size, own in zip(buffer.shape, outer, strict=False)), column)
    )
