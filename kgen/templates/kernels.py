"""Finds a template's kernel for a dtype."""

import importlib
from pathlib import Path
from typing import Any

from kgen.dtypes import short_name
from kgen.templates import load


def kernel_of(template: str | Path, kernel: str, dtype: object) -> Any:
    """`template` is the name of one of kgen's, which are rendered ahead, or the path of a user's."""
    name = short_name(dtype)
    module = (
        load(template, name)
        if isinstance(template, Path)
        else importlib.import_module(f"kgen.generated.{template}_{name}")
    )
    return getattr(module, f"{kernel}_{name}")
