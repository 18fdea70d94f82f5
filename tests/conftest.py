"""The suite runs on the GPU if there is one, and otherwise in Triton's interpreter."""

import gc
import os

import pytest
import torch

from kgen import modes

# Triton either interprets or compiles in one process, so tests/offline gets a process of its own: see test_offline.py.
OFFLINE = "KGEN_TEST_OFFLINE" in os.environ
collect_ignore = [] if OFFLINE else ["offline"]

if not OFFLINE and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="One case of each test, and none that is marked slow.")


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        firsts = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                firsts.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = firsts.values()


@pytest.fixture(autouse=True)
def leave_memory_for_other_workers():
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def cache_file(tmp_path, monkeypatch):
    path = tmp_path / "records.db"
    monkeypatch.setenv("KGEN_CACHE", str(path))
    monkeypatch.delenv("KGEN_MODE", raising=False)
    monkeypatch.setattr("kgen.modes._configured", None)
    modes.forget_guesses()  # and every remembered launch, which a test may have forced
    torch.manual_seed(0)
    return path


@pytest.fixture
def store(cache_file):
    from kgen.cache.store import Store

    return Store(cache_file)


@pytest.fixture
def contests(monkeypatch):
    """The buckets that get tuned during the test."""
    from kgen.autotune.tuner import tuning

    held, hold = [], tuning.hold_contest
    monkeypatch.setattr(tuning, "hold_contest", lambda task, *rest: held.append(task.bucket) or hold(task, *rest))
    return held


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
