import itertools
import multiprocessing
import os
import random
import signal
import sqlite3
import time
import warnings
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest
import torch
from helpers import DEVICE, ROOT, python
from sample_records import HINT, KEY, MISS, PINNED, RECORD, SPECIALISATION, TRIALS, cache, short_waits, with_key
from small_kernels import BLOCKS, accumulate, by_blocks

from kgen.autotune import autotune
from kgen.autotune.tuner import database
from kgen.cache import schema
from kgen.cache.durations import parse_duration
from kgen.cache.location import cache_path
from kgen.cache.records import Bucket, CacheError, Filter, Key
from kgen.cache.store import MOST_NEIGHBOURS, Store
from kgen.cli import output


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


def test_a_contest_replaces_a_hint_and_nothing_else_does(store):
    hint = store.save(replace(RECORD, origin="hint"), TRIALS[:1])
    assert store.save(replace(RECORD, origin="hint", variant="other"), []) == hint
    contest = store.save(RECORD, TRIALS)
    assert (contest.origin, store.trials(contest), store.trials(hint)) == ("contest", TRIALS, [])
    assert store.save(hint, []) == contest


def test_near_is_bounded_and_keeps_the_sizes_that_are_most_alike(store):
    store.merge((with_key(sizes=f"d={d} n={n}"), []) for d in (128, 32, 64) for n in range(MOST_NEIGHBOURS + 1))
    store.save(with_key(dtype="fp16", sizes="d=64 n=7"), [])
    own, *others = store.near(Bucket("softmax", "bf16", "inner", "d=64 n=7"))
    assert own.key.sizes == "d=64 n=7" and len(others) == MOST_NEIGHBOURS
    assert {(record.key.dtype, record.key.sizes[:4]) for record in others} == {("bf16", "d=64")}


