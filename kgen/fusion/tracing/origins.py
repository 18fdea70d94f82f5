"""Tells the user's code from torch's and from that of other libraries."""

import inspect
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

from kgen.autotune.operators.wrapper import fused_behind

LIBRARIES = {*sys.stdlib_module_names, "numpy"} - {"__main__", "test"}
# It counts as the user's, since `and_masks` and its like are closures around the user's functions.
FLEX_ATTENTION = "torch.nn.attention.flex_attention"


def package_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = getattr(value, "__objclass__", value)
    if getattr(owner, "__module__", None) == FLEX_ATTENTION:
        return "flex_attention"
    unnamed = "__main__" if isinstance(getattr(value, "__func__", value), FunctionType) else "builtins"  # from `eval`
    package = (getattr(owner, "__module__", None) or unnamed).partition(".")[0]
    # A decorator may have lent it a library's name.
    home = getattr(value, "__globals__", {}).get("__name__", package).partition(".")[0]
    return package if home in (*LIBRARIES, "torch", "kgen") else home


def has_users_methods(value: Any) -> bool:
    kinds = [kind for kind in type(value).__mro__ if package_of(kind) not in (*LIBRARIES, "torch")]
    members = (member for kind in kinds for name, member in vars(kind).items() if not name.startswith("_"))
    return any(isinstance(member, FunctionType | property) for member in members)


def is_torchs(value: Any) -> bool:
    """A module, function or class of torch's or math's, and not an object such as a layer."""
    is_code = isinstance(value, ModuleType | type) or (inspect.isroutine(value) and not isinstance(value, MethodType))
    return is_code and package_of(value) in ("torch", "math") and not fused_behind(value)
