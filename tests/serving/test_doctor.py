"""`kgen doctor`, on a stand-in machine, so that the real one's GPUs and versions do not matter."""

import json
import os
import shutil
import sqlite3
import sys
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
from click.testing import CliRunner
from helpers import python

from kgen.cache import schema
from kgen.cache.records import Key, Miss, Record
from kgen.cache.store import Store
from kgen.cli import main
from kgen.serving import health

REAL_COMPILER_CHECK = health._compiler


@pytest.fixture(autouse=True)
def gpus(monkeypatch, tmp_path):
    """A healthy machine. The list holds its GPUs' capabilities."""
    found = [(9, 0)]

    def properties(index):
        return SimpleNamespace(name="Card", major=found[index][0], minor=found[index][1], total_memory=80 * 2**30)

    cuda = SimpleNamespace(is_available=found.__len__, device_count=found.__len__, get_device_properties=properties)
    fake = SimpleNamespace(__version__="2.11.0+cu128", version=SimpleNamespace(cuda="12.8", hip=None), cuda=cuda)
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(health, "_compiler", lambda: iter([health.Result("ok", "cc")]))
    monkeypatch.setattr("kgen.cache.store.Store", partial(Store, timeout=0.01))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for name in "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "torch", fake)
    return found


def doctor(check):
    """The check's findings as text. Every run must have a mend for what is wrong, and the right exit status."""
    result = CliRunner().invoke(main, ["doctor", "--json"], catch_exceptions=False)
    rows = json.loads(result.stdout)
    assert result.exit_code == any(row["status"] == "problem" for row in rows)
    assert all((row["mend"] is None) == (row["status"] == "ok") for row in rows)
    return "\n".join(f"{row['status']}: {row['finding']} -> {row['mend']}" for row in rows if row["check"] == check)


def says(check, status, *words):
    text = doctor(check)
    assert any(line.startswith(status) and all(word in line for word in words) for line in text.splitlines()), text


def save(store, version="3.6.0", year=2025):
    key = Key("softmax", "fp32", "inner", "8", "Card", "9.0", version, "s", "c")
    store.save(Record(key, "one_tile", "{}", 1.0, "", f"{year}-01-01T00:00:00+00:00"), [])


