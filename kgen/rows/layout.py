"""Arranges tensors of any rank and strides as rows, so that kernels read them where they lie."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from kgen.autotune import Buffer
from kgen.primitives.tiles import PEEL, UNIT_STRIDE, VECTOR, Operand, Shape, tag
from kgen.strides import broadcast_strides

# Shorter unaligned rows are as fast with narrow accesses.
LONGEST_UNPEELED = 2048
# A run with fewer rows, and too few elements for a warp, takes in a batch dimension at the price of a division.
SHORTEST_RUN, SMALLEST_TILE = 16, 512

FLAGS = {False: tl.constexpr(False), True: tl.constexpr(True)}


class Axis(NamedTuple):
    size: int
    strides: Mapping[str, int]
    """By operand."""


@dataclass(frozen=True)
class Layout:
    """The words are those of kgen/primitives/tiles.py."""

    batch: int
    rows: int
    n: int
    inner: bool
    """The first operand's rows run along memory."""
    crosswise: bool
    """Some operand's rows run across memory, so a tile needs many of them to fill its sectors."""
    vectorised: bool
    rows_aligned: bool
    """Some operand whose rows run across memory takes wide accesses, whatever the others do."""
    shape: Shape
    operands: Mapping[str, Operand]
    name: str
    """All of the above that Triton compiles for."""


class Axes(NamedTuple):
    batch: list[Axis]
    run: list[Axis]
    reduced: list[Axis]


def arrange(
    shape: Sequence[int],
    dims: Collection[int],
    buffers: Mapping[str, Buffer],
    per_row: Collection[str] = (),
    *,
    may_peel: bool = True,
) -> Layout:
    """`buffers` broadcast to `shape`, except those named in `per_row`, which have one value for each row."""
    full = [name for name in buffers if name not in per_row]
    strides = {
        name: _per_row_strides(buffer, shape, dims) if name in per_row else _broadcast_strides(buffer, shape)
        for name, buffer in buffers.items()
    }
    batch, run, reduced = axes = _group_axes(shape, dims, strides, full)
    rows, n, every_axis = _length(run), _length(reduced), [*batch, *run, *reduced]

    # The axis along which each operand is contiguous, of the two that a tile's threads can follow.
    unit = {name: axis for axis in (run[-1], reduced[-1]) for name in full if axis.strides[name] == 1}
    along = {name for name in unit if unit[name] is reduced[-1]}
    aligned = {name for name in unit if _is_aligned(name, buffers[name], unit[name], every_axis)}
    peeled = _peeled(axes, buffers, full) if may_peel and len(along) == len(full) > len(aligned) else set()
    narrow = set() if peeled or (aligned & along) else along
    rows_aligned, n_aligned = bool(aligned - along), bool(aligned & along)

    def tagged(name: str, axes: Sequence[Axis]) -> tuple[Any, ...]:
        contiguous, vouched = unit.get(name), name in aligned
        return tuple([UNIT_STRIDE if axis is contiguous else tag(axis.strides[name], vouched) for axis in axes])

    def kind(name: str) -> str:
        shifted = " shifted" if buffers[name].misalignment else ""
        if name not in unit:
            return "strided" + shifted
        suffix = " peeled" if name in peeled else "" if name in aligned else shifted or " unaligned"
        return ("inner" if name in along else "non-inner") + suffix

    first = full[0]
    inner = first in along if first in unit else rows == 1 or reduced[-1].strides[first] < run[-1].strides[first]
    words = [kind(first), *(f"{name}={kind(name)}" for name in full[1:] if kind(name) != kind(first))]
    words += [f"{group}_dims={len(members)}" for group, members in zip(Axes._fields, axes, strict=True) if members[1:]]
    return Layout(
        batch=_length(batch),
        rows=rows,
        n=n,
        inner=inner,
        crosswise=len(along) < len(unit) or not inner,
        vectorised=bool(peeled) or len(aligned) == len(full),
        rows_aligned=rows_aligned,
        shape=Shape(
            batch=_tagged_sizes(batch, False),
            run=_tagged_sizes(run, rows_aligned),
            rows=tag(rows, rows_aligned),
            reduced=_tagged_sizes(reduced, n_aligned),
            n=tag(n, n_aligned),
        ),
        operands={
            name: Operand(
                buffer,
                tagged(name, batch + run),
                tagged(name, reduced),
                PEELED=FLAGS[name in peeled],
                NARROW=FLAGS[name in narrow],
            )
            for name, buffer in buffers.items()
        },
        name=", ".join(words),
    )


