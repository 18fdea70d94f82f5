"""Writes users' files: in one step, and never over a database."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

SQLITE_HEADER = b"SQLite format 3\0"


def is_database(path: Path) -> bool:
    """Whether it is any program's SQLite file, or the journal of one."""
    real = os.path.realpath(path)
    return any(map(_has_header, {real, re.sub(r"-(journal|wal|shm)$", "", real)}))


def _has_header(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(SQLITE_HEADER)) == SQLITE_HEADER


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".kgen-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
