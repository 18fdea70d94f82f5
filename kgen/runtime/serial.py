"""A call's arguments as JSON, so that another process can tune or compile the same call.

Reading builds only Buffers, dtypes, tuples and plain values. It imports nothing, and calls nothing that the text names.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgen.runtime.buffer import Buffer
from kgen.runtime.signature import ALIGNMENT

Convert = Callable[[Any], Any]


def _refuse(value: Any) -> Any:
    raise TypeError(f"{value!r} is of no known kind")


def to_json(args: Sequence[Any], other: Convert = _refuse) -> str:
    """Empty if an argument has no such form. `other` turns a value of another type into values that have."""
    try:
        return json.dumps([_written(value, other) for value in args], separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError):
        return ""


def from_json(text: str, other: Convert = _refuse) -> list[Any]:
    try:
        return [_read(value, other) for value in json.loads(text)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"the stored arguments cannot be read: {error}") from None


def _written(value: Any, other: Convert) -> Any:
    if isinstance(value, Buffer):
        return {"buffer": [value.shape, _written(value.dtype, other)["dtype"], value.stride(), value.misalignment]}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, tuple):
        elements = [_written(element, other) for element in value]
        if fields := getattr(value, "_fields", None):
            return {"class": type(value).__name__, "fields": dict(zip(fields, elements, strict=True))}
        return elements
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return {"other": _written(other(value), other)}


def _read(value: Any, other: Convert) -> Any:
    if isinstance(value, list):
        return tuple(_read(element, other) for element in value)
    if not isinstance(value, dict):
        return value
    if "other" in value:
        return other(_read(value["other"], other))
    if "dtype" in value:
        return _dtype(value["dtype"])
    if "buffer" in value:
        shape, dtype, strides, misalignment = value["buffer"]
        if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in (*shape, *strides, misalignment)):
            raise ValueError(f"{value} is no tensor")
        return Buffer(tuple(shape), _dtype(dtype), strides=tuple(strides), misalignment=misalignment % ALIGNMENT)
    for kind in tuple.__subclasses__():
        if kind.__name__ == value["class"] and (names := getattr(kind, "_fields", ())):
            # A field that the class has gained since takes its default.
            fields = getattr(kind, "_field_defaults", {}) | {
                name: _read(one, other) for name, one in value["fields"].items()
            }
            if {*fields} == {*names}:
                return tuple.__new__(kind, [fields[name] for name in names])
    raise ValueError(f"no named tuple {value['class']!r} has the fields {list(value['fields'])}")


def _dtype(name: str) -> torch.dtype:
    # Not getattr, with which torch imports some of its submodules.
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype
