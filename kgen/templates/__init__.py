"""Jinja templates and their renderer. `load` imports a template of your own."""

import hashlib
import importlib.util
import os
import re
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

from platformdirs import user_cache_path

from kgen.dtypes import short_name
from kgen.templates import render

__all__ = ["load"]

# Reentrant, since a rendered module may load another.
_loading = threading.RLock()


def load(path: str | os.PathLike[str], dtype: object) -> ModuleType:
    """Renders a `.py.jinja` file for a dtype, such as `torch.bfloat16` or "bf16", and imports it, once per process."""
    with _loading:
        return _load(Path(os.path.abspath(path)), short_name(dtype))


@cache
def _load(path: Path, dtype: str) -> ModuleType:
    texts = render.render_one(path)
    if dtype not in texts:
        raise TypeError(f"{path.name} is for {', '.join(texts)}, not {dtype}")
    source = texts[dtype].encode()
    stem = re.sub(r"\W", "_", path.name.removesuffix(render.SUFFIX))
    name = f"{stem}_{dtype}_{hashlib.sha256(source).hexdigest()[:16]}"
    # Triton reads a kernel's source from its file. The name follows the text, so processes can share the folder.
    file = user_cache_path("kgen") / "rendered" / f"{name}.py"
    if not file.is_file() or file.read_bytes() != source:
        _write_atomically(file, source)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _write_atomically(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        (draft := Path(scratch, file.name)).write_bytes(data)
        draft.replace(file)
