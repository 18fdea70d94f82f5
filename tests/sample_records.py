"""Records to store, and a way to run `kgen cache` on them."""

import json
from dataclasses import replace

from click.testing import CliRunner

from kgen.autotune.tuner import database
from kgen.cache.records import Key, Miss, Record, Specialisation, Trial
from kgen.cli import main

KEY = Key("softmax", "bf16", "inner", "n=64", "NVIDIA H100", "9.0", "3.6.0", "source", "candidates")
RECORD = Record(KEY, "inner_online", '{"TILE": 64}', 1.5, "bf16[8, 60]", "2026-01-01T00:00:00+00:00")
TRIALS = [Trial("inner_online", '{"TILE": 64}', "won", 1.5), Trial("inner_online", "{}", "failed", None, "why")]
MISS = Miss("softmax", "fp16", "inner", "n=128", "NVIDIA H100", "fp16[8, 100]", '{"shape": [8, 100]}')
# With RECORD, what the frozen files in tests/data hold.
HINT = replace(
    RECORD,
    key=KEY._replace(operator="größe"),
    config='{"Z": 1, "A": [0.5, true, null]}',
    arguments='{"shape": [8, 60]}',
    origin="hint",
)
PINNED = replace(RECORD, origin="pinned")
SPECIALISATION = Specialisation("scale", "fp32", "NVIDIA H100", "9.0", "source", "digest", '[null,[["n",3]],[]]')


def with_key(**parts):
    return replace(RECORD, key=KEY._replace(**parts))


def cache(*args, code=0):
    result = CliRunner().invoke(main, ["cache", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert not code or result.stderr.count("\n") == 1
    return result.stderr if code else json.loads(result.stdout) if "--json" in args else result.stdout


def short_waits(monkeypatch):
    monkeypatch.setattr("kgen.cache.store.BUSY_TIMEOUT_SECONDS", 0.02)
    monkeypatch.setattr(database, "SHORT_WAIT_SECONDS", dict.fromkeys(database.SHORT_WAIT_SECONDS, 0.01))
