"""The database's format. `PRAGMA user_version` counts the migrations that a file has had."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from kgen.cache.records import CacheError, Key

if TYPE_CHECKING:
    from sqlite3 import Connection

    from sqlite_utils import Database

APPLICATION_ID = int.from_bytes(b"kgen")


def _create_records_and_trials(db: Database) -> None:
    # AUTOINCREMENT: an id that someone wrote down must never come to name another record.
    db.execute("""
        CREATE TABLE records (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            operator TEXT NOT NULL, dtype TEXT NOT NULL, layout TEXT NOT NULL, sizes TEXT NOT NULL,
            gpu TEXT NOT NULL, capability TEXT NOT NULL, triton TEXT NOT NULL,
            source TEXT NOT NULL, candidates TEXT NOT NULL,
            variant TEXT NOT NULL, config TEXT NOT NULL CHECK (json_type(config) = 'object'),
            microseconds REAL NOT NULL, tuned_on TEXT NOT NULL, tuned_at TEXT NOT NULL,
            UNIQUE (operator, dtype, layout, sizes, gpu, capability, triton, source, candidates)
        )""")
    db.execute("""
        CREATE TABLE trials (
            record_id INTEGER NOT NULL REFERENCES records (id) ON DELETE CASCADE,
            position INTEGER NOT NULL,
            variant TEXT NOT NULL, config TEXT NOT NULL CHECK (json_type(config) = 'object'),
            status TEXT NOT NULL, microseconds REAL, note TEXT NOT NULL,
            PRIMARY KEY (record_id, position)
        )""")


def _add_arguments_and_misses(db: Database) -> None:
    db.execute("ALTER TABLE records ADD COLUMN arguments TEXT NOT NULL DEFAULT ''")
    db.execute("ALTER TABLE records ADD COLUMN origin TEXT NOT NULL DEFAULT 'contest'")
    db.execute("""
        CREATE TABLE misses (
            operator TEXT NOT NULL, dtype TEXT NOT NULL, layout TEXT NOT NULL, sizes TEXT NOT NULL, gpu TEXT NOT NULL,
            summary TEXT NOT NULL, arguments TEXT NOT NULL,
            PRIMARY KEY (operator, dtype, layout, sizes, gpu)
        )""")


def _add_specialisations(db: Database) -> None:
    db.execute("""
        CREATE TABLE specialisations (
            operator TEXT NOT NULL, dtype TEXT NOT NULL, gpu TEXT NOT NULL, capability TEXT NOT NULL,
            source TEXT NOT NULL, digest TEXT NOT NULL, arguments TEXT NOT NULL,
            PRIMARY KEY (operator, dtype, gpu, capability, source, digest)
        )""")


# Append only: a released migration is never edited. Only a write migrates, so reads must cope with every format.
MIGRATIONS: list[Callable[[Database], None]] = [
    _create_records_and_trials,
    _add_arguments_and_misses,
    _add_specialisations,
]
FIRST_WITH_MISSES, FIRST_WITH_SPECIALISATIONS = 2, 3
# The columns that each format added to `records`.
RECORD_COLUMNS = [
    ("id", *Key._fields, "variant", "config", "microseconds", "tuned_on", "tuned_at"),
    ("arguments", "origin"),
]


def record_columns(version: int = len(MIGRATIONS)) -> str:
    return ", ".join(column for added in RECORD_COLUMNS[:version] for column in added)


def format_version(db: Database | Connection) -> int:
    """0 for an empty file. Raises for a file that this kgen must leave alone."""
    # One statement, so that another process's migration is seen whole or not at all.
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise CacheError("it is another program's database; set KGEN_CACHE to another file")
    if version > len(MIGRATIONS):
        raise CacheError(
            f"a newer kgen wrote it (format {version}, and this kgen reads up to {len(MIGRATIONS)}); "
            "upgrade kgen, or set KGEN_CACHE to another file"
        )
    return version


def migrate(db: Database) -> None:
    """Brings the file to the current format. The caller holds the write lock, and commits."""
    pending = MIGRATIONS[format_version(db) :]
    for migration in pending:
        migration(db)
    if pending:
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