def execute(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_a_healthy_machine_is_all_ok_and_nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", f"{tmp_path}/[red]new\x1b[2J\n\udcff/")
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0 and {line.split()[0] for line in result.stdout.splitlines()} == {"ok"}
    assert r"[red]new\x1b[2J\n\udcff/records.db" in result.stdout and "Card, capability 9.0, 80 GiB" in result.stdout
    assert not files(tmp_path)


@pytest.mark.parametrize("check", ["torch", "Triton"])
@pytest.mark.parametrize(("version", "status"), [("2.9.1", "problem"), ("3.10.0a0+git12", "warning")])
def test_versions(monkeypatch, check, version, status):
    monkeypatch.setattr(sys.modules[check.lower()], "__version__", version)
    says(check, status, version, "pip install")


def test_rocm_is_a_problem():
    sys.modules["torch"].version = SimpleNamespace(cuda=None, hip="6.4")
    says("torch", "problem", "ROCm", "enable() does nothing")
    says("GPU", "problem", "not an NVIDIA GPU")


def test_broken_imports_leave_the_other_checks_running(tmp_path):
    for package in "torch", "triton", "sqlite_utils":
        (tmp_path / f"{package}.py").write_text("raise OSError('libbroken.so is missing')")
    result = python("-m", "kgen", "doctor", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.count("libbroken.so is missing. To mend: ") == 3 and result.stdout.count("not checked") == 3


def test_no_gpu_is_a_warning_with_its_cause(gpus, monkeypatch):
    gpus.clear()
    fake = sys.modules["torch"]
    fake.cuda.is_available = lambda: warnings.warn("the driver is too old", stacklevel=1)
    says("GPU", "warning", "too old", "nvidia-smi")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    says("GPU", "warning", "CUDA_VISIBLE_DEVICES=''")
    fake.version.cuda = None
    says("torch", "warning", "no CUDA")
    assert CliRunner().invoke(main, ["doctor"]).exit_code == 0


def test_each_gpu_is_judged(gpus):
    gpus[:] = (7, 5), (8, 0), (8, 9), (12, 0)
    assert [line.split(":")[0] for line in doctor("GPU").splitlines()] == ["problem", "warning", "ok", "ok"]
    sys.modules["torch"].cuda.device_count = lambda: 5
    says("GPU", "problem", "IndexError", "nvidia-smi")


@pytest.mark.parametrize(
    ("name", "value", "check", "status"),
    [
        ("TRITON_INTERPRET", "1", "interpreter", "warning"),
        ("TRITON_INTERPRET", "0", "interpreter", "ok"),
        ("KGEN_MODE", " Frozen", "mode", "ok"),
        ("KGEN_MODE", "[/fast]", "mode", "problem"),
        ("TRITON_CACHE_DIR", f"{__file__}/cache", "Triton cache", "problem"),
        ("KGEN_CACHE", f"{__file__}/records.db", "database", "problem"),
    ],
)
def test_settings(monkeypatch, name, value, check, status):
    monkeypatch.setenv(name, value)
    says(check, status)


def test_the_compiler_really_builds(monkeypatch, tmp_path):
    monkeypatch.setattr(health, "_compiler", REAL_COMPILER_CHECK)
    says("C compiler", "ok", "Python.h")
    monkeypatch.setattr("sysconfig.get_path", lambda *args: str(tmp_path))
    (tmp_path / "Python.h").write_text("#include <absent.h>\n")
    says("C compiler", "problem", "absent.h", "-dev")


@pytest.mark.parametrize("compiler", ["", "absent-cc", "gcc -O2", "false", "true"])
def test_a_bad_cc_is_not_passed_over(monkeypatch, compiler):
    monkeypatch.setattr(health, "_compiler", REAL_COMPILER_CHECK)
    monkeypatch.setenv("CC", compiler)
    says("C compiler", "problem", compiler, "CC")


def test_gcc_comes_before_clang_and_cc_does_not_count(monkeypatch, tmp_path):
    monkeypatch.setattr(health, "_compiler", REAL_COMPILER_CHECK)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, expected in ("cc", "neither"), ("clang", "/clang cannot"), ("gcc", "/gcc cannot"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
        says("C compiler", "problem", expected)


def test_stale_records_and_misses(store, tmp_path):
    save(store)
    save(store, "3.7.0", 2026)
    store.log_miss(Miss("softmax", "fp32", "inner", "16", "Card", "", "{}"))
    before = files(tmp_path)
    says("database", "ok", "records: 2, misses: 1")
    says("database", "warning", "stale records: 1", "kgen cache prune")
    says("database", "warning", "misses: 1", "kgen tune --misses")
    assert files(tmp_path) == before


@pytest.mark.parametrize("version", [0, 1])
def test_an_old_format_is_not_migrated(store, monkeypatch, tmp_path, version):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        store.check_writable() if version else store.path.touch()
    before = files(tmp_path)
    says("database", "ok", "records: 0")
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("PRAGMA application_id = 7", ["another program's", "KGEN_CACHE"]),
        ("PRAGMA application_id = 7; PRAGMA journal_mode = WAL", ["another program's", "KGEN_CACHE"]),
        ("PRAGMA user_version = 99", ["format 99", "upgrade kgen"]),
        ("PRAGMA ignore_check_constraints = ON; UPDATE records SET config = '1'", ["corrupt", "move"]),
        ("UPDATE records SET tuned_at = 'soon'", ["soon", "move"]),
        ("DROP TABLE misses", ["no such table", "move"]),
        (lambda data: b"text" * 100, ["not a database", "move"]),
        (lambda data: data[:5000], ["malformed", "move"]),
        (lambda data: data.replace(b"softmax", b"softmin", 1), ["corrupt", "move"]),
    ],
)
def test_an_unusable_database_is_left_alone(store, tmp_path, damage, words):
    save(store)
    store.path.write_bytes(damage(store.path.read_bytes())) if callable(damage) else execute(store.path, damage)
    before = files(tmp_path)
    says("database", "problem", *words)
    assert files(tmp_path) == before


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_a_locked_database(store, lock):
    save(store)
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute(f"BEGIN {lock}")
        says("database", "problem", "locked", "process")


def test_an_interrupted_write_is_not_rolled_back(store, tmp_path, monkeypatch):
    save(store)
    (crashed := tmp_path / "crashed").mkdir()
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute("PRAGMA cache_size = 1")  # so that the write reaches the file
        connection.execute("UPDATE records SET tuned_on = zeroblob(1000000)")
        for path in tmp_path.glob("records.db*"):
            shutil.copy(path, crashed)
    monkeypatch.setenv("KGEN_CACHE", str(crashed))
    before = files(crashed)
    says("database", "warning", "interrupted", "kgen cache stats")
    assert files(crashed) == before
    CliRunner().invoke(main, ["cache", "stats"])
    says("database", "ok", "records: 1")


@pytest.mark.parametrize("folder", [False, True])
def test_a_read_only_database_is_a_warning(store, monkeypatch, folder):
    save(store)
    denied = store.path.parent if folder else store.path
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != denied)  # chmod would not stop root
    says("database", "warning", "read-only")
