"""The checks of `kgen doctor`. Each imports what it examines, since that may be what is broken."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from kgen import modes
from kgen.cache.location import cache_path
from kgen.cache.records import CacheError, Filter
from kgen.cache.stale import stale

# The releases that have run on a GPU. The first is the oldest supported: `compat` cannot load without it.
HAS_RUN = {"torch": [(2, 11)], "triton": [(3, 6), (3, 8)]}
COMPILE_SECONDS = 60
ANOTHER_DATABASE = "move the file away, or set KGEN_CACHE to another"


class Result(NamedTuple):
    status: Literal["ok", "warning", "problem"]
    finding: str
    mend: str | None = None


def examine() -> Iterator[tuple[str, Result]]:
    yield "Python", Result("ok", f"{platform.python_version()} at {sys.executable}")
    yield from _run("kgen", _kgen, "install it: `pip install .` in its clone")
    yield from _run("torch", lambda: _version("torch"), "`pip install --force-reinstall torch`")
    yield from _run("Triton", lambda: _version("triton"), "`pip install --force-reinstall triton`")
    yield from _run("GPU", _gpus, "check the driver with `nvidia-smi`", needs="torch")
    yield from _run("interpreter", _interpreter, "upgrade Triton", needs="triton")
    yield from _run("C compiler", _compiler, "install gcc or clang; if CC is set, it must name one, with no arguments")
    yield from _run("Triton cache", _triton_cache, "upgrade Triton", needs="triton")
    yield from _run("mode", lambda: iter([Result("ok", modes.current())]), "correct or unset KGEN_MODE")
    yield from _run("database", _database, ANOTHER_DATABASE)


def _run(name: str, check: Callable[[], Iterator[Result]], mend: str, needs: str = "") -> Iterator[tuple[str, Result]]:
    if needs and sys.modules.get(needs) is None:
        yield name, Result("warning", f"not checked, since {needs} does not import", f"mend {needs} first")
        return
    try:
        yield from ((name, result) for result in check())
    except Exception as error:  # a broken installation can raise anything
        yield name, Result("problem", f"{type(error).__name__}: {' '.join(str(error).split())}", mend)


def _kgen() -> Iterator[Result]:
    installed = [found.version for found in importlib.metadata.distributions(name="triton-kgen")]
    yield Result(
        "ok", f"{installed[0] if installed else 'not installed, but running'} at {Path(__file__).parent.parent}"
    )


def _version(package: str) -> Iterator[Result]:
    module = importlib.import_module(package)
    version, releases = module.__version__, HAS_RUN[package]
    release, known = tuple(map(int, re.findall(r"\d+", version)[:2])), [f"{major}.{minor}" for major, minor in releases]
    install = f"`pip install '{package}=={known[-1]}.*'`"
    if release < releases[0]:
        yield Result("problem", f"{version}, and kgen needs {known[0]} or later", install)
    elif release not in releases:
        finding = f"{version}; kgen's whole test suite has run on a GPU only with {' and '.join(known)}"
        yield Result("warning", finding, f"if it misbehaves, {install}")
    else:
        yield Result("ok", version)
    if package == "torch" and module.version.hip:
        finding = "this build is for AMD's ROCm, where kgen's operators raise an error and enable() does nothing"
        yield Result("problem", finding, "use an NVIDIA GPU and a CUDA build of torch")
    elif package == "torch" and not module.version.cuda:
        yield Result("warning", "this build has no CUDA", "for a GPU, install a CUDA build from pytorch.org")


def _gpus() -> Iterator[Result]:
    import torch

    with warnings.catch_warnings(record=True) as causes:  # torch reports a bad driver by a warning
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not count:
        finding = "; ".join(["none, so CPU tensors go to torch or the interpreter", *(str(c.message) for c in causes)])
        mend = "check the driver with `nvidia-smi`" if torch.version.cuda else "install a CUDA build of torch"
        yield Result("warning", finding, mend)
    if visible is not None and count:
        yield Result("ok", f"CUDA_VISIBLE_DEVICES={visible!r} shows {count} and hides any others")
    elif visible is not None:
        yield Result("warning", f"CUDA_VISIBLE_DEVICES={visible!r} may be hiding them", "correct or unset it")
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        finding = f"{index}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        if torch.version.hip:
            yield Result("problem", f"{index}: {gpu.name} is not an NVIDIA GPU", "use torch's own operators on it")
        elif (gpu.major, gpu.minor) < (8, 0):
            yield Result("problem", f"{finding}; kgen needs 8.0", "choose a newer GPU with CUDA_VISIBLE_DEVICES")
        elif (gpu.major, gpu.minor) < (8, 9):
            yield Result("warning", f"{finding}; float8 needs 8.9", "for float8, use an Ada, Hopper or later GPU")
        else:
            yield Result("ok", finding)


def _interpreter() -> Iterator[Result]:
    import triton

    if triton.knobs.runtime.interpret:
        yield Result("warning", "TRITON_INTERPRET is set, so kernels run slowly on the CPU", "unset it to use a GPU")
    else:
        yield Result("ok", "off")


def _compiler() -> Iterator[Result]:
    """As `triton.runtime.build` does it, which is private and would neither capture errors nor time out."""
    if (compiler := os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))) is None:
        yield Result("problem", "neither gcc nor clang is on PATH", "install one, or set CC to a C compiler")
        return
    include = sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))
    headers = f"install Python's headers, such as the package python3.{sys.version_info.minor}-dev"
    for header, mend in ("stdlib.h", "install gcc and libc's headers, or correct CC"), ("Python.h", headers):
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "probe.c")).write_text(f"#include <{header}>\nint probe(void) {{ return 0; }}\n")
            built = source.with_suffix(".so")
            command = [compiler, str(source), "-O3", "-shared", "-fPIC", "-Wno-psabi", "-o", str(built), f"-I{include}"]
            run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=COMPILE_SECONDS)
            if run.returncode or not built.exists():
                lines = run.stderr.splitlines() or [f"it made no library, and exited with {run.returncode}"]
                cause = next((line for line in lines if "error" in line), lines[0]).replace(f"{folder}/", "")
                yield Result("problem", f"{compiler} cannot build with {header}: {cause}", mend)
                return
    yield Result("ok", f"{compiler} builds with Python.h from {include}")


def _triton_cache() -> Iterator[Result]:
    import triton

    if (folder := triton.knobs.cache.dir) and _can_write_in(Path(folder)):
        yield Result("ok", f"{folder} is writable")
    else:
        yield Result("problem", f"cannot write in {folder!r}", "set TRITON_CACHE_DIR to a writable folder")


def _can_write_in(folder: Path) -> bool:
    """A missing folder is made on first use, so its nearest parent decides."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _database() -> Iterator[Result]:
    try:
        from kgen.cache.store import Store

        importlib.import_module("sqlite_utils")  # which the store leaves until it is needed
    except Exception as error:  # no fault of the file, which must not be moved for it
        yield Result("problem", f"cannot load SQLite: {error}", "reinstall sqlite-utils, on a Python that has sqlite3")
        return
    store = Store(path := cache_path())
    # SQLite writes its journal beside the file, and not beside a link to it.
    writable = _can_write_in(Path(os.path.realpath(path)).parent)
    if not os.path.exists(path):
        if writable:
            yield Result("ok", f"{path} does not exist yet; the first tuning creates it")
        else:
            yield Result("problem", f"{path} cannot be created", "set KGEN_CACHE to a writable folder")
        return
    try:
        store.check_sound()
        records, misses = store.records(Filter()), store.misses()
    except CacheError as error:
        yield _unusable(path, error.__cause__)
        return
    yield Result("ok", f"{path} is sound; records: {len(records)}, misses: {len(misses)}")
    if not (writable and os.access(path, os.W_OK)):
        yield Result("warning", "it or its folder is read-only: no winner is saved", "allow writes, or set KGEN_CACHE")
    if old := stale(records):
        yield Result("warning", f"stale records: {len(old)}", "`kgen cache prune`")
    if misses:
        own = "" if all(miss.arguments for miss in misses) else "; run your own kernels once with KGEN_MODE=tune"
        yield Result("warning", f"logged misses: {len(misses)}", f"`kgen tune --misses`{own}")


def _unusable(path: Path, cause: BaseException | None) -> Result:
    code = getattr(cause, "sqlite_errorname", "")
    if code == "SQLITE_READONLY_ROLLBACK":
        return Result("warning", f"{path} has an interrupted write", "`kgen cache stats` rolls it back")
    mends = {"SQLITE_BUSY": "wait for, or stop, the process that holds it", "SQLITE_CANTOPEN": "check its permissions"}
    finding, _, mend = str(cause).partition("; ")  # the schema's refusals end with their mend
    return Result("problem", f"{path}: {finding}", mend or mends.get(code, ANOTHER_DATABASE))
