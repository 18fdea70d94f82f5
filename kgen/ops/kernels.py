"""Finds generated kernels, and sizes their grids."""

import importlib
from typing import Any

import torch

from kgen.dtypes import short_name

Arguments = dict[str, Any]
"""A launch's, as a heuristic or a grid gets them."""


def generated(template: str, kernel: str, dtype: torch.dtype) -> Any:
    name = short_name(dtype)
    return getattr(importlib.import_module(f"kgen.generated.{template}_{name}"), f"{kernel}_{name}")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
