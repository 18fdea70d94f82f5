"""Describes a call to the tuner and to the kernels. Its tensors are in the form of kgen.ops.attention.shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.language import constexpr

from kgen.autotune import Buffer, Problem
from kgen.dtypes import short_name
from kgen.ops.arguments import check_float
from kgen.ops.attention.layout import Strided, column_kind, column_of, merge_batch
from kgen.ops.attention.options import LONGEST, SMALLEST, Options
from kgen.primitives.attention.band import Lengths
from kgen.primitives.attention.dropout import DRAW_BITS, Dropout
from kgen.primitives.attention.heads import Sizes
from kgen.primitives.attention.scores import Rules
from kgen.primitives.tiles import tag, untag

LARGEST_HEADS = {torch.float16: 512, torch.bfloat16: 512, torch.float32: 256}
# Past these the winner no longer changes, and a longer input should not wait for tuning.
MOST_GROUPS, MOST_QUERIES, MOST_KEYS, FEWEST_KEYS = 1024, 8192, 32768, 32


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    tensors: Mapping[str, Strided]
    """Those that are [*batch, heads, rows, columns], by the kernels' names for them."""
    others: Mapping[str, Buffer | None]
    shape: Sizes
    rules: Rules
    deterministic: bool = True
    """False lets a backward variant add into dQ in any order."""
    mask_matrices: tuple[int, int] | None = None
    """The [batch, heads] over which a mask_mod differs, if it is to be turned into bits."""

    @property
    def groups(self) -> int:
        return untag(self.shape.groups)

    @property
    def group(self) -> int:
        return self.shape.GROUP.value

    @property
    def queries(self) -> int:
        return untag(self.shape.queries)

    @property
    def keys(self) -> int:
        return untag(self.shape.keys)

    def arguments(self, *names: str) -> dict[str, object]:
        """For a kernel: these tensors, and what every kernel takes."""
        found = {name: self.tensors[name].operand() if name in self.tensors else self.others[name] for name in names}
        return found | {"sizes": self.shape, "rules": self.rules}


def check_head_sizes(query: Buffer, value: Buffer) -> None:
    largest, dtype = LARGEST_HEADS[query.dtype], short_name(query.dtype)
    for name, size in ("query", query.shape[-1]), ("value", value.shape[-1]):
        if size > largest:
            raise ValueError(f"attention takes head sizes up to {largest} in {dtype}, and the {name}'s is {size}")


