# Rendered from kgen/templates/pair_attention.py.jinja by `kgen generate`. Do not edit.
"""Gated attention with a pair bias over bfloat16, for any GPU from sm_80 on.

A program holds ROWS queries of one head, and takes the keys KEYS at a time. No score is written to memory.
kgen.primitives.attention.pairs defines sharers, tables and marks.
"""

import triton
import triton.language as tl

from kgen.primitives.attention import heads, pairs, weights
from kgen.primitives.attention.pairs import dot
from kgen.primitives.tiles import untag


@triton.jit
def pair_attention_online_bf16(q, k, v, gate, out, lse, lse_rest, sizes, rules, ROWS: tl.constexpr, KEYS: tl.constexpr):
    block = pairs.block_of(tl.program_id(0), untag(sizes.queries), sizes, ROWS, 1)
    group, query, key = pairs.group_of(block, 0, sizes), tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[None, :]
    rows = pairs.queries_from(block.start, query, group, sizes)
    q_tile = heads.load_rows(q, rows, sizes.HEAD)
    acc, row_max, row_sum = weights.initial_state(sizes, ROWS)
    for start in range(0, untag(sizes.keys), KEYS):
        k_tile, v_tile = pairs.load_both(k, v, group, start, untag(sizes.keys), sizes, KEYS)
        bias = pairs.load_bias(group, block.start, start, query, key, sizes, rules)
        marks = pairs.load_marks(group, start, key, sizes, rules, pairs.PADDED)
        # s = mask(scale * q @ k.T + bias)
        scores = pairs.scored(dot(q_tile, k_tile.T, None, rules), bias, marks, rules)
        # p = exp(s - row_max), under the new row_max
        p, rescale, row_max, row_sum = weights.fold(scores, row_max, row_sum, rules)
        acc = dot(p, v_tile, acc * rescale[:, None], rules)  # acc = acc * rescale + p @ v
    # out = acc / row_sum * sigmoid(gate)
    acc *= weights.normaliser(row_sum, rules)[:, None]
    if gate is not None:
        acc *= pairs.sigmoids(heads.load_rows(gate, rows, sizes.HEAD))[0]
    heads.store_rows(out, rows, acc, sizes.HEAD)
    weights.store_lse(lse, lse_rest, rows, row_max[:, None], row_sum[:, None], sizes, rules)


@triton.jit
def pair_attention_repack_bf16(source, target, shape, SIDE: tl.constexpr):
    """Copies a table of `shape` [heads, rows, keys, padded keys] for each batch entry, so that its rows are aligned."""
    count, length, keys, columns = [untag(size) for size in shape]
    across, down = tl.cdiv(columns, SIDE), tl.cdiv(length, SIDE)
    # Heads come first: in a bias that a linear layer made, they are next to each other.
    head, tile = tl.program_id(0) % count, tl.program_id(0) // count
    group = heads.Group(head, (tile // across // down, head * 0), head, ())
    row, key = tile // across % down * SIDE + tl.arange(0, SIDE)[:, None], tile % across * SIDE + tl.arange(0, SIDE)
    values = tl.load(heads.pointers(source, group, head, row, key[None, :]), (row < length) & (key < keys)[None, :], 0)
    tl.store(heads.pointers(target, group, head, row, key[None, :]), values, (row < length) & (key < columns)[None, :])
