"""One spelling for JSON that tools such as jq rewrite: they sort keys, and may turn 1.0 into 1."""

import json
from functools import lru_cache


@lru_cache(4096)
def canonical(text: str) -> str:
    """Only for comparing. Text that is not JSON stays as it is."""
    try:
        return json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return text


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
