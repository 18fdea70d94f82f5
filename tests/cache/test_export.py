import json
import os
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner
from helpers import ROOT, python
from sample_records import HINT, PINNED, RECORD, SPECIALISATION, TRIALS, cache, with_key

from kgen.cache import export
from kgen.cache.export import ExportError, read_export, read_file, write_export
from kgen.cache.records import CacheError, Filter, Trial
from kgen.cache.store import Store
from kgen.cli import main

FROZEN = ROOT / "tests/data/export_1.jsonl"  # every later kgen must read it, so never edit it
ENTRIES = [(HINT, []), (RECORD, TRIALS)]
FIRST, SECOND = FROZEN.read_text().splitlines()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "records.jsonl"


def changed(**fields):
    return json.dumps(json.loads(SECOND) | fields)


def test_a_format_1_export_opens_whole():
    assert read_export(FROZEN) == ENTRIES
    assert read_file(FROZEN.with_name("export_2.jsonl")) == ([(PINNED, TRIALS)], [SPECIALISATION])


def test_reading_imports_no_database_code():
    python("-c", "import sys, kgen.cache.export; assert not {'sqlite3', 'sqlite_utils', 'torch'} & set(sys.modules)")


def test_the_bytes_depend_on_neither_ids_nor_the_order_of_writing(store, file):
    store.merge(reversed(ENTRIES))
    assert cache("export", file, "--json")["exported"] == 2
    assert file.read_bytes() == FROZEN.read_bytes()
    cache("clear", "--yes")
    assert cache("import", file, "--json") == {"added": 2, "replaced": 0, "kept": 0}
    cache("export", file)
    assert file.read_bytes() == FROZEN.read_bytes()
    cache("export", file, "--op", "softmax", "--no-trials")
    assert read_export(file) == [(RECORD, [])]


def test_configs_and_text_survive_byte_for_byte(store, file):
    config = json.dumps({"z": 1.0, "a": 1, "é": {"y": 1e-7, "b": 2**70}, "f": "__import__('os')"})
    record = replace(with_key(operator="'; DROP TABLE records; --"), config=config, arguments='{"fill":-Infinity}')
    trials = [Trial("v", config, "failed", None, "a\r\nb\u2028\x85\x00\x1b[2J 😀")]
    write_export(file, [(record, trials)])
    cache("import", file)
    assert store.with_trials(Filter()) == [(replace(record, id=1), trials)]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{FIRST}\r\n{SECOND}\r\n",
        f"\n{FIRST}\n \t\n\n  {SECOND}  ",
        f"\ufeff{FIRST}\n\ufeff{SECOND}\n{FIRST}\n",
        json.dumps(json.loads(FIRST), ensure_ascii=False, separators=(",", ":")) + f"\r{SECOND}",
        FIRST.replace(', "trials": []', "") + f"\n{SECOND}",
        "\n".join(json.dumps(json.loads(line), indent=2) for line in (FIRST, SECOND)),
        f"{FIRST}\n{SECOND}\n" + json.dumps(json.loads(FIRST), sort_keys=True),
    ],
    ids=["windows", "blank", "joined", "compact", "no trials", "indented", "repeated with sorted keys"],
)
def test_files_as_people_save_them(file, text):
    file.write_bytes(text.encode())
    assert read_export(file) == ENTRIES


BAD_LINES = [
    (SECOND[:-20], "not JSON"),
    ("<<<<<<< HEAD", "git conflict marker"),
    ('{\n  "format": 1,', "not JSON"),
    ("[", "one record on each line"),
    ("[]", "not an object with a 'format'"),
    (changed(format=3, later=1), "a newer kgen wrote it (format 3"),
    (changed(format=True), "'format' must be"),
    (SECOND.replace('"gpu": "NVIDIA H100", ', ""), "'gpu' is missing"),
    (changed(id=1), "'id' is not a field"),
    (changed(capability=9.0), "'capability' must be text"),
    (changed(gpu="\ud800"), "'gpu' must be text"),
    (changed(config="{}"), "'config' must be an object"),
    *((changed(microseconds=value), "'microseconds' must be") for value in ("1", True, None, -1, 10**400)),
    (changed(microseconds=float("nan")), "NaN is not a finite"),
    (SECOND.replace("64}", "1e999}"), "1e999 is not a finite"),
    (SECOND.replace("64}", '64, "TILE": 1}'), "'TILE' appears twice"),
    *((SECOND.replace("64}", "[" * depth + "]" * depth + "}"), "nested") for depth in (40, 100_000)),
    (changed(origin="guess"), "one of hint, contest, pinned"),
    *((changed(tuned_at=value), "with its zone") for value in ("today", "2026-01-01T00:00:00")),
    *((changed(arguments=value), "empty or JSON") for value in ("print(1)", "[" * 100_000)),
    (changed(trials={}), "'trials' must be an array"),
    (changed(trials=[1]), "trial 1: it is not an object"),
    (SECOND.replace('"failed"', '"fine"'), "trial 2: 'status' must be one of"),
    (FIRST.replace("1.5", "2.5"), "line 1 has another record"),
    (changed(tuned_on="x" * export.MOST_LINE_BYTES), "limit of 8 MiB"),
]


