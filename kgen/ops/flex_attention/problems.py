"""Checks a call, and describes it to the tuner and to the kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from kgen.autotune import Buffer
from kgen.dtypes import short_name
from kgen.fusion.scores.codegen import Helpers, helpers_of, traits_of
from kgen.fusion.scores.formula import POSITIONS
from kgen.ops.arguments import check_shape
from kgen.ops.attention.op import Attention
from kgen.ops.attention.problems import AttentionProblem, describe_attention
from kgen.ops.flex_attention import block_masks
from kgen.ops.flex_attention.captures import Closure
from kgen.primitives.attention.block_map import BlockMap
from kgen.primitives.attention.captured import Captured, marked
from kgen.strides import broadcast_strides

# Marking takes two bits.
LARGEST_INTEGER = 2**61 - 1
# The host cannot know how many blocks are partial, so there is room for a bit for every score. Few queries need none.
MOST_BIT_BYTES, MOST_DECODED = 128 << 20, 32
# So few operations cost less than making the bits, unless a score_mod needs their registers.
MOST_INLINE_OPERATIONS = 3


@dataclass(frozen=True, kw_only=True)
class FlexProblem(AttentionProblem):
    lists: Sequence[tuple[Buffer, Buffer]]
    """The BlockMask's."""
    add_gradients: Any
    starts: tuple[int, ...]
    """Where each captured tensor's gradient lies among them all. They are marked."""
    sums_in_order: bool


def check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    known: dict[str, int] = {}
    check_shape("query", query.shape, "batch heads queries size", known)
    check_shape("key", key.shape, "key_batch key_heads keys size", known)
    check_shape("value", value.shape, "key_batch key_heads keys value_size", known)
    heads, key_heads = known["heads"], known["key_heads"]
    if known["key_batch"] not in (1, known["batch"]):
        raise ValueError(f"the key's batch must be 1 or the query's {known['batch']}, not {known['key_batch']}")
    if heads != key_heads and not (enable_gqa and key_heads and heads % key_heads == 0):
        needed = "must divide" if enable_gqa else "need enable_gqa=True beside"
        raise ValueError(f"the key's {key_heads} heads {needed} the query's {heads}")


def _check(closure: Closure, extents: Sequence[int]) -> None:
    """Of the indices, only those that are computed can leave their tensor unnoticed until the kernel runs."""
    formula = closure.formula
    given = [(one.dtype, one.ndim) for one in closure.tensors]
    if given != [one[1:] for one in formula.tensors] or len(closure.values) != len(given) + len(formula.numbers):
        raise ValueError(f"the captured tensors and numbers are not those of {formula.name}")
    if any(abs(number) > LARGEST_INTEGER for number in closure.integers):
        raise ValueError(f"{formula.name} may capture integers up to 2^61, not {max(closure.integers, key=abs)}")
    values = dict(zip(formula.captured, closure.values, strict=True))
    for name, dim, index in formula.plain_indices():
        if index in POSITIONS:
            last, label = extents[POSITIONS.index(index)] - 1, f"{index.value} up to "
        else:
            last, label = index.value if index.op == "constant" else values[index.value], ""
        if all(extents) and not -(size := values[name].shape[dim]) <= last < size:
            raise IndexError(
                f"{formula.name} indexes {name} with {label}{last}, but its dimension {dim} has size {size}"
            )


def _bound(closure: Closure, extents: Sequence[int], wanted: Sequence[int] = ()) -> tuple[Helpers, Any]:
    """The function's code, and the values that it takes."""
    _check(closure, extents)
    traits = traits_of(closure.formula, closure.tensors, closure.integers, extents)
    traits = traits._replace(wanted=tuple(place in wanted for place in range(len(closure.tensors))))
    tensors = [
        Captured(one, *((*map(marked, numbers), marked(0)) for numbers in (one.shape, one.stride())))
        for one in closure.tensors
    ]
    values = *tensors, *map(float, closure.floats), *map(marked, closure.integers)
    return helpers_of(closure.formula, traits), values or None


def _mask_matrices(call: Any, score: Closure | None, mask: Closure) -> Any:
    """None where the attention kernels should call the mask_mod themselves."""
    if not score and not mask.tensors and sum(bool(one.args) for one in mask.formula.nodes) <= MOST_INLINE_OPERATIONS:
        return None
    (*sizes, queries, _), keys, listed = call.query.shape, call.key.shape[2], block_masks.map_shape(call)
    batch, heads = (size if one in mask.formula.nodes else own for one, size, own in zip(POSITIONS, sizes, listed))  # noqa: B905
    most_bytes = max(MOST_BIT_BYTES, call.query.numel() * call.query.element_size())
    return (batch, heads) if queries > MOST_DECODED and batch * heads * queries * keys <= 8 * most_bytes else None


def describe_flex(
    call: Any,
    per_head: Mapping[str, Any],
    others: Mapping[str, Any],
    *,
    maxima: Buffer | None = None,
    wanted: Sequence[int] = (),
) -> FlexProblem:
    dense = Attention(call.query, call.key, call.value, None, None, call.seed, call.options)
    problem = describe_attention(dense, per_head, others)
    (score, mask), extents = call.closures(), (*call.query.shape[:3], call.key.shape[2])
    rules, words, add_gradients = problem.rules._replace(maxima=maxima), [problem.layout], None
    if score:
        helpers, values = _bound(score, extents, wanted)
        rules = rules._replace(SCORE_MOD=constexpr(helpers.functions.value), score_values=values)
        rules, add_gradients = rules._replace(UNSCALED=constexpr(False)), helpers.functions.add_gradients
        words.append(f"score_mod={helpers.name}")
    matrices = mask and _mask_matrices(call, score, mask)
    if mask:
        helpers, values = _bound(mask, extents)
        kinds = Buffer(block_masks.map_shape(call), torch.int8)
        strides = map(marked, broadcast_strides(kinds)[:3])
        height, width = call.block_size
        rules = rules._replace(MASK_MOD=constexpr(helpers.functions.value), mask_values=values)
        rules = rules._replace(blocks=BlockMap(kinds, *strides), BLOCK_QUERIES=constexpr(height))
        rules = rules._replace(BLOCK_KEYS=constexpr(width))
        words += [f"mask_mod={helpers.name}", f"blocks={height}x{width}", *["bits"] * bool(matrices)]
        words += ["by_head"] * (kinds.shape[1] > 1 and problem.group > 1)
        words += [f"lists={','.join(short_name(one.dtype) for pair in block_masks.lists_of(call) for one in pair)}"]
    in_order = bool(wanted) and torch.are_deterministic_algorithms_enabled()
    flags = {"dlse": others.get("dlse"), "maxima": maxima, "in_order": in_order}
    words += [word for word, applies in flags.items() if applies]
    counts = (one.numel() * (place in wanted) for place, one in enumerate(call.captured))
    return FlexProblem(
        **{name: getattr(problem, name) for name in ("dtype", "sizes", "tensors", "others", "shape")},
        layout=" ".join(words),
        rules=rules,
        mask_matrices=matrices,
        lists=block_masks.lists_of(call),
        add_gradients=add_gradients,
        starts=tuple(map(marked, accumulate(counts, initial=0))),
        sums_in_order=in_order,
    )
