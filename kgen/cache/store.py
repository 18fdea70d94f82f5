"""Reads and writes records.

Each operation opens its own connection, so none is shared between threads or carried over a fork. The journal is
SQLite's default: WAL is unsafe on NFS, where cluster home folders live, and writes are rare.

Users may add columns, so every statement names its own.
"""

from __future__ import annotations

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kgen.cache import schema
from kgen.cache.records import Bucket, CacheError, Filter, Key, Miss, Record, Trial

if TYPE_CHECKING:
    from sqlite_utils import Database

BUSY_TIMEOUT_SECONDS = 5.0
MOST_NEIGHBOURS = 500
FORGET_MISS = "DELETE FROM misses WHERE (operator, dtype, layout, sizes, gpu) = (?, ?, ?, ?, ?)"
TRIAL_COLUMNS = "variant, config, status, microseconds, note"
MISS_COLUMNS = ", ".join(Miss._fields)

Outcome = Literal["added", "replaced", "kept"]


@dataclass(frozen=True)
class Store:
    path: Path
    timeout: float = field(default_factory=lambda: BUSY_TIMEOUT_SECONDS)

    def find(self, key: Key) -> Record | None:
        return next(iter(self._select(*_equal_to(key))), None)

    def in_bucket(self, bucket: Bucket) -> list[Record]:
        """The bucket's records from any GPU, Triton or source."""
        return self._select(*_equal_to(bucket))

    def near(self, bucket: Bucket) -> list[Record]:
        """The bucket's records, and a bounded number that differ from it in their sizes."""
        with self._reading() as db:
            if db is None:
                return []
            family = f"{_select_records(db)} WHERE operator = :operator AND dtype = :dtype AND layout = :layout"
            # Outwards along the key's index, so that a large family yields the sizes that begin as the bucket's do.
            same, *sides = (
                db.query(f"{family} AND {condition}", bucket._asdict())
                for condition in (
                    "sizes = :sizes ORDER BY id",
                    f"sizes < :sizes ORDER BY sizes DESC LIMIT {MOST_NEIGHBOURS}",
                    f"sizes > :sizes ORDER BY sizes LIMIT {MOST_NEIGHBOURS}",
                )
            )
            # Read to their ends: an unfinished statement would keep its lock after the connection is closed.
            others = filter(None, chain.from_iterable(zip_longest(*map(list, sides))))
            return [_from_row(row) for row in chain(same, islice(others, MOST_NEIGHBOURS))]

    def misses(self, matching: Filter | None = None) -> list[Miss]:
        where, values = _selected_by(matching or Filter())
        sql = f"SELECT {MISS_COLUMNS} FROM misses WHERE {where} ORDER BY rowid"
        return [Miss(**row) for row in self._query(sql, values, schema.FIRST_WITH_MISSES)]

    def log_miss(self, miss: Miss) -> None:
        with self._connect(create=True) as db, _write_lock(db):
            # OR IGNORE would also hide a row that a user's NOT NULL column refuses.
            db.execute(f"INSERT INTO misses ({MISS_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", miss)

    def forget_miss(self, miss: Miss) -> None:
        with self._connect() as db, _write_lock(db):
            db.execute(FORGET_MISS, miss[:5])

    def get(self, record_id: int) -> Record | None:
        return next(iter(self._select("id = :id", {"id": record_id})), None)

    def records(self, matching: Filter) -> list[Record]:
        return self._select(*_selected_by(matching))

    def trials(self, record: Record) -> list[Trial]:
        sql = f"SELECT {TRIAL_COLUMNS} FROM trials WHERE record_id = :id ORDER BY position"
        return [Trial(**row) for row in self._query(sql, {"id": record.id})]

    def with_trials(self, matching: Filter) -> list[tuple[Record, list[Trial]]]:
        """The records and their trials as they stood at one moment."""
        where, values = _selected_by(matching)
        with self._reading() as db:
            if db is None:
                return []
            records = list(db.query(f"{_select_records(db)} WHERE {where} ORDER BY id", values))
            rows = db.execute(
                f"SELECT record_id, {TRIAL_COLUMNS} FROM trials"
                f" WHERE record_id IN (SELECT id FROM records WHERE {where}) ORDER BY record_id, position",
                values,
            ).fetchall()
        trials = defaultdict(list)
        for record_id, *fields in rows:
            trials[record_id].append(Trial(*fields))
        return [(record, trials[record.id]) for record in map(_from_row, records)]

    def counts(self, matching: Filter) -> list[dict[str, Any]]:
        """How many records and trials each GPU, operator and dtype has."""
        where, values = _selected_by(matching)
        return self._query(
            "SELECT gpu, operator, dtype, count(*) AS records,"
            " sum((SELECT count(*) FROM trials WHERE record_id = records.id)) AS trials"
            f" FROM records WHERE {where} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3",
            values,
        )

    def check_writable(self) -> None:
        """Raises unless records can be saved. It creates the file."""
        with self._connect(create=True) as db, _write_lock(db):
            db.execute("DELETE FROM records WHERE 0")

    def check_sound(self) -> None:
        """Raises unless the file exists, is this kgen's, is whole and is not locked. It changes nothing."""
        uri = self.path.absolute().as_uri()
        with self._naming_the_file():
            # Read-write, SQLite would replay a journal. Read-only, it skips CHECKs and litters beside a WAL file.
            journal = any(os.path.exists(f"{self.path.resolve()}-{kind}") for kind in ("journal", "wal"))
            with closing(
                sqlite3.connect(f"{uri}?mode={'ro' if journal else 'rw'}", self.timeout, uri=True)
            ) as connection:
                schema.format_version(_database(connection))
                [(verdict,)] = connection.execute("PRAGMA integrity_check(1)")
            if verdict != "ok":
                raise CacheError(f"it is corrupt ({' '.join(verdict.split())})")
            if os.access(self.path, os.W_OK) and self.path.stat().st_size:
                with closing(sqlite3.connect(f"{uri}?mode=rw", self.timeout, uri=True)) as connection:
                    connection.execute("BEGIN IMMEDIATE")  # a stuck writer does not stop readers

    def save(self, record: Record, trials: Sequence[Trial], *, overwrite: bool = False) -> Record:
        """Returns the record that now stands.

        Without `overwrite` that is the first to be written for the key, except that a contest replaces a hint.
        """
        with self._connect(create=True) as db, _write_lock(db):
            db.execute(FORGET_MISS, record.key[:5])
            return _put(db, record, trials, overwrite)[0]

    def merge(
        self, entries: Iterable[tuple[Record, Sequence[Trial]]], *, overwrite: bool = False
    ) -> dict[Outcome, int]:
        """Saves all or none, and counts what became of them."""
        counts: dict[Outcome, int] = {"added": 0, "replaced": 0, "kept": 0}
        with self._connect(create=True) as db:
            # Changed pages wait in memory. Writing one to the file early would shut readers out until the commit.
            db.execute("PRAGMA cache_spill = OFF")
            with _write_lock(db):
                for record, trials in entries:
                    counts[_put(db, record, trials, overwrite)[1]] += 1
        return counts

    def delete(self, records: Sequence[Record]) -> int:
        """Deletes these records, but none that has replaced one since it was read, and says how many."""
        if not records:
            return 0
        with self._connect() as db, _write_lock(db):
            return db.conn.executemany("DELETE FROM records WHERE id = ?", [(r.id,) for r in records]).rowcount

    def clear(self, matching: Filter) -> int:
        """Deletes records with their trials, and misses. It says how many records."""
        if not self.counts(matching) and not self.misses(matching):
            return 0
        where, values = _selected_by(matching)
        with self._connect() as db, _write_lock(db):
            db.execute(f"DELETE FROM misses WHERE {where}", values)
            return db.execute(f"DELETE FROM records WHERE {where}", values).rowcount

    def _select(self, where: str, values: dict[str, Any]) -> list[Record]:
        with self._reading() as db:
            if db is None:
                return []
            rows = list(db.query(f"{_select_records(db)} WHERE {where} ORDER BY id", values))
        return [_from_row(row) for row in rows]

    def _query(self, sql: str, values: dict[str, Any], since: int = 1) -> list[dict[str, Any]]:
        with self._reading(since) as db:
            return [] if db is None else list(db.query(sql, values))

    @contextmanager
    def _reading(self, since: int = 1) -> Iterator[Database | None]:
        """One snapshot of the file, or None if it has not reached the format `since`.

        Reading neither creates nor migrates the file, which may be read-only or shared with an older kgen. The fields
        that an older format lacks take `Record`'s defaults.
        """
        with self._naming_the_file():
            exists = self.path.exists()
        if not exists:
            yield None
            return
        with self._connect() as db:
            db.execute("BEGIN")
            yield db if schema.format_version(db) >= since else None

    @contextmanager
    def _connect(self, *, create: bool = False) -> Iterator[Database]:
        with self._naming_the_file():
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=self.timeout)) as connection:
                connection.execute("PRAGMA foreign_keys = ON")
                yield _database(connection)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, CacheError) as error:
            raise CacheError(f"cannot use the cache at {self.path}: {error}") from error


