"""What is compiled ahead, and what strict mode does about the rest."""

import pytest
import torch
import triton
from user_operators import operator, twice, variant

import kgen
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.autotune.operators.registry import operator_named
from kgen.autotune.tuner import hints, tuning
from kgen.cache.export import read_export
from kgen.cache.records import Trial
from kgen.runtime import call
from kgen.serving import warming


@pytest.fixture
def double(monkeypatch, tmp_path):
    """Makes the operator anew, with nothing compiled. Nothing runs here, so its first candidate always wins."""
    monkeypatch.setattr(tuning, "hold_contest", lambda task, *rest: [Trial(*task.candidates[0].name, "won", 1.0)])
    monkeypatch.setattr(warming, "goes_to_torch", lambda device: False)

    def make(cache_name):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / cache_name))
        twice.device_caches.clear()
        call._launchers.clear()
        made = operator("double", variant("good", blocks=(32, 64)))
        monkeypatch.setattr(warming, "operator_of_record", {"double": made}.get)
        return made

    return make


def choose(operator, n):
    return operator._selector.choose(operator.task([torch.empty(n)]))


def test_tuning_compiles_every_specialisation_of_its_bucket(double):
    choose(double("tuned"), 100)
    kgen.configure(mode="strict")
    later = double("tuned")
    assert all(choose(later, n).record for n in range(65, 129))


def test_strict_refuses_to_compile_until_warmup_has(double, monkeypatch):
    Job(first := double("tuned"), first.workloads[0]).tune()
    kgen.configure(mode="strict")
    elsewhere = double("empty")
    with pytest.raises(kgen.NotTunedError, match=r"twice is not in Triton's cache.*`kgen warmup`"):
        choose(elsewhere, 100)
    assert kgen.warmup() == 1
    compiles = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **details: compiles.append(details))
    assert all(choose(elsewhere, n).record for n in (100, 112, 128)) and not compiles


def test_every_shipped_hint_names_a_bucket_and_a_candidate_of_today():
    records = [record for record, _ in read_export(hints.SHIPPED)]
    for record in records:
        task = Job(operator_named(record.key.operator), StoredCall(record.arguments, "")).task(torch.device("cpu"))
        assert task.bucket == record.key[:4]
        assert (record.variant, record.config) in [candidate.name for candidate in task.candidates], record.tuned_on
    assert records
