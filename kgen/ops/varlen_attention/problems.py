"""Checks a packed or paged call, and describes it to the tuner and to the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer
from kgen.ops.arguments import check_float, check_shape
from kgen.ops.attention.layout import column_kind, column_of
from kgen.ops.attention.options import LONGEST
from kgen.ops.attention.problems import (
    MOST_KEYS,
    MOST_QUERIES,
    AttentionProblem,
    check_head_sizes,
    layout_of,
    rules_of,
)
from kgen.ops.caches import FLOAT8, check_cache_dtype, scale_argument, scale_words, strided
from kgen.primitives.attention.heads import Pages, Sizes
from kgen.primitives.attention.listing import Batch
from kgen.primitives.tiles import tag, untag

PAGE_MULTIPLE = 16
# With no more rows than this, counting each query once for every head of its group, memory bounds a sequence.
DECODING_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class BatchProblem(AttentionProblem):
    """Its bucket is the same for any lengths: `sizes` only says whether all sequences are decoding."""

    batch: Batch

    @property
    def sequences(self) -> int:
        """With the two gaps, before the first offset and after the last."""
        return untag(self.batch.count) + 2

    @property
    def is_decoding(self) -> bool:
        return self.sizes["queries"] == 1

    @property
    def is_float8(self) -> bool:
        return self.tensors["k"].buffer.dtype == FLOAT8


def decoding_queries(group: int) -> int:
    return max(1, DECODING_ROWS // group)


def check_shapes(call: Any) -> None:
    known: dict[str, int] = {}
    rows = "keys" if call.table is None else "pages page_size"
    check_shape("query", call.query.shape, "tokens heads size", known)
    check_shape("key", call.key.shape, f"{rows} key_heads size", known)
    check_shape("value", call.value.shape, f"{rows} key_heads value_size", known)
    if not known["key_heads"] or not known["heads"] or known["heads"] % known["key_heads"]:
        raise ValueError(f"the key's {known['key_heads']} heads must divide the query's {known['heads']}")
    check_shape("cu_seqlens_q", call.query_offsets.shape, "offsets", known)
    if not known["offsets"]:
        raise ValueError("cu_seqlens_q needs one more offset than there are sequences, and is empty")
    known["sequences"] = known["offsets"] - 1
    if call.lengths is not None:
        check_shape("kv_lengths", call.lengths.shape, "sequences", known)
    if call.table is None:
        if call.key_offsets is None:
            raise ValueError("cu_seqlens_k may be None only with a block_table")
        check_shape("cu_seqlens_k", call.key_offsets.shape, "offsets", known)
        return
    if call.key_offsets is not None or call.lengths is None:
        raise ValueError("with a block_table, kv_lengths gives the keys' lengths, and cu_seqlens_k must be None")
    check_shape("block_table", call.table.shape, "sequences most_pages", known)
    if not known["page_size"] or known["page_size"] % PAGE_MULTIPLE:
        raise ValueError(f"the page size must be a multiple of {PAGE_MULTIPLE}, not {known['page_size']}")


def _check_types(call: Any, integers: Mapping[str, Buffer]) -> None:
    query, key, value = call.query, call.key, call.value
    check_float("varlen_attention", query.dtype)
    if call.table is not None and key.dtype == value.dtype:
        check_cache_dtype(key, query)
    elif not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    for name, buffer in integers.items():
        if buffer.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, not {buffer.dtype}")
    check_head_sizes(query, value)


def describe_batch(call: Any, per_head: Mapping[str, Any], others: Mapping[str, Any], *words: str) -> BatchProblem:
    """`per_head` has the further tensors that are [tokens, heads, size]. `words` end the layout."""
    query, key, value, table = call.query, call.key, call.value, call.table
    given = {"cu_seqlens_q": call.query_offsets, "cu_seqlens_k": call.key_offsets, "kv_lengths": call.lengths}
    _check_types(call, {name: one for name, one in (given | {"block_table": table}).items() if one is not None})
    (queries, heads, head_size), (kv_heads, value_size) = query.shape, value.shape[-2:]
    keys, group = key.shape[0] if table is None else table.shape[1] * key.shape[1], heads // kv_heads
    if (longest := max(keys, queries * group)) > LONGEST:
        raise ValueError(f"varlen_attention takes up to {LONGEST} keys, or queries for each key head, not {longest}")

    pages, columns = None, {name: buffer and column_of(buffer) for name, buffer in given.items()}
    layout = [f"{name}={column_kind(one)}" for name, one in columns.items() if one and column_kind(one) != "int32"]
    if table is not None:
        row_stride, column_stride = (tag(stride, aligned=not stride) for stride in table.stride())
        pages = Pages(table, row_stride, column_stride, tag(key.shape[0]))
        kind = column_kind((table, min(row_stride, column_stride)))
        layout += [f"page={key.shape[1]}", *[f"table={kind}"] * (kind != "int32"), *["float8"] * (key.dtype == FLOAT8)]
    elif call.lengths is not None:
        layout.append("lengths")
    rules = rules_of(call, heads)._replace(
        k_scale=scale_argument("k_scale", call.k_scale, key), v_scale=scale_argument("v_scale", call.v_scale, value)
    )
    if table is None and (rules.k_scale is not None or rules.v_scale is not None):
        raise ValueError("k_scale and v_scale are for a paged cache, and there is no block_table")

    def tagged(count: int) -> int:
        return tag(count, aligned=False) if count else tag(0, aligned=True)

    most = (tagged(min(count, LONGEST)) for count in (call.most_queries, call.most_keys))
    count, totals = tagged(call.query_offsets.shape[0] - 1), (tagged(queries), tagged(keys))
    tensors = {name: strided(buffer) for name, buffer in {"q": query, "k": key, "v": value, **per_head}.items()}
    page_size = None if table is None else constexpr(key.shape[1])
    constants = map(constexpr, (group, head_size, value_size))
    shape = Sizes((tag(1),), tag(kv_heads), tag(kv_heads), *totals, *constants)._replace(pages=pages, PAGE=page_size)
    is_decoding = table is not None and call.most_queries <= decoding_queries(group)
    layout = [layout_of(shape, rules, tensors, None), *layout, *scale_words(rules.k_scale, rules.v_scale), *words]
    return BatchProblem(
        dtype=query.dtype,
        sizes={"groups": kv_heads, "queries": 1 if is_decoding else MOST_QUERIES, "keys": MOST_KEYS},
        layout=" ".join(layout),
        tensors=tensors,
        others={**others, "lse_rest": None, "dmask": None},
        shape=shape,
        rules=rules,
        batch=Batch._make((count, *columns.values(), *totals, *most, rules.left, rules.right, pages, page_size)),
    )
