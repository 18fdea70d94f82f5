"""`@wrapper`: the public face of an operator, whose checks a warm call skips."""

from collections.abc import Callable, Sequence
from functools import wraps
from operator import itemgetter
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kgen.autotune.operators import recording
from kgen.autotune.operators.graph import in_graph
from kgen.autotune.operators.task import OperatorTask
from kgen.runtime.cache import BoundedCache
from kgen.runtime.compat import dispatch_modes
from kgen.runtime.signature import NoSignature, signature

F = TypeVar("F", bound=Callable[..., Any])
Replay = Callable[[tuple[Any, ...]], Any]


def wrapper(*, settings: Callable[[], Any] | None = None) -> Callable[[F], F]:
    """Decorates a function that checks its arguments and runs a Definition. Dynamo and `explain` take it whole.

    If it only hands its own tensors to one operator and returns that one's outputs, then later calls with the same
    signature skip its body. So the body may depend on shapes, strides, dtypes, plain values and autocast, but not on
    a tensor's contents or on global state.

    Args:
        settings: Gives any other global state that the body reads, as a hashable value.
    """

    def decorate(function: F) -> F:
        replays: BoundedCache[Replay | None] = BoundedCache()

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return in_graph(graph_key, call, args, kwargs)
            if dispatch_modes() or recording.current.get() is not None:
                return function(*args, **kwargs)
            values = (*args, *kwargs.values()) if kwargs else args
            try:
                key: Any = signature(values)
            except (NoSignature, RuntimeError):
                key = None
            else:
                if kwargs or settings:
                    key = key, settings and settings(), *kwargs
                if replay := replays.get(key):
                    return replay(values)
            if key is None or key in replays:
                return function(*args, **kwargs)
            token = recording.current.set(notes := list[recording.Noted]())
            try:
                result = function(*args, **kwargs)
            finally:
                recording.current.reset(token)
            if len(notes) == 1 and notes[0].prepared.settled and (places := _places(values)) is not None:
                replays.remember(key, _replay_of(notes[0], places, len(values), result))
            return result

        graph_key = recording.key_for(function.__name__, call)
        vars(call)["_kgen_wrapper"] = True
        return cast(F, call)

    return decorate


def is_wrapper(function: Any) -> bool:
    return hasattr(function, "_kgen_wrapper")


def first_task(function: Callable[..., Any], *args: Any, **kwargs: Any) -> OperatorTask:
    """That of the first operator which the function calls. The operator does not run."""
    token = recording.current.set(recording.DRY)
    try:
        function(*args, **kwargs)
    except recording.Reached as reached:
        return reached.operator.task(reached.arguments)
    finally:
        recording.current.reset(token)
    raise ValueError(f"{function.__name__} calls no operator on these arguments")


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
        return lambda values: run(values + fixed)
    if result is noted.result:
        return lambda values: run(gather(values + fixed))
    if not isinstance(noted.result, tuple):
        return None
    outputs, is_tuple = [*map(id, noted.result)], type(result) is tuple and len(result) > 1
    try:
        pick = itemgetter(*[outputs.index(id(tensor)) for tensor in (result if is_tuple else [result])])
    except ValueError:
        return None
    return lambda values: pick(run(gather(values + fixed)))
