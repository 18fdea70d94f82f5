"""Keeps Dynamo out of the tuner."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """After a graph break, Dynamo compiles each function that is called. This one and its callees are left alone.

    `torch.compiler.disable` would import Dynamo, which takes a second, and would add to the cost of every launch.
    """
    with suppress(AttributeError):  # these names are private, and without them a graph break is only slower
        frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
