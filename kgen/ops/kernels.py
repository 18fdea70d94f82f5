"""What the variants' launches have in common."""

from typing import Any

Arguments = dict[str, Any]
"""A launch's, as a heuristic or a grid gets them."""
