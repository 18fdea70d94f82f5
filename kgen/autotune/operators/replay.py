"""Skips a function that only hands its tensors to one operator: a *replay* runs that operator's plan at once."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, Literal

from torch import Tensor

from kgen.autotune.operators import recording
from kgen.runtime.cache import BoundedCache

Replay = tuple[Callable[[tuple[Any, ...]], Any], tuple[Any, ...]]
"""A function of a call's values followed by some constants, and those constants."""
_NEW: Any = object()


class Replays(BoundedCache[Replay | Literal[False] | None]):
    """By signature. False stands for a call that was made once, and None for one that cannot be skipped."""

    def learn(self, key: Hashable, values: Sequence[Any], call: Callable[[], Any]) -> Any:
        """Makes a call that has no replay yet, and whose arguments are `values`."""
        if (known := self.get(key, _NEW)) is not False:
            if known is _NEW:  # a server meets most lengths only once
                self.remember(key, False)
            return call()
        token = recording.current.set(notes := list[recording.Noted]())
        try:
            result = call()
        finally:
            recording.current.reset(token)
        if len(notes) == 1 and notes[0].prepared.settled and (places := _places(values)) is not None:
            self.remember(key, _replay_of(notes[0], places, len(values), result))
        return result


def _places(values: Sequence[Any]) -> dict[int, int] | None:
    """Of the tensors, by their ids. None if one is passed twice, which hides where each use of it comes from."""
    tensors = [(id(value), place) for place, value in enumerate(values) if isinstance(value, Tensor)]
    return places if len(places := dict(tensors)) == len(tensors) else None


def _replay_of(noted: recording.Noted, places: dict[int, int], count: int, result: Any) -> Replay | None:
    """None if the body did something with tensors of its own, or had a tensor that the operator did not get."""
    sources, constants, unused = list[int](), list[Any](), set(places)
    for value in noted.args:
        if isinstance(value, Tensor):
            if id(value) not in places:
                return None
            sources.append(places[id(value)])
            unused.discard(id(value))
        else:
            sources.append(count + len(constants))
            constants.append(value)
    if unused:
        return None
    fixed, run = tuple(constants), noted.prepared.call
    gather = itemgetter(*sources) if len(sources) > 1 else lambda values: (values[sources[0]],)
    if result is noted.result and sources == [*range(count + len(fixed))]:
        return run, fixed
    if result is noted.result:
        return lambda values: run(gather(values)), fixed
    # The result is picked from the operator's outputs, and None.
    has_several = type(noted.result) is tuple
    outputs = [*map(id, noted.result if has_several else [noted.result]), id(None)]
    wanted = result if type(result) is tuple and len(result) > 1 else [result]
    if any(id(value) not in outputs for value in wanted):
        return None
    pick = itemgetter(*[outputs.index(id(value)) for value in wanted])
    if has_several:
        return lambda values: pick((*run(gather(values)), None)), fixed
    return lambda values: pick((run(gather(values)), None)), fixed
