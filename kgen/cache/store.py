"""Reads and writes records.

Each operation opens its own connection, so none is shared between threads or carried over a fork. The journal is
SQLite's default: WAL is unsafe on NFS, where cluster home folders live, and writes are rare.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from kgen.cache import schema
from kgen.cache.records import Bucket, CacheError, Filter, Key, Miss, Record, Trial

BUSY_TIMEOUT_SECONDS = 5.0
MOST_NEIGHBOURS = 500


@dataclass(frozen=True)
class Store:
    path: Path
    timeout: float = BUSY_TIMEOUT_SECONDS

    def find(self, key: Key) -> Record | None:
        return next(iter(self._select(*_equal_to(key))), None)

    def in_bucket(self, bucket: Bucket) -> list[Record]:
        """The bucket's records from any GPU, Triton or source."""
        return self._select(*_equal_to(bucket))

    def near(self, bucket: Bucket) -> list[Record]:
        """The bucket's records, and a bounded number that differ from it in their sizes."""
        others = self._query(
            "SELECT * FROM records WHERE operator = :operator AND dtype = :dtype AND layout = :layout"
            f" AND sizes != :sizes LIMIT {MOST_NEIGHBOURS}",
            bucket._asdict(),
        )
        return [*self.in_bucket(bucket), *map(_from_row, others)]

    def misses(self) -> list[Miss]:
        return [Miss(**row) for row in self._query("SELECT * FROM misses ORDER BY rowid", {})]

    def log_miss(self, miss: Miss) -> None:
        with self._connect(create=True) as db, _write_lock(db):
            db.execute("INSERT OR IGNORE INTO misses VALUES (?, ?, ?, ?, ?, ?, ?)", miss)

    def forget_miss(self, miss: Miss) -> None:
        with self._connect() as db, _write_lock(db):
            db.execute("DELETE FROM misses WHERE (operator, dtype, layout, sizes, gpu) = (?, ?, ?, ?, ?)", miss[:5])

    def get(self, record_id: int) -> Record | None:
        return next(iter(self._select("id = :id", {"id": record_id})), None)

    def records(self, matching: Filter) -> list[Record]:
        return self._select(*_selected_by(matching))

    def trials(self, record: Record) -> list[Trial]:
        rows = self._query(
            "SELECT variant, config, status, microseconds, note FROM trials WHERE record_id = :id ORDER BY position",
            {"id": record.id},
        )
        return [Trial(**row) for row in rows]

    def counts(self, matching: Filter) -> list[dict[str, Any]]:
        """How many records and trials each GPU, operator and dtype has."""
        where, values = _selected_by(matching)
        return self._query(
            "SELECT gpu, operator, dtype, count(*) AS records,"
            " sum((SELECT count(*) FROM trials WHERE record_id = id)) AS trials"
            f" FROM records WHERE {where} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3",
            values,
        )

    def check_writable(self) -> None:
        """Raises unless records can be saved. It creates the file."""
        with self._connect(create=True) as db, _write_lock(db):
            db.execute("DELETE FROM records WHERE 0")

    def save(self, record: Record, trials: Sequence[Trial], *, overwrite: bool = False) -> Record:
        """Returns the record that now stands: without `overwrite`, that of whoever wrote the key first."""
        where, values = _equal_to(record.key)
        with self._connect(create=True) as db, _write_lock(db):
            if overwrite:
                db.execute(f"DELETE FROM records WHERE {where}", values)
            elif standing := list(db.table("records").rows_where(where, values)):
                return _from_row(standing[0])
            row = asdict(record) | values
            del row["key"], row["id"]
            record_id = db.table("records").insert(row).last_rowid
            db.table("trials").insert_all(
                {"record_id": record_id, "position": position, **asdict(trial)} for position, trial in enumerate(trials)
            )
            return replace(record, id=record_id)

    def clear(self, matching: Filter) -> int:
        """Deletes records with their trials, and says how many."""
        if not self.records(matching):
            return 0
        where, values = _selected_by(matching)
        with self._connect() as db, _write_lock(db):
            return db.execute(f"DELETE FROM records WHERE {where}", values).rowcount

    def _select(self, where: str, values: dict[str, Any]) -> list[Record]:
        return [_from_row(row) for row in self._query(f"SELECT * FROM records WHERE {where} ORDER BY id", values)]

    def _query(self, sql: str, values: dict[str, Any]) -> list[dict[str, Any]]:
        """Reading never creates the file."""
        with self._naming_the_file():
            if not self.path.exists():
                return []
        with self._connect() as db:
            version = schema.format_version(db)
            if version == 0:
                return []
            if version == len(schema.MIGRATIONS):
                return list(db.query(sql, values))
            with _write_lock(db):
                return list(db.query(sql, values))

    @contextmanager
    def _connect(self, *, create: bool = False) -> Iterator[Database]:
        with self._naming_the_file():
            if create:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=self.timeout)) as connection:
                connection.execute("PRAGMA foreign_keys = ON")
                yield Database(connection, execute_plugins=False)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, CacheError) as error:
            raise CacheError(f"cannot use the cache at {self.path}: {error}") from error


@contextmanager
def _write_lock(db: Database) -> Iterator[None]:
    """One transaction on a migrated file. If it fails, closing the connection rolls it back."""
    # IMMEDIATE waits its turn. A plain BEGIN that reads first fails at once when another writer got ahead.
    db.execute("BEGIN IMMEDIATE")
    schema.migrate(db)
    yield
    db.commit()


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
