"""Watches how often a program brings new shapes to a bucket."""

from collections import deque
from collections.abc import Hashable

from kgen.integrations.buckets import Place
from kgen.runtime.cache import BoundedCache

FEW_SHAPES = 4
"""So many shapes in a bucket still count as fixed, like a short last batch beside the full ones."""


class Arrivals:
    """Of one bucket. They belong to the process, as torch's plans do, and so outlast each `enable`.

    A shape never changes sides, or a checkpoint's two forward passes could differ. So the early shapes keep the winner
    of the warm comparison, and once the bucket has turned to the other side, all further shapes go there.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.early: set[Hashable] = set()
        self.has_turned = False
        self.first_calls: list[dict[str, float]] = []
        """For each shape that was timed, the microseconds that its first call added on each side."""
        self._calls_at_arrival: deque[int] = deque(maxlen=FEW_SHAPES)

    def add_early(self, shapes: Hashable) -> None:
        self.early.add(shapes)
        self._calls_at_arrival.append(self.calls)

    def calls_per_shape(self) -> float:
        """Since the latest few shapes began to arrive."""
        return (self.calls - self._calls_at_arrival[0]) / len(self._calls_at_arrival)


_by_place: BoundedCache[Arrivals] = BoundedCache()


def arrivals_in(place: Place) -> Arrivals:
    return _by_place.get(place) or _by_place.remember(place, Arrivals())