def test_a_lookup_does_the_same_work_in_a_larger_database(store, monkeypatch):
    steps, work, connect = [], [], sqlite3.connect

    def counting(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.set_progress_handler(lambda: steps.append(1), 100)
        return connection

    monkeypatch.setattr(sqlite3, "connect", counting)
    for count in (2000, 8000):
        store.merge((with_key(sizes=f"n={n}"), []) for n in range(count))
        steps.clear()
        store.find(KEY), store.near(Bucket(*KEY[:4]))
        store.near(Bucket(*KEY[:3], "n=1500x"))
        work.append(len(steps))
    assert work[1] < 1.3 * work[0]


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


def load_frozen(store, version):
    with closing(sqlite3.connect(store.path)) as db:
        db.executescript((ROOT / f"tests/data/format_{version}.sql").read_text(encoding="utf-8"))


@pytest.mark.parametrize("read_only", [False, True])
def test_a_format_1_file_opens_whole_and_reading_leaves_it_alone(store, monkeypatch, read_only):
    load_frozen(store, 1)
    before, record = store.path.read_bytes(), replace(RECORD, id=1)
    if read_only:
        connecting_with(monkeypatch, "PRAGMA query_only = ON")
    assert store.with_trials(Filter()) == [(record, TRIALS)]
    assert (store.find(KEY), store.trials(record), store.misses()) == (record, TRIALS, [])
    assert store.near(Bucket(*KEY[:3], "n=1")) == [record]
    assert "1 records and 2 trials" in cache("stats") and store.path.read_bytes() == before


def test_a_write_migrates_a_format_1_file(store):
    load_frozen(store, 1)
    store.log_miss(MISS)
    store.save(HINT, [])
    assert store.with_trials(Filter()) == [(replace(RECORD, id=1), TRIALS), (replace(HINT, id=2), [])]
    assert store.misses() == [MISS]


def test_a_format_2_file_opens_whole(store):
    load_frozen(store, 2)
    assert store.with_trials(Filter()) == [(replace(RECORD, id=1), TRIALS), (replace(HINT, id=2), [])]
    assert store.misses() == [MISS]


def test_a_format_3_file_opens_whole(store):
    load_frozen(store, 3)
    assert store.with_trials(Filter()) == [(replace(PINNED, id=1), TRIALS), (replace(HINT, id=2), [])]
    assert (store.misses(), store.specialisations(Filter())) == ([MISS], [SPECIALISATION])


def test_a_migration_keeps_the_records_and_a_failed_one_changes_nothing(store, monkeypatch):
    saved = store.save(RECORD, TRIALS)
    before = store.path.read_bytes()
    migrations = [*schema.MIGRATIONS, lambda db: db.execute("CREATE TABLE later (x)")]
    monkeypatch.setattr(schema, "MIGRATIONS", [*migrations, lambda db: db.execute("not sql")])
    with pytest.raises(CacheError):
        store.check_writable()
    assert store.path.read_bytes() == before
    monkeypatch.setattr(schema, "MIGRATIONS", migrations)
    store.check_writable()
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
@pytest.mark.slow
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


def write_until_killed(store, life, pipe):
    for number in itertools.count():
        sizes = f"{life}.{number}"
        store.merge([(with_key(sizes=sizes, dtype=dtype), TRIALS) for dtype in ("fp16", "fp32")])
        store.save(with_key(sizes=sizes), TRIALS)
        os.write(pipe, f"{sizes}\n".encode())
        store.save(RECORD, TRIALS, overwrite=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_kill_9_during_writes_100_times(store):
    store.save(RECORD, TRIALS)
    committed, mid_write, chance = set(), 0, random.Random(0)
    journal = store.path.with_name(f"{store.path.name}-journal")
    for life in range(100):
        reading, writing = os.pipe()
        child = multiprocessing.get_context("fork").Process(target=write_until_killed, args=(store, life, writing))
        child.start()
        os.close(writing)
        with open(reading) as reports:
            try:
                first = reports.readline()
                time.sleep(chance.uniform(0, 0.01))
            finally:
                child.kill()
                child.join()
            committed.update((first + reports.read()).split())
        assert child.exitcode == -signal.SIGKILL
        mid_write += journal.exists()

        entries = store.with_trials(Filter())
        sizes = {dtype: {r.key.sizes for r, _ in entries if r.key.dtype == dtype} for dtype in ("bf16", "fp16", "fp32")}
        assert committed | {KEY.sizes} <= sizes["bf16"]
        assert committed <= sizes["fp16"] == sizes["fp32"]
        assert all(trials == TRIALS for _, trials in entries)
        with closing(sqlite3.connect(store.path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert db.execute("PRAGMA foreign_key_check").fetchall() == []
    assert mid_write and len(committed) >= 100


def test_misses_are_listed_once_and_cleared_by_the_filters(store):
    assert cache("misses") == "No misses.\n" and not store.path.exists()
    other = MISS._replace(operator="mine", summary="[bold]\x1b[2J")
    for miss in (MISS, MISS, other):
        store.log_miss(miss)
    assert cache("misses", "--json") == [MISS._asdict(), other._asdict()]
    assert r"[bold]\x1b[2J" in cache("misses", "--op", "mine")
    assert "0 records and 2 misses" in cache("clear", code=2)
    assert cache("clear", "--op", "softmax", "--yes") == "Deleted 0 records and 1 miss.\n"
    assert store.misses() == [other]
    store.forget_miss(other)
    assert store.misses() == []


def test_prune(store):
    assert cache("prune") == "No records are stale.\n" and not store.path.exists()
    now = datetime.now(UTC).isoformat()
    for record, when in [
        (with_key(triton="3.7.0"), now),
        (RECORD, "2020-01-01T00:00:00+00:00"),  # written later, and tuned earlier
        (with_key(gpu="A100"), "2020-01-01T00:00:00Z"),
        (with_key(gpu="A100", source="old"), "2020-01-01T05:00:00+05:30"),
        (with_key(sizes="n=1"), "2020-01-01T00:00:00+00:00"),
        (with_key(sizes="n=1", candidates="as old"), "2020-01-01T00:00:00+00:00"),
    ]:
        store.save(replace(record, tuned_at=when), TRIALS)

    def left_after(*options):
        cache("prune", "--yes", *options)
        return [record.id for record in store.records(Filter())]

    assert "--yes to delete 2 records" in cache("prune", code=2)
    assert "empty" in cache("prune", "--yes", "--gpu=", code=2)
    assert "not a duration" in cache("prune", "--yes", "--older-than", "90", code=2)
    assert left_after("--gpu", "h100") == [1, 3, 4, 5, 6]
    assert left_after() == [1, 3, 5, 6]
    assert left_after("--older-than", "90d") == [1]
    assert cache("stats", "--json")["trials"] == len(TRIALS)


def test_prune_export_and_import_need_neither_torch_nor_triton(store, tmp_path):
    store.save(RECORD, TRIALS)
    script = f"""
import sys
from kgen.cli import main
for args in (["export", {str(tmp_path / "a")!r}], ["import", {str(tmp_path / "a")!r}], ["prune", "-y"], ["misses"]):
    main(["cache", *args], standalone_mode=False)
assert not {{"torch", "triton"}} & set(sys.modules)
"""
    python("-c", script)


def test_durations():
    texts = ["90s", "10m", "1h30m", "2d", "10 min", " 1.5 Hours ", "1 day, 2 h", "1w", "500ms", "0s"]
    assert list(map(parse_duration, texts)) == [90, 600, 5400, 172_800, 600, 5400, 93_600, 604_800, 0.5, 0]
    for text in ["", "90", "1h30", "-1s", "m", "1,5h", "3 months", "1:30", "nan s", "9" * 400 + "s"]:
        with pytest.raises(ValueError, match="is not a duration"):
            parse_duration(text)


def test_hints_are_marked_and_a_long_list_looks_as_a_short_one(store, monkeypatch):
    store.save(RECORD, TRIALS)
    assert "origin" not in cache("list") and "arguments" not in cache("show", 1)
    store.merge([(HINT, []), (with_key(operator="行列\x1b[2J"), [])])
    short = cache("list")
    assert "hint" in short and HINT.arguments in cache("show", 2)
    monkeypatch.setattr(output, "MOST_WRAPPED_ROWS", 1)
    assert cache("list").splitlines() == [line.rstrip() for line in short.splitlines()]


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
    short_waits(monkeypatch)
    store.save(RECORD, TRIALS)
    with closing(sqlite3.connect(store.path)) as other:
        match trouble:
            case "locked":
                other.execute("BEGIN IMMEDIATE")
            case "read_only":  # file modes do not bind root
                connecting_with(monkeypatch, "PRAGMA query_only = ON")
            case "full":
                connecting_with(monkeypatch, "PRAGMA max_page_count = 1")
                monkeypatch.setattr("kgen.autotune.decorators.call_log.to_json", lambda *_: "x" * 10_000)
                monkeypatch.setattr("kgen.autotune.decorators.autotuner.KernelTask.summary", lambda task: "x" * 10_000)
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


def test_a_large_import_lets_readers_in(store):
    saved, seen = store.save(RECORD, TRIALS), []

    def entries():
        # Several times SQLite's page cache.
        yield from ((replace(with_key(sizes=str(n)), tuned_on="x" * 20_000), TRIALS) for n in range(500))
        seen.extend(Store(store.path, timeout=0).records(Filter()))

    assert store.merge(entries())["added"] == 500 and seen == [saved]


def test_winners_are_stored_and_waited_for_again_after_a_lock(store, monkeypatch):
    short_waits(monkeypatch)
    store.check_writable()
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.warns(RuntimeWarning, match="locked"):
            assert database.save(RECORD, TRIALS, overwrite=False).id is None
    waits, connect = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, timeout: waits.append(timeout) or connect(path, timeout))
    assert [database.save(with_key(sizes=sizes), TRIALS, overwrite=False).id for sizes in "ab"] == [1, 2]
    assert waits == [0.01, 0.02]


@pytest.mark.parametrize("column", ["mine", "id TEXT", "key TEXT NOT NULL DEFAULT 'x'", "twice AS (2)"])
@pytest.mark.parametrize("version", [1, 2])
def test_columns_that_a_user_adds_change_nothing(store, tmp_path, version, column):
    def everything():
        cache("export", tmp_path / "export")
        printed = [cache(*command.split(), "--json") for command in ("list", "show 1", "misses")]
        near = store.near(Bucket(*KEY[:4]))
        return printed, cache("stats", "--json")["groups"], near, (tmp_path / "export").read_text()

    load_frozen(store, version)
    before = everything()
    with closing(sqlite3.connect(store.path)) as db:
        for table in ["records", "trials", "misses"][column.startswith("id") : version + 1]:
            db.execute(f"ALTER TABLE {table} ADD COLUMN {column}")
    assert everything() == before
    assert cache("import", tmp_path / "export", "--overwrite", "--json")["replaced"] == version
    store.log_miss(miss := MISS._replace(sizes="n=1"))
    assert store.misses()[-1] == miss and store.trials(store.find(KEY)) == TRIALS


def test_a_required_column_with_no_default_is_named(store):
    store.check_writable()
    with closing(sqlite3.connect(store.path)) as db:
        for table in "records", "misses":
            db.execute(f"ALTER TABLE {table} ADD COLUMN owner TEXT CHECK (owner NOT NULL)")
    for write in lambda: store.log_miss(MISS), lambda: store.save(RECORD, TRIALS):
        with pytest.raises(CacheError, match="owner"):
            write()
