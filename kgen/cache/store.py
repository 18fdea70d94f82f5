"""Reads and writes records.

Each operation opens its own connection, so none is shared between threads or carried over a fork. The journal is
SQLite's default: WAL is unsafe on NFS, where cluster home folders live, and writes are rare.

Only a write imports sqlite-utils, which takes a second where it finds pandas. A tuned program only reads.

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
from typing import TYPE_CHECKING, Any, Literal, get_args

from kgen.cache import schema
from kgen.cache.records import Bucket, CacheError, Filter, Key, Miss, Origin, Record, Specialisation, Trial

if TYPE_CHECKING:
    from sqlite_utils import Database

BUSY_TIMEOUT_SECONDS = 5.0
MOST_NEIGHBOURS = 500
FORGET_MISS = "DELETE FROM misses WHERE (operator, dtype, layout, sizes, gpu) = (?, ?, ?, ?, ?)"
TRIAL_COLUMNS = "variant, config, status, microseconds, note"
MISS_COLUMNS = ", ".join(Miss._fields)

SPECIALISATION_COLUMNS = ", ".join(Specialisation._fields)
ADD_SPECIALISATION = (
    f"INSERT INTO specialisations ({SPECIALISATION_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)
ORIGINS = get_args(Origin)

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
                _rows(db, f"{family} AND {condition}", bucket._asdict())
                for condition in (
                    "sizes = :sizes ORDER BY id",
                    f"sizes < :sizes ORDER BY sizes DESC LIMIT {MOST_NEIGHBOURS}",
                    f"sizes > :sizes ORDER BY sizes LIMIT {MOST_NEIGHBOURS}",
                )
            )
            others = filter(None, chain.from_iterable(zip_longest(*sides)))
            return [_from_row(row) for row in chain(same, islice(others, MOST_NEIGHBOURS))]

    def misses(self, matching: Filter | None = None) -> list[Miss]:
        where, values = _selected_by(matching or Filter())
        sql = f"SELECT {MISS_COLUMNS} FROM misses WHERE {where} ORDER BY rowid"
        return [Miss(**row) for row in self._query(sql, values, schema.FIRST_WITH_MISSES)]

    def log_miss(self, miss: Miss) -> None:
        with self._connect(create=True) as connection, _writing(connection) as db:
            # OR IGNORE would also hide a row that a user's NOT NULL column refuses.
            db.execute(f"INSERT INTO misses ({MISS_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", miss)

    def forget_miss(self, miss: Miss) -> None:
        with self._connect() as connection, _writing(connection) as db:
            db.execute(FORGET_MISS, miss[:5])

    def specialisations(self, matching: Filter) -> list[Specialisation]:
        where, values = _selected_by(matching)
        sql = f"SELECT {SPECIALISATION_COLUMNS} FROM specialisations WHERE {where} ORDER BY rowid"
        return [Specialisation(**row) for row in self._query(sql, values, schema.FIRST_WITH_SPECIALISATIONS)]

    def has_specialisation(self, call: Specialisation) -> bool:
        where = " AND ".join(f"{column} = :{column}" for column in call._fields if column != "arguments")
        sql = f"SELECT 1 FROM specialisations WHERE {where}"
        return bool(self._query(sql, call._asdict(), schema.FIRST_WITH_SPECIALISATIONS))

    def log_specialisation(self, call: Specialisation) -> None:
        with self._connect(create=True) as connection, _writing(connection) as db:
            db.execute(ADD_SPECIALISATION, call)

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
            records = _rows(db, f"{_select_records(db)} WHERE {where} ORDER BY id", values)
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
        with self._connect(create=True) as connection, _writing(connection) as db:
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
                schema.format_version(connection)
                [(verdict,)] = connection.execute("PRAGMA integrity_check(1)")
            if verdict != "ok":
                raise CacheError(f"it is corrupt ({' '.join(verdict.split())})")
            if os.access(self.path, os.W_OK) and self.path.stat().st_size:
                with closing(sqlite3.connect(f"{uri}?mode=rw", self.timeout, uri=True)) as connection:
                    connection.execute("BEGIN IMMEDIATE")  # a stuck writer does not stop readers

    def save(self, record: Record, trials: Sequence[Trial], *, overwrite: bool = False) -> Record:
        """Returns the record that now stands.

        Without `overwrite` that is the first to be written for the key, unless this one has a later origin. A pinned
        record stands either way.
        """
        with self._connect(create=True) as connection, _writing(connection) as db:
            db.execute(FORGET_MISS, record.key[:5])
            return _put(db, record, trials, ("hint", "contest") if overwrite else ())[0]

    def merge(
        self,
        entries: Iterable[tuple[Record, Sequence[Trial]]],
        specialisations: Iterable[Specialisation] = (),
        *,
        overwrite: bool = False,
    ) -> dict[Outcome, int]:
        """Saves all or none, and counts what became of the records."""
        counts: dict[Outcome, int] = {"added": 0, "replaced": 0, "kept": 0}
        with self._connect(create=True) as connection:
            # Changed pages wait in memory. Writing one to the file early would shut readers out until the commit.
            connection.execute("PRAGMA cache_spill = OFF")
            with _writing(connection) as db:
                for record, trials in entries:
                    counts[_put(db, record, trials, ORIGINS if overwrite else ())[1]] += 1
                connection.executemany(ADD_SPECIALISATION, specialisations)
        return counts

    def set_winner(self, record: Record, winner: Trial, origin: Origin) -> bool:
        """The trials stay as they were measured. False if the record has gone."""
        with self._connect() as connection, _writing(connection) as db:
            sql = "UPDATE records SET variant = ?, config = ?, microseconds = ?, origin = ? WHERE id = ?"
            return db.execute(sql, [winner.variant, winner.config, winner.microseconds, origin, record.id]).rowcount > 0

    def delete(self, records: Sequence[Record]) -> int:
        """Deletes these records, but none that has replaced one since it was read, and says how many."""
        if not records:
            return 0
        with self._connect() as connection, _writing(connection) as db:
            return db.conn.executemany("DELETE FROM records WHERE id = ?", [(r.id,) for r in records]).rowcount

    def clear(self, matching: Filter) -> int:
        """Deletes records with their trials, misses and specialisations. It says how many records."""
        if not (self.counts(matching) or self.misses(matching) or self.specialisations(matching)):
            return 0
        where, values = _selected_by(matching)
        with self._connect() as connection, _writing(connection) as db:
            db.execute(f"DELETE FROM misses WHERE {where}", values)
            db.execute(f"DELETE FROM specialisations WHERE {where}", values)
            return db.execute(f"DELETE FROM records WHERE {where}", values).rowcount

    def _select(self, where: str, values: dict[str, Any]) -> list[Record]:
        with self._reading() as db:
            if db is None:
                return []
            rows = _rows(db, f"{_select_records(db)} WHERE {where} ORDER BY id", values)
        return [_from_row(row) for row in rows]

    def _query(self, sql: str, values: dict[str, Any], since: int = 1) -> list[dict[str, Any]]:
        with self._reading(since) as db:
            return [] if db is None else _rows(db, sql, values)

    @contextmanager
    def _reading(self, since: int = 1) -> Iterator[sqlite3.Connection | None]:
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
    def _connect(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        with self._naming_the_file():
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=self.timeout)) as connection:
                connection.execute("PRAGMA foreign_keys = ON")
                yield connection

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, CacheError) as error:
            raise CacheError(f"cannot use the cache at {self.path}: {error}") from error


def _rows(db: Database | sqlite3.Connection, sql: str, values: dict[str, Any]) -> list[dict[str, Any]]:
    cursor = db.execute(sql, values)
    return [dict(zip((column[0] for column in cursor.description), row, strict=True)) for row in cursor]


@contextmanager
def _writing(connection: sqlite3.Connection) -> Iterator[Database]:
    """One transaction on a migrated file. If it fails, closing the connection rolls it back."""
    from sqlite_utils import Database

    db = Database(connection, execute_plugins=False)
    # IMMEDIATE waits its turn. A plain BEGIN that reads first fails at once when another writer got ahead.
    db.execute("BEGIN IMMEDIATE")
    schema.migrate(db)
    yield db
    db.commit()


def _put(db: Database, record: Record, trials: Sequence[Trial], replaces: Sequence[str]) -> tuple[Record, Outcome]:
    """A standing record of an origin in `replaces` goes, whatever this one's is."""
    where, values = _equal_to(record.key)
    sql = f"SELECT {schema.record_columns()} FROM records WHERE {where}"
    found = [_from_row(row) for row in _rows(db, sql, values)]
    for standing in found:
        if standing.origin not in (*replaces, *ORIGINS[: ORIGINS.index(record.origin)]):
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


def _select_records(db: sqlite3.Connection) -> str:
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
