"""`kgen tune` survives its candidates, keeps to its budget, and spreads over Ray."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from helpers import ON_GPU, ROOT, needs_gpu, python

from kgen.cache.records import Filter
from kgen.cli import main

pytestmark = pytest.mark.slow

IMPORT = "--import", ROOT / "tests/user_operators.py"


def kgen(*args, **options):
    return python("-m", "kgen", *args, timeout=280, **options)


def failures(store, record):
    return {trial.variant: trial.note for trial in store.trials(record) if trial.status == "failed"}


def test_a_candidate_that_crashes_is_recorded_as_failed(store):
    assert "1 tuned" in kgen("tune", "fragile", *IMPORT).stdout
    (record,) = store.records(Filter())
    assert record.variant == "good"
    assert failures(store, record) == dict.fromkeys(["crashes", "late"], "it crashed the worker: Killed")


def test_a_candidate_that_hangs_is_recorded_as_failed(store):
    seconds = 25 if ON_GPU else 8  # the others must compile within it
    kgen("tune", "sticky", "--shape", "100", "--time-limit", f"{seconds}s", *IMPORT)
    (record,) = store.records(Filter())
    assert failures(store, record) == {"hangs": f"it did not finish in {seconds} s"}


@needs_gpu
def test_a_candidate_that_corrupts_the_context_is_recorded_as_failed(store):
    kgen("tune", "wild", *IMPORT)
    (record,) = store.records(Filter())
    assert record.variant == "good" and "corrupted the CUDA context" in failures(store, record)["strays"]


def test_a_job_that_cannot_be_tuned_does_not_stop_the_others(store):
    result = kgen("tune", "double", "hopeless", *IMPORT, check=False, env={"KGEN_MODE": "strict"})
    assert result.returncode == 1 and "cannot tune hopeless fp32 100: no candidate" in result.stderr
    assert [record.key.operator for record in store.records(Filter())] == ["double"]


def test_a_budget_stops_the_run_and_keeps_what_it_has(store):
    from kgen.autotune.operators import registry
    from kgen.autotune.operators.jobs import Job
    from kgen.serving.dispatch import dispatch, local_pools

    registry.include(str(IMPORT[1]))
    try:
        sticky, pools = registry.operator_named("sticky"), local_pools(registry.portable_finder(), 1000, 1)
    finally:
        registry._included.clear()
        registry.operators.cache_clear()
    quick, endless = (Job(sticky, workload) for workload in sticky.workloads)
    try:
        assert len(list(dispatch([quick], pools, store, force=False, deadline=None))) == len(pools)
        assert list(dispatch([endless], pools, store, force=False, deadline=time.monotonic() + 1)) == []
    finally:
        for (worker,) in pools.values():
            worker.stop()
    assert {record.key.sizes for record in store.records(Filter())} == {"n=16"}
    assert "budget ran out with 2 left" in kgen("tune", "sticky", "--budget", "1s", *IMPORT).stdout


def test_a_stuck_worker_ends_when_kgen_tune_is_killed(tmp_path):
    command = [sys.executable, "-m", "kgen", "tune", "sticky", "--shape", "100", *IMPORT]
    env = os.environ | {"KGEN_TEST_MARKER": str(marker := tmp_path / "stuck")}
    with subprocess.Popen(command, env=env, cwd=ROOT, stdout=subprocess.PIPE) as tuner:
        while not marker.exists() and tuner.poll() is None:
            time.sleep(0.1)
        tuner.kill()
        tuner.communicate(timeout=30)  # the worker holds the same pipe
    assert marker.exists()


def test_a_file_that_another_module_hides_is_named(tmp_path):
    (file := tmp_path / "json.py").write_text("OPERATORS = []")
    assert f"rename {file}" in kgen("tune", "--import", file, check=False).stderr


def test_an_entry_point_registers_operators_for_every_command(tmp_path):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kgen.operators]\nmine = user_operators\n")
    env = {"PYTHONPATH": os.pathsep.join([*map(str, [tmp_path, ROOT / "tests", ROOT]), *filter(None, sys.path)])}
    (case,) = json.loads(kgen("bench", "double", "--json", env=env).stdout)["cases"]
    assert case["variant"] == "good" and case["peers"]["torch"] > 0
    assert json.loads(kgen("explain", "double", "--shape", "99", "--json", env=env).stdout)["status"] == "tuned"


@pytest.fixture
def cluster(tmp_path):
    """A Ray cluster on loopback, and the environment to reach it with."""
    pytest.importorskip("ray")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on 127.0.0.1
        "RAY_AUTH_MODE": "disabled",
        "KGEN_TEST_MARKER": str(tmp_path / "lost"),
        "KGEN_CACHE": str(tmp_path / "never written"),
        "PYTHONPATH": str(ROOT),
    }
    with tempfile.TemporaryDirectory() as folder:  # pytest's is too long for a socket's name
        options = f"--port={port}", f"--temp-dir={folder}", "--node-ip-address=127.0.0.1", "--num-cpus=2"
        quiet = "--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *options, *quiet]
        environment = os.environ | env | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("--block" in line for line in head.stdout), "Ray did not start"
                yield f"127.0.0.1:{port}", {name: value for name, value in env.items() if name.startswith("RAY")}
            finally:
                head.terminate()


def test_ray_retries_a_lost_workers_job_and_fills_one_database(cluster, store, tmp_path):
    address, env = cluster
    assert "3 tuned" in kgen("tune", "spread", "--ray", address, *IMPORT, env=env).stdout
    assert sorted(record.key.sizes for record in store.records(Filter())) == ["n=1024", "n=128", "n=16"]
    assert (tmp_path / "lost").exists() and not (tmp_path / "never written").exists()


@pytest.mark.parametrize(
    "gpus_up, interpret, gpus_asked, words",
    [(0, "1", 0, "set TRITON_INTERPRET=0"), (0, "0", 1, "the jobs ask for one"), (2, "1", 1, None)],
)
def test_a_cluster_with_no_gpu_up_is_named_and_can_be_asked_for_one(gpus_up, interpret, gpus_asked, words, monkeypatch):
    ray = pytest.importorskip("ray")
    from kgen.autotune.operators.registry import operators

    operators()  # Triton reads the variable as it loads
    # The GPUs go away after the first look, as idle nodes do.
    resources = mock.Mock(side_effect=[{"CPU": 1, "GPU": gpus_up}, {"CPU": 1}])
    remote = mock.Mock(side_effect=SystemExit)
    monkeypatch.setattr("kgen.serving.cluster.ray", mock.Mock(ray, cluster_resources=resources, remote=remote))
    args = ["tune", "softmax", "--shape", "2x8", "--ray", "mocked"]
    result = CliRunner().invoke(main, args, env={"TRITON_INTERPRET": interpret}, catch_exceptions=False)
    assert remote.call_args.kwargs["num_gpus"] == gpus_asked
    assert ("has no GPU up" in result.stderr and words in result.stderr) if words else not result.stderr