@pytest.mark.parametrize("line, words", BAD_LINES, ids=[words for _, words in BAD_LINES])
def test_a_bad_line_is_named_and_nothing_is_imported(store, file, line, words):
    file.write_text(f"{FIRST}\n\n{line}\n")
    message = cache("import", file, code=1)
    assert f"{file}, line 3: " in message and words in message and len(message) < 400
    assert not store.path.exists()


def test_files_that_cannot_be_read(file):
    assert "No such file" in cache("import", file, code=1)
    file.write_text(FIRST, encoding="utf-16")
    assert "save the export as UTF-8" in cache("import", file, code=1)
    os.truncate(file, export.MOST_BYTES + 1)
    assert "limit of 256 MiB" in cache("import", file, code=1)


def test_who_wins_a_merge(store, file):
    origins = {a + b: (a, b) for a in ("contest", "hint") for b in ("contest", "hint")}
    store.merge((replace(with_key(sizes=name), origin=ours), []) for name, (ours, _) in origins.items())
    theirs = [replace(with_key(sizes=name), origin=origin, variant="theirs") for name, (_, origin) in origins.items()]
    write_export(file, [(record, TRIALS) for record in theirs])
    assert cache("import", file, "--json") == {"added": 0, "replaced": 1, "kept": 3}
    assert [record.key.sizes for record in store.records(Filter()) if record.variant == "theirs"] == ["hintcontest"]
    assert cache("import", file, "--overwrite", "--json")["replaced"] == 4
    assert [(record.variant, trials) for record, trials in store.with_trials(Filter())] == [("theirs", TRIALS)] * 4


def test_a_merge_that_fails_midway_changes_nothing(store):
    saved = store.save(RECORD, TRIALS)
    with pytest.raises(CacheError):
        store.merge([*ENTRIES, (replace(with_key(sizes="n=1"), config="[]"), [])], overwrite=True)
    assert store.with_trials(Filter()) == [(saved, TRIALS)]


def test_a_failed_export_leaves_the_old_file(store, file, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    store.save(RECORD, TRIALS)
    file.write_text("old")
    assert "no records match" in cache("export", file, "--op", "sofmax", code=1)
    assert "the database itself" in cache("export", store.path, code=2)
    with pytest.raises(ExportError, match="cannot export record"):
        write_export(file, [(replace(RECORD, microseconds=float("inf")), [])])
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in cache("export", file, code=1)
    monkeypatch.setattr(export, "MOST_BYTES", 100)
    assert "--no-trials" in cache("export", file, code=1)
    assert file.read_text() == "old" and set(file.parent.iterdir()) == {file, store.path}


def test_an_export_keeps_links_and_modes_and_spares_pipes(file, tmp_path):
    file.touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    write_export(link, ENTRIES)
    assert link.is_symlink() and read_export(file) == ENTRIES and file.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ExportError, match="not a plain file"):
        write_export(pipe, ENTRIES)


def test_an_export_never_replaces_a_database(store, tmp_path):
    store.save(RECORD, TRIALS)
    Store(ours := tmp_path / "other.db").save(HINT, [])
    with closing(sqlite3.connect(foreign := tmp_path / "thesis.jsonl")) as db:
        db.execute("CREATE TABLE chapters (text)")
    (link := tmp_path / "link").symlink_to(ours)
    (journal := tmp_path / "other.db-wal").write_text("not yet in the file")
    for path in ours, foreign, link, journal:
        before = path.read_bytes()
        assert "it is a database" in cache("export", path, code=1) and path.read_bytes() == before
    assert "is a database, not an export" in cache("import", ours, code=1)


def test_a_dash_is_standard_output_or_input(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.merge(ENTRIES)
    for options in [], ["--json"]:
        assert CliRunner().invoke(main, ["cache", "export", "-", *options]).stdout_bytes == FROZEN.read_bytes()
    assert list(tmp_path.iterdir()) == [store.path]
    cache("export", "./-")
    assert read_export(tmp_path / "-") == ENTRIES
    cache("clear", "--yes")
    assert "standard input, line 2" in CliRunner().invoke(main, ["cache", "import", "-"], f"{FIRST}\n[]").stderr
    assert "holds no records" in CliRunner().invoke(main, ["cache", "import", "-"], "").stderr
    assert "Added 1 record" in CliRunner().invoke(main, ["cache", "import", "-"], SECOND).stdout
    assert [record.key for record in store.records(Filter())] == [RECORD.key]


def test_a_small_import_needs_little_memory(store, file):
    write_export(file, [(with_key(sizes=str(n)), TRIALS) for n in range(50)])
    cap = "import resource; resource.setrlimit(resource.RLIMIT_AS, (250 << 20, 250 << 20))"
    assert "Added 50" in python("-c", f"{cap}; from kgen.cli import main; main()", "cache", "import", file).stdout


def test_running_out_of_memory_is_one_line(monkeypatch):
    monkeypatch.setattr(export, "_contents", lambda *args: bytes(1 << 60))
    assert "not enough memory" in cache("import", FROZEN, code=1)
