"""What the variants' launches have in common."""

from typing import Any

Arguments = dict[str, Any]
"""A launch's, as a heuristic or a grid gets them."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
