"""JSON without the leniencies of Python's parser: no NaN, no repeated key, and no nesting that exhausts the stack."""

import json
import math
import reprlib
from typing import Any

MOST_LEVELS = 32
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"


def loads(text: str) -> Any:
    """Raises ValueError with the cause."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [item for container in containers for item in container]
    raise ValueError(TOO_DEEP)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {reprlib.repr(name)} appears twice")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)
