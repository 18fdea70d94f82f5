"""What users saved with release 1 keeps working. tests/data/release_1/make.py made the files."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, python
from torch.utils._pytree import tree_map

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job, StoredCall
from kgen.autotune.operators.registry import operator_named
from kgen.cache.export import read_export
from kgen.cache.records import Filter
from kgen.cache.store import Store

DATA = ROOT / "tests/data/release_1"
INTERFACE = json.loads((DATA / "interface.json").read_text())
RECORDS, TRIALS = 122, 122

# Triton interprets or compiles for a whole process, and the candidates depend on which.
HINTS_SCRIPT = """
import json, pathlib, sys, torch
from triton.backends.compiler import GPUTarget
from kgen.autotune.operators import jobs
from kgen.runtime import compat, compiler
from kgen.autotune.tuner import hints
from kgen.cache.records import Filter
from kgen.cache.store import Store
from kgen.autotune.operators.registry import operator_named

if not compat.INTERPRETING:
    compiler.CompileOnlyDriver(GPUTarget("cuda", 90, 32)).activate()
for record in Store(pathlib.Path(sys.argv[1])).records(Filter(gpu=sys.argv[2])):
    if record.arguments:
        job = jobs.Job(operator_named(record.key.operator), jobs.StoredCall(record.arguments, record.tuned_on))
        task = job.task(torch.device("cpu"))
        task.key = task.key._replace(capability=record.key.capability)
        served = [candidate.name for hint, candidate in hints.hints_for(task, [record]) if hint.id == record.id]
        print(json.dumps([record.id, served]))
"""


@pytest.fixture
def saved(cache_file):
    return Store(shutil.copy(DATA / "records.db", cache_file))


@pytest.fixture
def registered():
    """Importing a function registers its ops."""
    for name in kgen.__all__:
        getattr(kgen, name)


@pytest.fixture
def exported():
    return read_export(DATA / "export.jsonl")


def test_the_database_opens_whole(saved):
    saved.check_sound()
    entries = saved.with_trials(Filter())
    assert (len(entries), sum(len(trials) for _, trials in entries)) == (RECORDS, TRIALS)
    assert [miss.operator for miss in saved.misses()] == ["attention"]
    assert len(saved.records(Filter(operator="enable"))) == 1


def test_the_export_holds_what_the_database_does(saved, exported):
    stored = {record.key: (replace(record, id=None), trials) for record, trials in saved.with_trials(Filter())}
    assert {record.key: (record, trials) for record, trials in exported} == stored


def test_the_database_can_still_be_written(saved, exported):
    assert saved.merge(exported, overwrite=True) == {"added": 0, "replaced": RECORDS, "kept": 0}


def test_stored_arguments_give_the_same_buckets(saved):
    calls = [(record.key[:4], record.arguments) for record in saved.records(Filter()) if record.arguments]
    calls += [(miss[:4], miss.arguments) for miss in saved.misses()]
    assert len(calls) == RECORDS, "the miss has arguments, and the record of `enable` has none"
    for bucket, arguments in calls:
        assert Job(operator_named(bucket[0]), StoredCall(arguments, "")).task(torch.device("cpu")).bucket == bucket


@pytest.mark.parametrize("gpu", ["interpreter", "H100"])
def test_every_winner_serves_as_a_hint(saved, gpu):
    def values(variant, config):
        """A config's keys may have new names."""
        return variant, list(json.loads(config).values())

    env = {"TRITON_INTERPRET": "1" if gpu == "interpreter" else None, "CUDA_VISIBLE_DEVICES": "-1"}
    lines = python("-c", HINTS_SCRIPT, saved.path, gpu, env=env).stdout.splitlines()
    served = {number: [values(*name) for name in names] for number, names in map(json.loads, lines)}
    records = [record for record in saved.records(Filter(gpu=gpu)) if record.arguments]
    lost = [record for record in records if served[record.id] != [values(record.variant, record.config)]]
    assert records
    assert not lost, "\n".join(f"{record.key.operator} {record.variant} {record.config}" for record in lost)


def test_the_exported_program_gives_the_same_results(registered, deterministic):
    def widened(tensor):
        return tensor.float() if tensor.is_floating_point() else tensor

    program, results = torch.export.load(DATA / "program.pt2"), torch.load(DATA / "program_results.pt")
    outputs = program.module()(*results["inputs"])
    torch.testing.assert_close(tree_map(widened, outputs), tree_map(widened, results["outputs"]), rtol=1e-4, atol=1e-5)


def test_workloads_keep_their_buckets():
    for (shape, dtype, dim, options), bucket in INTERFACE["workloads_and_buckets"]:
        workload = Workload(tuple(shape), getattr(torch, dtype), dim, options=options)
        assert list(Job(operator_named(bucket[0]), workload).task(torch.device("cpu")).bucket) == bucket, workload


@pytest.mark.parametrize("text", INTERFACE["schemas"], ids=lambda text: text.partition("(")[0])
def test_a_schema_gains_only_trailing_arguments_with_defaults(registered, text):
    old = torch._C.parse_schema(text)
    new = getattr(torch.ops.kgen, old.name.removeprefix("kgen::")).default._schema
    assert str(new).partition(" -> ")[2] == text.partition(" -> ")[2] and len(new.arguments) >= len(old.arguments)
    for before, now in zip(old.arguments, new.arguments, strict=False):
        assert (now.name, now.real_type, now.kwarg_only) == (before.name, before.real_type, before.kwarg_only)
        assert not before.has_default_value() or (now.has_default_value(), now.default_value) == (
            True,
            before.default_value,
        )
    assert all(argument.has_default_value() for argument in new.arguments[len(old.arguments) :])
