import multiprocessing
import sqlite3
import warnings
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, ROOT
from kernels import BLOCKS, accumulate, by_blocks

from kgen.autotune import autotune
from kgen.cache import schema
from kgen.cache.location import cache_path
from kgen.cache.records import CacheError, Filter, Key, Record, Trial
from kgen.cache.store import Store

KEY = Key("softmax", "bf16", "inner", "n=64", "NVIDIA H100", "9.0", "3.6.0", "source", "candidates")
RECORD = Record(KEY, "inner_online", '{"TILE": 64}', 1.5, "bf16[8, 60]", "2026-01-01T00:00:00+00:00")
TRIALS = [Trial("inner_online", '{"TILE": 64}', "won", 1.5), Trial("inner_online", "{}", "failed", None, "why")]


def with_key(**parts):
    return replace(RECORD, key=KEY._replace(**parts))


def test_round_trip(store):
    saved = store.save(RECORD, TRIALS)
    assert store.find(KEY) == store.get(saved.id) == saved
    assert store.trials(saved) == TRIALS
    assert [store.find(KEY._replace(**{part: "other"})) for part in Key._fields] == [None] * len(KEY)


def test_the_first_writer_wins_unless_overwritten(store):
    first, other = store.save(RECORD, TRIALS), replace(RECORD, variant="other")
    assert store.save(other, []) == first
    second = store.save(other, TRIALS[:1], overwrite=True)
    assert (store.records(Filter()), store.trials(first), second.id) == ([second], [], 2)


def test_filters_are_text_and_not_sql(store):
    for operator in ("softmax", "softmax.backward", "softmax2", "log_softmax", "'; DROP TABLE records; --"):
        store.save(with_key(operator=operator), TRIALS)

    def operators(**filters):
        return [record.key.operator for record in store.records(Filter(**filters))]

    assert operators(operator="softmax") == ["softmax", "softmax.backward"]
    assert operators(operator="'; DROP TABLE records; --") == ["'; DROP TABLE records; --"]
    assert operators(gpu="%") == operators(operator="soft_ax") == operators(dtype="fp16") == []
    assert len(operators(gpu="h100", dtype="bf16")) == 5


def test_reading_creates_nothing(store):
    assert (store.find(KEY), store.clear(Filter()), store.path.exists()) == (None, 0, False)


def test_kgen_cache_names_a_file_or_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for setting, path in [
        ("~/a.db", "a.db"),
        ("~", "records.db"),
        ("~/new/", "new/records.db"),
        ("", ".cache/kgen/records.db"),
    ]:
        monkeypatch.setenv("KGEN_CACHE", setting)
        assert cache_path() == tmp_path / path


def test_a_format_1_file_opens_whole(store):
    with closing(sqlite3.connect(store.path)) as db:
        db.executescript((ROOT / "tests/data/format_1.sql").read_text())
    assert store.records(Filter()) == [replace(RECORD, id=1)]
    assert store.trials(store.get(1)) == TRIALS


def test_a_migration_keeps_the_records_and_a_failed_one_changes_nothing(store, monkeypatch):
    saved = store.save(RECORD, TRIALS)
    before = store.path.read_bytes()
    migrations = [*schema.MIGRATIONS, lambda db: db.execute("CREATE TABLE later (x)")]
    monkeypatch.setattr(schema, "MIGRATIONS", [*migrations, lambda db: db.execute("not sql")])
    with pytest.raises(CacheError):
        store.find(KEY)
    assert store.path.read_bytes() == before
    monkeypatch.setattr(schema, "MIGRATIONS", migrations)
    assert store.find(KEY) == saved
    with closing(sqlite3.connect(store.path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (len(migrations),)


def write_in_step(folder, barrier, worker):
    for attempt in range(30):
        barrier.wait(60)
        store, record = Store(folder / f"{attempt}/records.db", timeout=60), with_key(sizes=str(worker))
        assert store.find(record.key) is None
        store.save(record, TRIALS)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_16_processes_start_on_a_new_database_30_times(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(16)
    workers = [context.Process(target=write_in_step, args=(tmp_path, barrier, worker)) for worker in range(16)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 16
    for attempt in range(30):
        (counts,) = Store(tmp_path / f"{attempt}/records.db").counts(Filter())
        assert (counts["records"], counts["trials"]) == (16, 32)


def connecting_with(monkeypatch, statement):
    connect = sqlite3.connect

    def limited(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute(statement)
        return connection

    monkeypatch.setattr(sqlite3, "connect", limited)


@pytest.mark.parametrize(
    "trouble, words",
    [
        ("locked", "locked"),
        ("read_only", "readonly"),
        ("full", "full"),
        ("corrupt", "not a database"),
        ("truncated", "malformed"),
        ("newer", "newer kgen"),
        ("foreign", "another program"),
    ],
)
def test_a_database_in_trouble_costs_one_warning(trouble, words, store, monkeypatch, contests):
    store.save(RECORD, TRIALS)
    with closing(sqlite3.connect(store.path)) as other:
        match trouble:
            case "locked":
                other.execute("BEGIN IMMEDIATE")
            case "read_only":  # file modes do not bind root
                connecting_with(monkeypatch, "PRAGMA query_only = ON")
            case "full":
                connecting_with(monkeypatch, "PRAGMA max_page_count = 1")
                monkeypatch.setattr("kgen.autotune.autotuner.KernelTask.summary", lambda task: "x" * 10_000)
            case "corrupt":
                store.path.write_bytes(b"my thesis " * 500)
            case "truncated":
                store.path.write_bytes(store.path.read_bytes()[:5000])
            case "newer":
                other.execute("PRAGMA user_version = 99")
            case "foreign":
                other.execute("PRAGMA application_id = 0")
        before = store.path.read_bytes()
        kernel, x = autotune(BLOCKS, ["n"])(accumulate), torch.ones(50, device=DEVICE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for n in (50, 50, 40):
                kernel[by_blocks](x, out := torch.zeros_like(x), n)
                assert out.sum() == n
    (message,) = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert words in message and str(store.path) in message
    assert len(contests) == 2 and store.path.read_bytes() == before
