"""Renders a graph's kernels, and imports them."""

import re
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from jinja2 import Template

from kgen.fusion.codegen.body import Body
from kgen.fusion.codegen.kernels import SLOTS, Kernels
from kgen.runtime.source import imported
from kgen.templates.render import environment_for

TEMPLATE = Path(__file__).with_name("kernels.py.jinja")


@lru_cache(1024)
def source_of(kernels: Kernels) -> str:
    text = _template().render(kernels=kernels, Body=Body)
    text = re.sub(r"\n +(?=\n)", "", text)  # where a Body had nothing to say
    modules = [name for name in ("cluster", "maths", "slots", "tiles", *SLOTS) if re.search(rf"\b{name}\.", text)]
    return text.replace("import PRIMITIVES", f"import {', '.join(sorted(modules))}", 1)


def kernel_of(kernels: Kernels, schedule: str) -> Any:
    return getattr(_module(source_of(kernels)), f"{kernels.name}_{schedule}")


@cache
def _module(source: str) -> ModuleType:
    """Graphs of different ranks often have the same kernels, and then share their binaries."""
    return imported(source, "kgen_fused")


@cache
def _template() -> Template:
    return environment_for(TEMPLATE.parent).get_template(TEMPLATE.name)
