# Rendered from kgen/templates/write_cache.py.jinja by `kgen generate`. Do not edit.
"""Stores the float32 keys and values of new tokens in their slots of a paged cache."""

import triton
import triton.language as tl

from kgen.primitives.assertions import require
from kgen.primitives.attention import heads
from kgen.primitives.attention.scores import of_head
from kgen.primitives.rounding import narrowed, saturated
from kgen.primitives.tiles import untag


@triton.jit
def _copy(tokens, cache, scale, token, page, row, head, live, SIZE: tl.constexpr):
    values = heads.load(tokens, heads.Group(page, (page * 0,), head, ()), head, token, live, SIZE)
    DTYPE: tl.constexpr = cache.ptr.dtype.element_ty
    if scale is not None:
        # A true division, so that the cache holds the bits that torch would give.
        values = tl.div_rn(values.to(tl.float32), tl.broadcast_to(of_head(scale, head), values.shape))
        values = saturated(values, DTYPE) if DTYPE.is_fp8() else narrowed(values, DTYPE)
    column = tl.arange(0, heads.padded(SIZE))[None, :]
    places = heads.pointers(cache, heads.Group(page, (page,), head, ()), head, row, column)
    tl.store(places, values, live & (column < SIZE))


@triton.jit
def write_cache_by_rows_fp32(
    key, value, key_cache, value_cache, slots, k_scale, v_scale, sizes, slot_count,
    PAGE: tl.constexpr, ROWS: tl.constexpr,
):
    """A program takes ROWS pairs of a token and a head. `slots` is a (pointer, stride), and integers are tagged."""
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = pair // untag(sizes.kv_heads), (pair % untag(sizes.kv_heads)).to(tl.int32)
    slot = tl.load(slots[0] + token * untag(slots[1]), token < untag(sizes.keys), -1).to(tl.int64)
    require((slot >= -1) & (slot < untag(slot_count)), "slot_mapping names a slot that is not in the cache")
    live, page, row = (slot >= 0) & (slot < untag(slot_count)), (slot // PAGE).to(tl.int32), slot % PAGE
    _copy(key, key_cache, k_scale, token, page, row, head, live, sizes.HEAD)
    _copy(value, value_cache, v_scale, token, page, row, head, live, sizes.VALUE_HEAD)
