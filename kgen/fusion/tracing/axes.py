"""Works out which dimensions of a function's tensors run together. Each such group is an *axis*."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from kgen.fusion.tracing.errors import Line, Refusal, unsupported
from kgen.fusion.tracing.program import Number, Program

Member = tuple[int, int]
"""An input's number, and one of its dimensions."""


class FoundUnits(BaseException):
    """These dimensions broadcast, so they must always have a size of 1. The trace starts again, knowing that."""

    def __init__(self, axes: Iterable["Axis"]) -> None:
        self.members = {member for axis in axes for member in axis.root.members}


class Axis:
    """A size of 1 may be chance, as in a batch of one. So a dimension is an axis until it is seen to broadcast."""

    def __init__(self, program: Program, variable: str, size: int, member: Member) -> None:
        self.size, self.members, self._parent = size, [member], self
        self.number = Number(program, variable, size, "size", axis=self)

    @property
    def root(self) -> "Axis":
        return self if self._parent is self else self._parent.root

    def join(self, other: "Axis") -> None:
        own, other = self.root, other.root
        if own.size != other.size:
            must_be_units([own, other])
            raise RuntimeError(f"The size of tensor a ({own.size}) must match the size of tensor b ({other.size})")
        if own is not other:
            own.number._program.require(f"{own.number._variable} == {other.number._variable}")
            other._parent = own
            own.members += other.members


Dims = tuple[Axis | None, ...]
"""None is a dimension whose size is always 1."""


def must_be_units(dims: Iterable[Axis | None]) -> None:
    """Those that now have a size of 1."""
    if ones := [axis for axis in dims if axis and axis.size == 1]:
        raise FoundUnits(ones)


def roots(dims: Iterable[Axis | None]) -> list[Axis]:
    return [axis.root for axis in dims if axis]


def broadcast(shapes: Sequence[Dims]) -> Dims:
    result = []
    for group in zip_longest(*(dims[::-1] for dims in shapes)):
        axes = roots(group)
        for other in axes[1:]:
            axes[0].join(other)
        result.append(axes[0] if axes else None)
    if len({*(own := roots(result))}) < len(own):
        must_be_units(axis for axis in own if own.count(axis) > 1)
        raise Refusal("it pairs a dimension with another of the same tensor; is keepdim=True missing?")
    return tuple(result[::-1])


def reshaped(dims: Dims, sizes: Sequence[Number | int]) -> Dims:
    """The new shape may only add and drop dimensions of size 1."""
    values = [size._value if isinstance(size, Number) else size for size in sizes]
    places = [place for place, size in enumerate(sizes) if getattr(size, "axis", None) or values[place] != 1]
    axes = roots(dims)
    if len(places) < len(axes):
        named = roots(getattr(size, "axis", None) for size in sizes)
        must_be_units(axis for axis in axes if axis not in named)
    if len(places) == len(axes) + 1 and -1 in values:
        places.remove(values.index(-1))
    pairs = dict(zip(places, axes, strict=False))
    if len(places) != len(axes) or any(values[place] not in (-1, axis.size) for place, axis in pairs.items()):
        must_be_units(getattr(size, "axis", None) for size in sizes)
        raise Refusal("a view may only add or drop dimensions of size 1; reshape outside the function")
    for place, size in enumerate(sizes):
        same_size(pairs.get(place), size)
    return tuple(pairs.get(place) for place in range(len(sizes)))


def same_size(axis: Axis | None, size: Number | int) -> None:
    """Makes later calls check what holds now. A size of -1 fits any axis."""
    if isinstance(size, Number):
        if axis and size._value != -1:
            size._program.require(f"{size._variable} == {axis.number._variable}")
        else:
            size.fixed()
    elif axis and size != -1:
        axis.number.fixed()


class Noted(NamedTuple):
    """A tensor of the traced function, and where it was made."""

    dims: Dims
    operation: str
    line: Line


def join_if_apart(ours: Dims, theirs: Dims, every: Sequence[Noted]) -> None:
    """For tensors that never meet, such as a query and a key that are normalised side by side."""
    for own, other in zip(ours[::-1], theirs[::-1], strict=False):
        pair = {*roots((own, other))}
        if own and other and own.size == other.size and not any(pair <= {*roots(one.dims)} for one in every):
            own.join(other)


def one_space(every: Sequence[Noted], needed: Sequence[Noted]) -> list[Axis]:
    """All the axes of the `needed` tensors, in the order of a tensor that has them all."""
    for dims, operation, line in every:
        if len({*(own := roots(dims))}) < len(own):
            must_be_units(axis for axis in own if own.count(axis) > 1)
            raise unsupported(f"`{operation}` here", "two of its dimensions are later paired with each other", line)
    largest = max(needed, key=lambda one: (len(roots(one.dims)), len(one.dims))).dims
    for attempt in range(3):
        wanted = {axis for one in needed for axis in roots(one.dims)}
        for one in every:
            if wanted <= {*roots(one.dims)}:
                return [axis for axis in roots(one.dims) if axis in wanted]
        for one in needed:  # first as torch would broadcast them, and then by their leading dimensions
            dims = tuple(roots(one.dims)) if attempt else one.dims
            join_if_apart(tuple(roots(largest))[: len(dims)] if attempt else largest, dims, every)
    must_be_units(wanted - {*roots(largest)})
    _, operation, line = next(one for one in needed if not {*roots(one.dims)} <= {*roots(largest)})
    raise unsupported(f"`{operation}` here", "its tensor does not broadcast with the others; fuse them apart", line)