def _database(connection: sqlite3.Connection) -> Database:
    from sqlite_utils import Database  # late, since it imports pandas where that is installed

    return Database(connection, execute_plugins=False)


@contextmanager
def _write_lock(db: Database) -> Iterator[None]:
    """One transaction on a migrated file. If it fails, closing the connection rolls it back."""
    # IMMEDIATE waits its turn. A plain BEGIN that reads first fails at once when another writer got ahead.
    db.execute("BEGIN IMMEDIATE")
    schema.migrate(db)
    yield
    db.commit()


def _put(db: Database, record: Record, trials: Sequence[Trial], overwrite: bool) -> tuple[Record, Outcome]:
    where, values = _equal_to(record.key)
    sql = f"SELECT {schema.record_columns()} FROM records WHERE {where}"
    found = [_from_row(row) for row in db.query(sql, values)]
    for standing in found:
        if not overwrite and (standing.origin, record.origin) != ("hint", "contest"):
            return standing, "kept"
        db.execute("DELETE FROM records WHERE id = ?", [standing.id])
    row = values | vars(record)
    del row["key"], row["id"]
    insert = f"INSERT INTO records ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    record_id = db.execute(insert, list(row.values())).lastrowid
    db.conn.executemany(
        f"INSERT INTO trials (record_id, position, {TRIAL_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?)",
        [(record_id, at, t.variant, t.config, t.status, t.microseconds, t.note) for at, t in enumerate(trials)],
    )
    return replace(record, id=record_id), "replaced" if found else "added"


def _select_records(db: Database) -> str:
    return f"SELECT {schema.record_columns(schema.format_version(db))} FROM records"


def _selected_by(matching: Filter) -> tuple[str, dict[str, Any]]:
    return (
        "(:operator IS NULL OR instr(operator || '.', :operator || '.') = 1)"
        " AND (:dtype IS NULL OR instr(',' || dtype || ',', ',' || :dtype || ','))"
        " AND (:gpu IS NULL OR instr(lower(gpu), lower(:gpu)))",
        asdict(matching),
    )


def _equal_to(parts: Key | Bucket) -> tuple[str, dict[str, Any]]:
    return " AND ".join(f"{column} = :{column}" for column in parts._fields), parts._asdict()


def _from_row(row: dict[str, Any]) -> Record:
    key = Key(*(row.pop(column) for column in Key._fields))
    return Record(key, **row)