def _group_axes(
    shape: Sequence[int], dims: Collection[int], strides: Mapping[str, Sequence[int]], full: Sequence[str]
) -> Axes:
    axes = [Axis(size, {name: own[dim] for name, own in strides.items()}) for dim, size in enumerate(shape)]
    reduced = _merged([axis for dim, axis in enumerate(axes) if dim in dims], full[-1])
    batch = _merged([axis for dim, axis in enumerate(axes) if dim not in dims], full[-1])
    run = [batch.pop(_tile_axis(batch, full))] if batch else []
    if batch and run[0].size < SHORTEST_RUN and run[0].size * _length(reduced) < SMALLEST_TILE:
        run.insert(0, batch.pop())
    # An empty group gets an axis of one element. Its stride is never used, and is picked not to spoil the alignment.
    return Axes(
        batch or [Axis(1, dict.fromkeys(strides, VECTOR))],
        run or [Axis(1, dict.fromkeys(strides, VECTOR))],
        reduced or [Axis(1, dict.fromkeys(strides, 1))],
    )


def _length(axes: Sequence[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def _tagged_sizes(axes: Sequence[Axis], last_is_aligned: bool) -> tuple[int, ...]:
    return (*[tag(axis.size) for axis in axes[:-1]], tag(axes[-1].size, last_is_aligned))


def _peeled(axes: Axes, buffers: Mapping[str, Buffer], names: Sequence[str]) -> set[str]:
    """The operands whose rows start as far off the grid as the first's, or none if the rows are not to be peeled."""
    if len(axes.reduced) > 1 or axes.reduced[0].size <= LONGEST_UNPEELED or buffers[names[0]].misalignment:
        return set()
    strides = {name: [axis.strides[name] for axis in axes.batch + axes.run] for name in names}
    grids = {name: (buffers[name].misalignment, [one % PEEL.value for one in strides[name]]) for name in names}
    alike = {name for name in names if grids[name] == grids[names[0]]}
    # A broadcast operand may be a weight, which is read by its columns, and those are counted from the row's start.
    return set() if any(0 in strides[name] for name in names if name not in alike) else alike


def _broadcast_strides(buffer: Buffer, shape: Sequence[int]) -> list[int]:
    own = buffer.shape
    if own != shape and (
        len(own) > len(shape) or any(size not in (1, shape[-at]) for at, size in enumerate(own[::-1], 1))
    ):
        raise ValueError(f"a tensor of shape {list(own)} does not broadcast to the first input's {list(shape)}")
    return [0] * (len(shape) - buffer.ndim) + [*broadcast_strides(buffer)]


def _per_row_strides(buffer: Buffer, shape: Sequence[int], dims: Collection[int]) -> list[int]:
    """The buffer may have kept the reduced dimensions or not."""
    kept = [size for dim, size in enumerate(shape) if dim not in dims]
    if buffer.ndim == len(shape) and all(size == 1 for dim, size in enumerate(buffer.shape) if dim in dims):
        return _broadcast_strides(buffer, shape)
    if [*buffer.shape] != kept:
        raise ValueError(f"a tensor with one value for each row must have the shape {kept}, not {list(buffer.shape)}")
    strides = iter(buffer.stride())
    return [0 if dim in dims else next(strides) for dim in range(len(shape))]


def _merged(axes: Sequence[Axis], leader: str) -> list[Axis]:
    """In the leader's memory order, with neighbours joined where every operand steps through both as through one."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size != 1), key=lambda axis: -axis.strides[leader]):
        if merged and all(merged[-1].strides[name] == stride * axis.size for name, stride in axis.strides.items()):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged


def _tile_axis(kept: Sequence[Axis], full: Sequence[str]) -> int:
    """An axis along which an operand is contiguous, if there is one, and otherwise the last."""
    return next((index for name in full for index, axis in enumerate(kept) if axis.strides[name] == 1), -1)


def _is_aligned(name: str, buffer: Buffer, unit: Axis, axes: Sequence[Axis]) -> bool:
    others = [axis.strides[name] for axis in axes if axis is not unit]
    return buffer.misalignment == 0 and all(number % VECTOR == 0 for number in (unit.size, *others))
