"""What pair attention adds to attention: a bias that many heads share, a mask that replaces scores, and a gate.

`Sizes.batch` is (B, N), and a group is one head. The N heads with the same bias are its *sharers*.
The bias and the mask are *tables*, with a column for each key: the bias has a row for each query, and the mask one for
each sharer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention import matmul
from kgen.primitives.attention.heads import LIFT, Group, padded, pointers, rows_of
from kgen.primitives.online_softmax import LOG2_E
from kgen.primitives.tiles import untag

PADDED = tl.constexpr(-1e9)
"""The score of a key whose mask is False."""


class PairBlock(NamedTuple):
    """What a program holds: queries or keys from `start` on, of one head, for sharers from `sharer` on."""

    entry: Any
    sharer: Any
    head: Any
    start: Any


@triton.jit
def block_count(length, sizes, BLOCK: tl.constexpr, SHARERS: tl.constexpr):
    matrices = untag(sizes.batch[0]) * untag(sizes.kv_heads)
    return matrices * tl.cdiv(untag(sizes.batch[1]), SHARERS) * tl.cdiv(length, BLOCK)


@triton.jit
def block_of(number, length, sizes, BLOCK: tl.constexpr, SHARERS: tl.constexpr):
    blocks, heads, sets = tl.cdiv(length, BLOCK), untag(sizes.kv_heads), tl.cdiv(untag(sizes.batch[1]), SHARERS)
    own_set = number // blocks // heads
    return PairBlock(own_set // sets, own_set % sets * SHARERS, number // blocks % heads, number % blocks * BLOCK)


@triton.jit
def group_of(block, index, sizes):
    """Past the last sharer this is the last again, whose values are then stored twice."""
    count = untag(sizes.batch[1])
    sharer = tl.minimum(block.sharer + index, count - 1)
    number = (block.entry * count + sharer) * untag(sizes.kv_heads) + block.head
    return Group(number, (block.entry, sharer), block.head, ())


@triton.jit
def queries_from(first, offsets, group, sizes):
    return rows_of(group, 0, first + offsets, first, first + offsets.numel, sizes)


@triton.jit
def _tile_pointers(operand, group, first_row, first_column, row, column):
    """Offsets within the tile come first, so that a loop computes them once and then adds a scalar."""
    corner = tl.cast(first_row, tl.int64) * untag(operand.row_stride - LIFT)
    corner += tl.cast(first_column, tl.int64) * untag(operand.column_stride - LIFT)
    return pointers(operand, group, group.kv_head, row, column) + corner


@triton.jit
def load_both(one, other, group, first, end, sizes, COUNT: tl.constexpr):
    """COUNT rows of a head of two operands. Those from `end` on, and the padding of each, are zero."""
    row, column = tl.arange(0, COUNT)[:, None], tl.arange(0, padded(sizes.HEAD))[None, :]
    live = (row < end - first) & (column < sizes.HEAD)
    return (
        tl.load(_tile_pointers(one, group, first, 0, row, column), live, 0),
        tl.load(_tile_pointers(other, group, first, 0, row, column), live, 0),
    )


@triton.jit
def load_bias(group, first_query, first_key, query, key, sizes, rules):
    """`query` and `key` count from the firsts, each along its own axis."""
    if rules.bias is None:
        bias = 0.0
    else:
        live = (query < untag(sizes.queries) - first_query) & (key < untag(rules.columns) - first_key)
        bias = tl.load(_tile_pointers(rules.bias, group, first_query, first_key, query, key), live, 0)
    return bias


@triton.jit
def load_marks(group, first_key, key, sizes, rules, FALSE: tl.constexpr):
    """The mask as one float32 *mark* for each key.

    That is an additive mask's value, or for a boolean one 0 or FALSE. Past the last key it is -inf.
    """
    if rules.mask is None:
        marks = 0.0
    else:
        place = _tile_pointers(rules.mask, group, 0, first_key, group.batch[1], key)
        mask = tl.load(place, key < untag(rules.columns) - first_key, 0)
        marks = mask.to(tl.float32) if mask.dtype.is_floating() else tl.where(mask, 0.0, FALSE)
    return tl.where(key < untag(sizes.keys) - first_key, marks, -float("inf"))


@triton.jit
def dot(a, b, accumulator, rules):
    """Torch's own float32 error is so small at these head sizes that only the finer product stays near it."""
    return matmul.dot(a, b, accumulator, rules.TF32, True)


@triton.jit
def scored(products, bias, marks, rules):
    """s = scale * q . k + bias. A key's mark is then added to s or, from a boolean mask, replaces it."""
    scores = products * rules.scale
    if rules.bias is not None:
        scores += bias.to(tl.float32)
    return tl.where(marks == 0, scores, marks) if rules.REPLACES else scores + marks


@triton.jit
def recomputed(scores, lse, lse_rest):
    """p = exp(s - lse - lse_rest). In a row that is all masked, lse is PADDED and `lse_rest` is log(row_sum)."""
    return tl.exp2((scores - lse) * LOG2_E - lse_rest * LOG2_E)


@triton.jit
def sigmoids(gate):
    """sigmoid(gate) and 1 - sigmoid(gate), neither by subtracting."""
    gate = gate.to(tl.float32)
    small = tl.exp2(-tl.abs(gate) * LOG2_E)
    larger = 1 / (1 + small)
    return tl.where(gate >= 0, larger, small * larger), tl.where(gate >= 0, small * larger, larger)