def _check(query: Buffer, key: Buffer, value: Buffer, mask: Buffer | None, lengths: Buffer | None) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value must have one dtype, not {query.dtype}, {key.dtype} and {value.dtype}")
    check_float("attention", query.dtype)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attn_mask must be boolean, float32 or the query's {query.dtype}, not {mask.dtype}")
    if lengths is not None and lengths.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"kv_lengths must be int32 or int64, not {lengths.dtype}")
    check_head_sizes(query, value)
    if (longest := max(key.shape[-2], query.shape[-2] * query.shape[-3] // max(key.shape[-3], 1))) > LONGEST:
        raise ValueError(f"attention takes up to {LONGEST} keys, or queries for each key head, not {longest}")


def describe_attention(
    call: Any, per_head: Mapping[str, Any], others: Mapping[str, Any], *words: str, deterministic: bool = True
) -> AttentionProblem:
    """`per_head` has the further tensors that are [*batch, heads, rows, columns]. `words` end the layout."""
    query, key, value, mask, lengths, _, options, *_ = call
    _check(query, key, value, mask, lengths)
    buffers = {"q": query, "k": key, "v": value, **per_head}
    (heads, queries, head_size), (kv_heads, keys, value_size) = query.shape[-3:], value.shape[-3:]
    group, groups = heads // kv_heads if kv_heads else 1, math.prod(value.shape[:-2])
    if mask is not None:
        buffers = buffers | {"mask": mask}
    if lengths is not None:
        per_head = replace(lengths, shape=(*lengths.shape, 1, 1, 1), strides=(*lengths.stride(), 0, 0, 0))
        buffers = buffers | {"lengths": per_head}
    batch, tensors = merge_batch(query.shape, buffers)
    strided_mask, strided_lengths = tensors.pop("mask", None), tensors.pop("lengths", None)

    rules = rules_of(call, heads, is_additive=mask is not None and mask.dtype.is_floating_point)._replace(
        mask=strided_mask and strided_mask.operand(),
        lengths=strided_lengths and Lengths(lengths, strided_lengths.operand().strides[:-1]),
        MASK_PER_KEY=constexpr(strided_mask is not None and _serves_a_group(strided_mask, group)),
    )
    tagged_keys = tag(keys, aligned=strided_mask is not None and strided_mask.is_aligned)
    counts = tuple(map(tag, batch)), tag(kv_heads), tag(groups), tag(queries), tagged_keys
    shape = Sizes(*counts, *map(constexpr, (group, head_size, value_size)))
    sizes = {"groups": min(groups, MOST_GROUPS), "queries": min(queries, MOST_QUERIES)}
    sizes["keys"] = min(max(keys, FEWEST_KEYS), MOST_KEYS)
    if options.left is not None and options.right is not None:
        sizes["window"] = min(options.left + options.right + 1, sizes["keys"])
    return AttentionProblem(
        dtype=query.dtype,
        sizes=sizes,
        layout=" ".join([layout_of(shape, rules, tensors, strided_mask), *words, *["unordered"] * (not deterministic)]),
        tensors=tensors,
        others=others,
        shape=shape,
        rules=rules,
        deterministic=deterministic,
    )


def rules_of(call: Any, heads: int, *, is_additive: bool = False) -> Rules:
    """From the call's options, seed and sinks."""
    query, options, sinks = call.query, call.options, call.sinks
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks must have one score for each of the {heads} query heads, not {list(sinks.shape)}")
    if sinks is not None:
        check_float("sinks", sinks.dtype)
    scale = options.scale_for(query.shape[-1])
    unscaled = query.dtype != torch.float32 and scale >= SMALLEST and not is_additive and options.softcap is None
    return Rules(
        scale=scale,
        softcap=options.softcap,
        left=None if options.left is None else tag(options.left),
        right=None if options.right is None else tag(options.right),
        dropout=call.seed and Dropout(call.seed, tag(dropout_threshold(options)), options.boost),
        BOTTOM_RIGHT=constexpr(options.bottom_right),
        UNSCALED=constexpr(unscaled),
        EXACT=constexpr(query.dtype == torch.float32),
        TF32=constexpr(options.tf32),
        sinks=sinks and column_of(sinks),
    )


def dropout_threshold(options: Options) -> int:
    return round(options.dropout_p * 2**DRAW_BITS.value)


def _serves_a_group(mask: Strided, group: int) -> bool:
    *_, head_stride, row_stride, _ = mask.strides
    return row_stride == 0 and (head_stride == 0 or group == 1)


def layout_of(shape: Sizes, rules: Rules, tensors: Mapping[str, Strided], mask: Strided | None) -> str:
    """All that changes the compiled kernels. In `strides`, each tensor's rows are aligned, unaligned or strided."""
    kinds, head, value_head = "".join(one.kind for one in tensors.values()), shape.HEAD.value, shape.VALUE_HEAD.value
    words = {
        f"head={head}": True,
        f"value={value_head}": value_head != head,
        f"group={shape.GROUP.value}": shape.GROUP.value > 1,
        f"batch_dims={len(shape.batch)}": len(shape.batch) > 1,
        f"strides={kinds}": set(kinds) != {"a"},
        "left": rules.left is not None,
        "causal" if rules.right == tag(0) else "right": rules.right is not None,
        "bottom_right": rules.BOTTOM_RIGHT.value,
        "softcap": rules.softcap is not None,
        "dropout": rules.dropout is not None,
        "scale<=0": rules.scale < SMALLEST,
        "tf32": rules.TF32.value,
    }
    if rules.lengths is not None:
        words[f"lengths={short_name(rules.lengths.ptr.dtype)}"] = True
    if rules.sinks is not None:
        words[f"sinks={column_kind(rules.sinks)}"] = True
    if mask is not None:
        extent = "keys" if rules.MASK_PER_KEY.value else "scores"
        words[f"mask={short_name(mask.buffer.dtype)},{extent},{mask.kind}"] = True
    return " ".join(word for word, applies in words.items() if applies)
