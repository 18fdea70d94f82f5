"""Frozen and strict modes, hints, and the search."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, ROOT, needs_gpu, python, randn
from sample_records import cache, short_waits
from small_kernels import by_blocks
from triton import Config
from user_operators import operator, twice, variant

import kgen
from kgen.autotune import Buffer, autotune, libentry
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators
from kgen.autotune.tuner.contest import hold_contest
from kgen.cache.records import Filter
from kgen.runtime import serial

BLOCKS = 16, 32, 64, 128


def doubler():
    """With nothing in memory, as in a new process."""
    return operator("double", variant("good", blocks=BLOCKS))


def edit(store, assignment, block):
    with sqlite3.connect(store.path) as db:
        config = json.dumps({"BLOCK": block, "num_warps": 4})
        db.execute(f"UPDATE records SET {assignment}, config = ? WHERE id = (SELECT max(id) FROM records)", [config])


def test_frozen_takes_the_nearest_record_and_logs_one_miss(store, contests):
    for n, block in (60, 32), (4000, 128):
        doubler()(randn(n))
        edit(store, "id = id", block)
    kgen.configure(mode="frozen")
    double = doubler()
    for n, block in (200, 32), (201, 32), (2000, 128):
        x = randn(n)
        assert torch.equal(double(x), 2 * x)
        explanation = kgen.explain(double, x)
        assert (explanation.status, explanation.config["BLOCK"]) == ("untuned", block) and "sizes" in explanation.reason
    assert len(contests) == 2 and [miss.sizes for miss in store.misses()] == ["n=256", "n=2048"]


def test_a_frozen_guess_is_replaced_once_tuning_is_allowed(contests, monkeypatch, store):
    kernel = libentry()(autotune([Config({"BLOCK": block}) for block in BLOCKS], ["n"])(twice))
    double, x, out = doubler(), randn(50), randn(50)

    def run():
        kernel[by_blocks](x, out, 50)
        assert torch.equal(double(x), out) and torch.equal(out, 2 * x)

    monkeypatch.setenv("KGEN_MODE", " Frozen")
    run()
    assert not contests and len(store.misses()) == 2
    kgen.configure(mode="tune")
    run()
    assert len(contests) == 2 and not store.misses()


@pytest.mark.slow
def test_strict_names_a_command_that_mends_the_miss(store):
    kgen.configure(mode="strict")
    x, mask = randn(3, 41, 5).transpose(1, 2), torch.rand(41, device=DEVICE) > 0.2
    calls = lambda: kgen.softmax(x, scale=0.37, mask=mask), lambda: kgen.attention(x, x, x, window=(3, 1))
    for call in calls:
        with pytest.raises(kgen.NotTunedError, match=r"has no record.*`kgen tune --misses`"):
            call()
    with pytest.raises(kgen.NotTunedError, match="KGEN_MODE=tune"):
        autotune([Config({"BLOCK": block}) for block in BLOCKS], ["n"])(twice)[by_blocks](x, x, 1)
    result = python("-m", "kgen", "tune", "--misses")
    assert "2 tuned" in result.stdout and "Skipping twice" in result.stderr
    assert [miss.operator for miss in store.misses()] == ["twice"]
    assert kgen.warmup() == 2 and all(call().isfinite().all() for call in calls)


@pytest.mark.slow
def test_after_a_warmup_a_fused_operator_needs_no_database(cache_file):
    rows = f"torch.tensor([[1.0, 5.0] * 20] * 6, device='{DEVICE}')"
    call = f"kgen.layer_norm({rows}, 40).view(-1, 2).round(decimals=5).unique(dim=0).tolist()"
    python("-c", f"import kgen, torch; {call}")
    served = f"import kgen, os, torch; kgen.warmup(); os.remove({str(cache_file)!r}); print({call})"
    assert python("-c", served, env={"KGEN_MODE": "strict"}).stdout == "[[-1.0, 1.0]]\n"


def test_a_guess_that_was_warmed_up_is_still_logged_as_a_miss(store, tmp_path, contests):
    (file := tmp_path / "calls.toml").write_text('[[workload]]\noperator = "logsumexp"\nshape = "4x29"\ndtype = "fp32"')
    kgen.configure(mode="frozen")
    assert kgen.warmup(file) == 2 and not store.misses()
    kgen.logsumexp(randn(4, 29), -1)
    assert len(store.misses()) == 1 and not contests


def test_warmup_takes_a_users_operator_or_says_that_it_cannot(store):
    (double := doubler())(randn(50))
    assert kgen.warmup() == 1 and double.name == "double"
    edit(store, "operator = 'elsewhere'", 16)
    with pytest.warns(RuntimeWarning, match="does not warm up elsewhere"):
        assert kgen.warmup() == 0


def test_a_bad_mode_is_named(monkeypatch):
    with pytest.raises(ValueError, match="mode must be one of tune, frozen, strict, not 'fast'"):
        kgen.configure(mode="fast")
    monkeypatch.setenv("KGEN_MODE", "froze")
    with pytest.raises(ValueError, match="KGEN_MODE must be"):
        doubler()(randn(9))


def test_a_record_of_another_triton_is_a_hint_and_never_a_hit(store, contests):
    doubler()(x := randn(50))
    edit(store, "triton = '3.0.0'", 64)
    explanation = kgen.explain(doubler(), x)
    assert (explanation.status, explanation.config["BLOCK"]) == (
        "untuned",
        64,
    ) and "triton (3.0.0" in explanation.reason
    kgen.configure(mode="strict")
    with pytest.raises(kgen.NotTunedError):
        doubler()(x)
    kgen.configure(mode="tune")
    doubler()(x)
    record = store.get(2)
    assert (record.origin, json.loads(record.config)["BLOCK"], len(store.trials(record))) == ("hint", 64, 1)


def test_a_hint_that_has_become_wrong_loses(store):
    def with_a_fault():
        return operator("double", variant("wrong", FACTOR=3), variant("good"))

    with_a_fault()(randn(50))
    old, wrong = store.get(1), with_a_fault().task([randn(50)]).candidates[0]
    store.clear(Filter())
    store.save(replace(old, key=old.key._replace(source="old"), variant="wrong", config=wrong.config), [])
    with_a_fault()(randn(50))
    newest = store.records(Filter())[1]
    assert (newest.variant, newest.origin) == ("good", "contest")


def test_another_generation_of_gpu_gives_no_hint(store):
    doubler()(x := randn(50))
    edit(store, "capability = '5.0', gpu = 'old'", 64)
    assert kgen.explain(doubler(), x).config["BLOCK"] == BLOCKS[0]


@pytest.mark.slow
def test_kgen_tune_races_a_record_that_was_only_a_checked_hint(store):
    command = "-m", "kgen", "tune", "double", "--import", ROOT / "tests/user_operators.py"
    operator("double", variant("good", blocks=(32, 64)))(randn(100))
    edit(store, "origin = 'hint'", 64)
    assert "1 tuned" in python(*command).stdout
    assert [record.origin for record in store.records(Filter())] == ["contest"]


def test_a_rank_that_finishes_second_adopts_the_first_ones_winner(store):
    first, second = doubler(), doubler()
    first(x := randn(50))
    edit(store, "id = id", 16)
    choice = second._selector.tune(second.task([x]), overwrite=False)
    assert (choice.record.id, choice.candidate.configs[0].kwargs["BLOCK"]) == (1, 16)


def test_a_search_finds_the_best_of_a_smooth_space_in_a_fraction_of_the_trials(monkeypatch):
    class Bowl:
        on_gpu = False

        def __init__(self, device):
            pass

        def sample(self, runs, repeats, reset):
            configs = {name: json.loads(name[1]) for name in runs}
            return {name: [1 + abs(one["A"] - 6) + abs(one["B"] - 3)] for name, one in configs.items()}

    monkeypatch.setattr("kgen.autotune.tuner.task.Stopwatch", Bowl)
    task = doubler().task([randn(5)])
    task.candidates = [
        replace(task.candidates[0], configs=(Config({"A": a, "B": b}),)) for a in range(10) for b in range(10)
    ]
    task.max_trials = 24
    trials = hold_contest(task)
    assert len(trials) == 24 and [trial.status for trial in trials].count("won") == 1
    assert json.loads(trials[0].config) == {"A": 6, "B": 3, "num_warps": 4}


def test_every_built_in_call_survives_json():
    for one in operators().values():
        for workload in one.workloads[:12]:
            task = Job(one, workload).task()
            again = type(task)(one, serial.from_json(task.as_json()), task.device)
            assert (again.bucket, again.summary()) == (task.bucket, task.summary())


@pytest.mark.parametrize(
    "text",
    [
        '[{"dtype": "load"}]',
        '[{"class": "Popen", "fields": {"args": "ls"}}]',
        '[{"buffer": [[4], "float32", [-1], 0]}]',
        '[{"buffer": 3}]',
        "[" * 5000,
    ],
    ids=range(5),
)
def test_stored_arguments_are_only_data(text):
    with pytest.raises(ValueError, match="stored arguments cannot be read"):
        serial.from_json(text)


def test_arguments_with_no_json_form_are_not_stored():
    assert serial.to_json([Buffer((1,), torch.float32), twice]) == ""


@needs_gpu
def test_a_first_call_during_capture_is_logged_and_later_tuned(store, contests):
    double, x, graph = doubler(), randn(77), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = double(x)
    graph.replay()
    assert torch.equal(y, 2 * x) and not contests and len(store.misses()) == 1
    double(x)
    assert len(contests) == 1


def test_a_lock_is_named_and_is_no_miss(store, monkeypatch, caplog):
    short_waits(monkeypatch)
    doubler()(x := randn(50))
    double = doubler()
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        kgen.configure(mode="strict")
        with pytest.warns(RuntimeWarning), pytest.raises(kgen.NotTunedError, match="database is locked") as error:
            double(x)
        kgen.configure(mode="frozen")
        with caplog.at_level("INFO", "kgen"):
            assert torch.equal(doubler()(x), 2 * x)
    assert "locked" in caplog.text and "no record" not in caplog.text + str(error.value)
    kgen.configure(mode="strict")
    assert torch.equal(double(x), 2 * x) and not store.misses()
    with pytest.raises(kgen.NotTunedError, match="has no record"):
        double(randn(500))


def test_a_call_works_with_a_users_column(store, contests):
    store.check_writable()
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("ALTER TABLE records ADD COLUMN owner TEXT")
    x = randn(50)
    assert all(torch.equal(doubler()(x), 2 * x) for _ in range(2)) and len(contests) == 1


@pytest.mark.parametrize("imported", [True, False], ids=["imported", "already stored"])
def test_a_config_that_jq_has_rewritten_is_a_hit(store, tmp_path, imported):
    def double():
        return operator("double", variant("good", blocks=BLOCKS, STRAY=0, FACTOR=2.0))

    double()(x := randn(50))
    rewritten = {"BLOCK": 64, "FACTOR": 2, "STRAY": 0, "num_warps": 4}
    if imported:
        line = json.loads(cache("export", "-")) | {"config": rewritten}
        (file := tmp_path / "sorted").write_text(json.dumps(line, sort_keys=True, indent=2))
        cache("import", file, "--overwrite")
    else:
        store.save(replace(store.get(1), config=json.dumps(rewritten)), [], overwrite=True)
    kgen.configure(mode="strict")
    assert torch.equal(double()(x), 2 * x) and kgen.explain(double(), x).config["BLOCK"] == 64
    assert kgen.explain(double(), randn(500)).config["BLOCK"] == 64  # as a hint
    assert double().task([x]).find("good", json.dumps(rewritten | {"STRAY": False})) is None


def test_the_order_of_keys_in_stored_arguments_does_not_matter():
    attention = operators()["attention"]
    text = Job(attention, attention.workloads[0]).task().as_json()
    in_order = json.dumps(json.loads(text), sort_keys=True, separators=(",", ":"))
    assert in_order != text and serial.to_json(serial.from_json(in_order)) == text
