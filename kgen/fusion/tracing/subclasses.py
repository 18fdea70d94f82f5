"""A tensor's stand-in is a plain tensor, so a subclass that changes what an operation does cannot be traced."""

import re

from torch import Tensor
from torch.nn import Parameter

from kgen.fusion.tracing.errors import unsupported
from kgen.fusion.tracing.functions import FUNCTIONS
from kgen.fusion.tracing.origins import package_of
from kgen.fusion.tracing.program import Program
from kgen.runtime.compat import constant_to_dynamo


def check_is_plain(program: Program, value: Tensor, variable: str, label: str) -> None:
    """Now, and at each later call."""
    if names := _overridden(kind := type(value)):
        why = f"it defines `{names[0]}`, which the kernels would skip; pass `.as_subclass(torch.Tensor)`"
        raise unsupported(f"`{label}`, a {kind.__name__}", why)
    is_usual = " or ".join(f"type({variable}) is {program.constant(one)}" for one in (Tensor, Parameter))
    program.require(f"{is_usual} or not {program.constant(_overridden)}(type({variable}))")


@constant_to_dynamo  # which in torch 2.11 cannot list a class's names
def _overridden(kind: type) -> list[str]:
    # torch's own subclasses are a compiler's stand-ins, or are refused later for having no memory.
    names = [name for base in kind.__mro__ if package_of(base) not in ("torch", "builtins") for name in vars(base)]
    return [name for name in names if name == "__torch_function__" or (hasattr(Tensor, name) and _is_traced(name))]


def _is_traced(method: str) -> bool:
    return method.strip("_") in FUNCTIONS or re.sub("^__[ri]", "", method).strip("_") in FUNCTIONS
