"""`@wrapper`: the public face of an operator, whose checks a warm call skips."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from kgen.autotune.operators import recording
from kgen.autotune.operators.graph import in_graph
from kgen.autotune.operators.replay import Replays
from kgen.autotune.operators.task import OperatorTask
from kgen.runtime.compat import dispatch_modes
from kgen.runtime.signature import NoSignature, signature

F = TypeVar("F", bound=Callable[..., Any])


def wrapper(*, settings: Callable[[], Any] | None = None) -> Callable[[F], F]:
    """Decorates a function that checks its arguments and runs a Definition. Dynamo and `explain` take it whole.

    If it only hands its own tensors to one operator and returns that one's outputs, then later calls with the same
    signature skip its body. So the body may depend on shapes, strides, dtypes, plain values and autocast, but not on
    a tensor's contents or on global state.

    Args:
        settings: Gives any other global state that the body reads, as a hashable value.
    """

    def decorate(function: F) -> F:
        replays = Replays()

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
                    run, constants = replay
                    return run(values + constants)
            if key is None:
                return function(*args, **kwargs)
            return replays.learn(key, values, partial(function, *args, **kwargs))

        graph_key = recording.key_for(function.__name__, call)
        vars(call)["_kgen_wrapper"] = True
        return cast(F, call)

    return decorate


def is_wrapper(function: Any) -> bool:
    return hasattr(function, "_kgen_wrapper")


def fused_behind(value: Any) -> Any:
    """The `Fused`, if `kgen.fuse` gave this function or method. A decorator may have copied its attribute."""
    function = value.__func__ if type(value) is MethodType else value
    fused = vars(function).get("_kgen_fused") if type(function) is FunctionType else None
    return fused if fused and fused.call is function else None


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
