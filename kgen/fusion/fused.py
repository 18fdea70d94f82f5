"""`kgen.fuse`."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial, wraps
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from kgen.autotune import Workload
from kgen.autotune.operators.wrapper import first_task
from kgen.fusion.codegen.rendering import source_of
from kgen.fusion.operator import FusedOperator, operator_for
from kgen.fusion.tracing.tracer import trace
from kgen.fusion.tracing.traces import Traces
from kgen.fusion.workloads import Arguments, Example, default_arguments
from kgen.runtime import compat
from kgen.runtime.compat import function_modes


def fuse(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    workloads: Sequence[Workload] = (),
    arguments: Arguments | None = None,
) -> Any:
    """Turns a torch function of elementwise maths, and of reductions along one dimension, into tuned kernels.

    Call the result as you would the function. It has a backward pass, and its `source(*args)` gives the Triton.
    Anything that cannot be fused raises NotImplementedError, which names the line.

    Args:
        name: Its records are those of `fuse.NAME`. By default it is the function's own.
        workloads: The inputs that `kgen tune --import` prepares for and `kgen bench --import` measures.
        arguments: `arguments(workload, **workload.options)` makes the function's arguments, with Buffers. By default
            each parameter that has no default and no option is a tensor of the workload's shape.
    """
    if function is None:
        return partial(fuse, name=name, workloads=workloads, arguments=arguments)
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"kgen.fuse takes a function, not {function!r}")
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError(f"name must be letters, digits and underscores, not {name!r}")
    name = f"fuse.{name or _name_of(function)}"
    if not isinstance(function, MethodType | torch.nn.Module):
        return Fused(function, name, workloads, arguments).call
    # It stays a method, so that a deep copy of a model reads the copy's own parameters.
    unbound, owner = (function.__func__, function.__self__) if isinstance(function, MethodType) else (_call, function)
    given = arguments or partial(default_arguments, getattr(function, "forward", function))
    fused = Fused(unbound, name, workloads, lambda workload, **options: (owner, *given(workload, **options)))
    fused.call.source = partial(fused.source, owner)
    return MethodType(fused.call, owner)


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _is_under_users_mode() -> bool:
    return any(
        type(mode).__module__.partition(".")[0] not in ("torch", "kgen") for mode in compat.function_mode_stack()
    )


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if inspect.isfunction(getattr(function, "__func__", function)):
        name = function.__qualname__.rpartition("<locals>.")[2]
    return re.sub(r"^(?=\d|$)", "f", re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_"))


class Fused:
    """A function and its traces. Users get `call`, since only a plain function is at home everywhere in torch."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        workloads: Sequence[Workload] = (),
        arguments: Arguments | None = None,
        *,
        is_builtin: bool = False,
    ) -> None:
        self.function, self.name, self._workloads = function, name, workloads
        self._arguments = arguments or partial(default_arguments, function)
        self.traces = traces = Traces(name, partial(trace, is_builtin=is_builtin))
        run = operator_for(name).run

        @wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if function_modes() and not is_builtin and _is_under_users_mode():
                return function(*args, **kwargs)  # the mode may change any operation, and a kernel would skip it
            if is_dynamo_compiling():
                from kgen.fusion._dynamo import call_in_graph  # importing Dynamo takes a second

                return call_in_graph(self, args, kwargs)
            found, values = traces.holding(function, args, kwargs)
            result = run((found.graph.text, *values), is_builtin)
            if found.structure is None:
                return result
            return pytree.tree_unflatten(result if type(result) is tuple else [result], found.structure)

        self.call: Any = call
        vars(call).update(source=self.source, _kgen_fused=self)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Triton for this call: the kernels of each schedule, among which the tuner chooses. Nothing runs."""
        problem: Any = first_task(self.call, *args, **kwargs).problem
        return source_of(problem.kernels)

    def example(self, workload: Workload, /, **options: Any) -> Example:
        return Example(self.function, self._arguments(workload, **options))

    @cached_property
    def operators(self) -> list[FusedOperator]:
        """For the command line."""

        def arguments(step: Callable[[Example], Any], workload: Workload, /, **options: Any) -> Sequence[Any]:
            return step(self.example(workload, **options))

        steps = {"": Example.inference, ".training": Example.training, ".backward": Example.backward}
        return [
            FusedOperator(self.name + suffix, self._workloads, partial(arguments, step), self)
            for suffix, step in steps.items()
        ]
