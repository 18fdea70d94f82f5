"""Arranges tensors of any rank and strides as rows, so that kernels read them where they lie."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from kgen.autotune import Buffer
from kgen.autotune.buffer import strides_of
from kgen.primitives.tiles import PEEL, VECTOR, Operand, Shape, tag, tag_constant

# Shorter unaligned rows are as fast with narrow accesses.
LONGEST_UNPEELED = 2048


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
    shape: Shape
    operands: Mapping[str, Operand]
    name: str
    """All of the above that Triton compiles for."""


def arrange(
    shape: Sequence[int], dims: Collection[int], buffers: Mapping[str, Buffer], per_row: Collection[str] = ()
) -> Layout:
    """`buffers` broadcast to `shape`, except those named in `per_row`, which have one value for each row."""
    strides = {
        name: _per_row_strides(buffer, shape, dims) if name in per_row else _broadcast_strides(buffer, shape)
        for name, buffer in buffers.items()
    }
    full = [name for name in buffers if name not in per_row]
    axes = {dim: Axis(size, {name: strides[name][dim] for name in buffers}) for dim, size in enumerate(shape)}
    reduced = _merged([axes[dim] for dim in axes if dim in dims], full[-1]) or [Axis(1, dict.fromkeys(buffers, 1))]
    batch = _merged([axes[dim] for dim in axes if dim not in dims], full[-1])
    # The stride of a missing axis is never used. This one neither is special nor spoils the alignment.
    missing = Axis(1, dict.fromkeys(buffers, VECTOR))
    rows = batch.pop(_tile_axis(batch, full)) if batch else missing
    batch = batch or [missing]
    n = math.prod(axis.size for axis in reduced)

    along = {name for name in full if reduced[-1].strides[name] == 1}
    across = {name for name in full if name not in along and rows.strides[name] == 1}
    aligned = {
        name
        for name in along | across
        if _is_aligned(name, buffers[name], reduced[-1] if name in along else rows, [*batch, rows, *reduced])
    }
    peeled = (
        n > LONGEST_UNPEELED
        and len(reduced) == 1
        and len(along) == len(full) > len(aligned)
        and all(buffers[name].misalignment == 0 for name in full)
        and all(len({axis.strides[name] % PEEL.value for name in full}) == 1 for axis in (*batch, rows))
    )

    def tagged(name: str, axis: Axis) -> Any:
        is_unit = (axis is reduced[-1] and name in along) or (axis is rows and name in across)
        return tag_constant(1) if is_unit else tag(axis.strides[name], name in aligned)

    def kind(name: str) -> str:
        if name not in along | across:
            return "strided"
        suffix = " peeled" if peeled else "" if name in aligned else " unaligned"
        return ("inner" if name in along else "non-inner") + suffix

    first, kinds = full[0], {name: kind(name) for name in full}
    inner = first in along or (
        first not in across and (rows is missing or reduced[-1].strides[first] < rows.strides[first])
    )
    words = [kinds[first], *(f"{name}={kinds[name]}" for name in full if kinds[name] != kinds[first])]
    words += [
        f"{label}_dims={len(group)}" for label, group in (("batch", batch), ("reduced", reduced)) if len(group) > 1
    ]
    n_aligned = bool(along & aligned)
    return Layout(
        batch=math.prod(axis.size for axis in batch),
        rows=rows.size,
        n=n,
        inner=inner,
        crosswise=bool(across) or not inner,
        vectorised=peeled or len(aligned) == len(full),
        shape=Shape(
            batch=tuple(tag(axis.size) for axis in batch),
            rows=tag(rows.size, bool(across & aligned)),
            reduced=tuple(tag(axis.size, n_aligned and axis is reduced[-1]) for axis in reduced),
            n=tag(n, n_aligned),
        ),
        operands={
            name: Operand(
                buffer,
                tuple(tagged(name, axis) for axis in (*batch, rows)),
                tuple(tagged(name, axis) for axis in reduced),
                tl.constexpr(peeled and name in full),
            )
            for name, buffer in buffers.items()
        },
        name=", ".join(words),
    )


def _broadcast_strides(buffer: Buffer, shape: Sequence[int]) -> list[int]:
    own = [stride if size != 1 else 0 for size, stride in zip(buffer.shape, strides_of(buffer), strict=True)]
    return [0] * (len(shape) - buffer.ndim) + own


def _per_row_strides(buffer: Buffer, shape: Sequence[int], dims: Collection[int]) -> list[int]:
    """The buffer may have kept the reduced dimensions or not."""
    if buffer.ndim == len(shape):
        return _broadcast_strides(buffer, shape)
    kept = iter(strides_of(buffer))
    return [0 if dim in dims else next(kept) for dim in range(len(shape))]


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
