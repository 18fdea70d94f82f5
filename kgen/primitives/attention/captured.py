"""Reads the tensors and numbers that a user's score or mask function captures, and adds up the tensors' gradients."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.tiles import untag


class Captured(NamedTuple):
    ptr: Any
    sizes: Any
    strides: Any


class Sums(NamedTuple):
    """Where gradients go. To repeat exactly they are added as integers, in units that a first pass has to find."""

    ptr: Any
    largest: Any = None
    """Points to the largest magnitude of a term. In the first pass there is no `ptr`."""
    headroom: Any = None
    """The integer that stands for that magnitude."""


class Target(NamedTuple):
    """Of one tile's gradients."""

    sums: Any
    starts: Any
    """Where each tensor lies in a copy of the sums. They are marked."""
    copy: Any
    is_live: Any
    """The other scores are hidden, and need not have a gradient."""


def marked(number: int) -> int:
    """As `tag` in kgen.primitives.tiles, for an integer that may be 0."""
    return 4 * number + 3


@triton.jit
def integer(number):
    return untag(untag(number))


@triton.jit
def tensor(given, HAS_DENSE_ROWS: tl.constexpr, IS_LARGE: tl.constexpr):
    """From a Captured whose integers are marked. Its tuples end in a spare number, so that none is empty."""
    TYPE: tl.constexpr = tl.int64 if IS_LARGE else tl.int32
    sizes, strides = (), ()
    for dim in tl.static_range(len(given[1]) - 1):
        sizes += (integer(given[1][dim]).to(TYPE),)
        strides += (tl.cast(1 if HAS_DENSE_ROWS and dim == len(given[1]) - 2 else integer(given[2][dim]), TYPE),)
    return Captured(given[0], sizes, strides)


@triton.jit
def within(index, size):
    """One comparison: as an unsigned number, a negative index is huge."""
    TYPE: tl.constexpr = tl.uint32 if index.dtype == tl.int32 and size.dtype == tl.int32 else tl.uint64
    return index.to(size.dtype if index.dtype == tl.int32 else index.dtype).to(TYPE) < size.to(TYPE)


@triton.jit
def load(tensor, indices, is_inside):
    place = tensor.ptr
    for dim in tl.static_range(len(indices)):
        place += indices[dim] * tensor.strides[dim]
    TYPE: tl.constexpr = tensor.ptr.dtype.element_ty
    if TYPE.is_floating():
        value = tl.where(is_inside, tl.load(place, is_inside).to(tl.float32), float("nan"))
    elif tl.int1 == TYPE or tl.int64 == TYPE:
        value = tl.load(place, is_inside, 0)
    else:
        value = tl.load(place, is_inside, 0).to(tl.int32)
    return value


@triton.jit
def add_at(target, PLACE: tl.constexpr, tensor, indices, is_inside, tile):
    """Adds a tile of gradients at these indices of the tensor in this PLACE among the captured ones.

    Additions to one address wait for each other, so the tile is first summed wherever its addresses are the same.
    """
    start, number = target.copy + integer(target.starts[PLACE]), tl.zeros([1, 1], tl.int64)
    for dim in tl.static_range(len(indices)):
        number = number * tensor.sizes[dim] + indices[dim]
    tile, number = tl.where(target.is_live & is_inside, tile, 0.0), tl.where(is_inside, number, 0)
    for axis in tl.static_range(2):
        if number.shape[axis] == 1:
            tile = tl.sum(tile, axis, keep_dims=True)
    first = tl.min(number)
    if first == tl.max(number):
        _add(target.sums, start + first, tl.sum(tile))
    else:
        _add(target.sums, start + number, tile)


@triton.jit
def _add(sums, number, terms):
    if sums.largest is None:
        tl.atomic_add(sums.ptr + number, terms, terms != 0, sem="relaxed")
    elif sums.ptr is None:
        # As integers, magnitudes keep their order, and NaN is the largest.
        bits = terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.atomic_max(sums.largest, tl.max(bits) if len(bits.shape) else bits, sem="relaxed")
    else:
        units = terms / tl.load(sums.largest).to(tl.float32, bitcast=True) * sums.headroom
        tl.atomic_add(sums.ptr + number, units.to(tl.int64), terms != 0, sem="relaxed")


@triton.jit(do_not_specialize=["count", "copies"])
def finish_sums(sums, gradients, count, copies, TILE: tl.constexpr):
    """Programs add into different copies of the sums, so that fewer wait. This adds those together."""
    number = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], sums.ptr.dtype.element_ty)
    for copy in range(copies):
        total += tl.load(sums.ptr + copy * count.to(tl.int64) + number, number < count, 0)
    if sums.largest is not None:
        total = total.to(tl.float32) / sums.headroom * tl.load(sums.largest).to(tl.float32, bitcast=True)
    tl.store(gradients + number, total, number < count)
