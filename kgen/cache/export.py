"""Records as sorted JSON Lines, fit for git. It imports no database code, so that reading shipped hints is quick."""

import json
import re
import reprlib
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

from kgen.cache import strict_json
from kgen.cache.canonical import canonical
from kgen.cache.files import SQLITE_HEADER, is_database, replace_file
from kgen.cache.records import Key, Origin, Record, Specialisation, Status, Trial

# On every line and not in a header, so that files can be joined, filtered and merged line by line.
# A line has the first format that can hold it: 2 for a pinned record or a specialisation.
FORMAT = 2
MOST_BYTES = 256 * 2**20
MOST_LINE_BYTES = 8 * 2**20

RECORD_FIELDS = (*Key._fields, "variant", "config", "microseconds", "origin", "tuned_on", "tuned_at", "arguments")
TRIAL_FIELDS = ("variant", "config", "status", "microseconds", "note")
CONFLICT_MARKERS = ("<<<<<<<", "|||||||", "=======", ">>>>>>>")
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, and SQLite cannot store it


class ExportError(ValueError):
    """An export cannot be read or written. The message names the file, the line if there is one, and the cause."""


class Contents(NamedTuple):
    entries: list[tuple[Record, list[Trial]]]
    specialisations: list[Specialisation]


def read_export(path: Path) -> list[tuple[Record, list[Trial]]]:
    return read_file(path).entries


def read_file(path: Path) -> Contents:
    """All that the file holds, or an error: never a part of it."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise ExportError(f"cannot read {path}: {error.strerror}") from error


def read_stream(file: BinaryIO, name: str) -> Contents:
    entries: dict[Key, tuple[Record, list[Trial]]] = {}
    first_lines: dict[Key, int] = {}
    specialisations = []
    for number, line in _record_texts(_contents(file, name)):
        try:
            if isinstance(entry := _from_line(line), Specialisation):
                specialisations.append(entry)
            elif entry:
                key = entry[0].key
                if key in entries and _comparable(*entries[key]) != _comparable(*entry):
                    raise ValueError(f"line {first_lines[key]} has another record for the same key; keep one of them")
                entries.setdefault(key, entry)
                first_lines.setdefault(key, number)
        except ValueError as error:
            raise ExportError(f"{name}, line {number}: {error}") from None
    return Contents(list(entries.values()), specialisations)


def write_export(
    path: Path, entries: Iterable[tuple[Record, Sequence[Trial]]], specialisations: Iterable[Specialisation] = ()
) -> None:
    """Replaces the file in one step."""
    lines = export_lines(entries, specialisations)
    try:
        if path.exists() and not path.is_file():
            raise ExportError(f"cannot write {path}: it is not a plain file")
        if is_database(path):
            raise ExportError(f"cannot write {path}: it is a database; name another file, such as records.jsonl")
        replace_file(path, lines)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}") from error


def export_lines(
    entries: Iterable[tuple[Record, Sequence[Trial]]], specialisations: Iterable[Specialisation] = ()
) -> list[bytes]:
    """Raises unless `read_export` would take them."""
    lines = []
    for record, trials in sorted(entries, key=lambda entry: entry[0].key):
        try:
            lines.append(_to_line(record, trials))
            _from_line(lines[-1])
        except ValueError as error:
            raise ExportError(f"cannot export record {record.id} ({record.key.operator!r}): {error}") from None
    for call in sorted(specialisations):
        try:
            lines.append(f"{json.dumps({'format': 2, 'specialisation': call._asdict()})}\n".encode())
            _from_line(lines[-1])
        except (ValueError, TypeError) as error:
            raise ExportError(f"cannot export a specialisation of {call.operator!r}: {error}") from None
    if sum(map(len, lines)) > MOST_BYTES:
        raise ExportError(f"the export would be over the limit of {MOST_BYTES >> 20} MiB; use --no-trials or a filter")
    return lines


def _contents(file: BinaryIO, name: str) -> bytes:
    # In pieces, since one read sets aside memory for all that it may return.
    pieces, size = [], 0
    while piece := file.read(2**20):
        if (size := size + len(piece)) > MOST_BYTES:
            raise ExportError(
                f"{name} is over the limit of {MOST_BYTES >> 20} MiB for an export; split it between lines"
            )
        pieces.append(piece)
    if pieces and pieces[0].startswith(SQLITE_HEADER):
        raise ExportError(f"{name} is a database, not an export; set KGEN_CACHE to it and run `kgen cache export`")
    return b"".join(pieces)


def _record_texts(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each line with its number. A record that jq has spread over lines, from `{` to `}`, counts as its first."""
    lines = enumerate(data.splitlines(), 1)
    for number, line in lines:
        parts = [line]
        if line.removeprefix(BOM_UTF8).rstrip() == b"{":
            for _, part in lines:
                parts.append(part)
                if part.startswith(b"}"):
                    break
        yield number, b" ".join(parts)


def _comparable(record: Record, trials: Sequence[Trial]) -> tuple[Record, list[Trial]]:
    return (
        replace(record, config=canonical(record.config), arguments=canonical(record.arguments)),
        [replace(trial, config=canonical(trial.config)) for trial in trials],
    )


def _to_line(record: Record, trials: Sequence[Trial]) -> bytes:
    def ordered(values: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        return {name: values[name] for name in names} | {"config": json.loads(values["config"])}

    fields = {
        "format": 2 if record.origin == "pinned" else 1,
        **ordered(record.key._asdict() | vars(record), RECORD_FIELDS),
        "trials": [ordered(vars(trial), TRIAL_FIELDS) for trial in trials],
    }
    return f"{json.dumps(fields)}\n".encode()


def _from_line(line: bytes) -> tuple[Record, list[Trial]] | Specialisation | None:
    """None for a blank line."""
    if len(line) > MOST_LINE_BYTES:
        raise ValueError(f"it is over the limit of {MOST_LINE_BYTES >> 20} MiB for one record")
    try:
        text = line.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save the export as UTF-8") from None
    if not text.strip():
        return None
    if text.startswith(CONFLICT_MARKERS):
        raise ValueError("it is a git conflict marker; finish the merge, keeping one record for each key")
    if text.strip() == "[":
        raise ValueError("it starts an array, and an export has one record on each line; `jq -c '.[]'` converts it")
    fields = strict_json.loads(text)
    if not isinstance(fields, dict) or "format" not in fields:
        raise ValueError("it is not an object with a 'format', as `kgen cache export` writes on each line")
    if type(version := fields.pop("format")) is not int or version < 1:
        raise _not_a("format", "a whole number from 1", version)
    if version > FORMAT:
        raise ValueError(f"a newer kgen wrote it (format {version}, and this kgen reads up to {FORMAT}); upgrade kgen")
    if [*fields] == ["specialisation"]:
        return Specialisation(**_checked(fields["specialisation"], Specialisation._fields))
    if not isinstance(trials := fields.pop("trials", []), list):
        raise _not_a("trials", "an array", trials)
    values = _checked(fields, RECORD_FIELDS)
    key = Key(*(values.pop(name) for name in Key._fields))
    return Record(key, **values), [_trial(trial, number) for number, trial in enumerate(trials, 1)]


def _trial(fields: Any, number: int) -> Trial:
    try:
        return Trial(**_checked(fields, TRIAL_FIELDS, nullable="microseconds"))
    except ValueError as error:
        raise ValueError(f"trial {number}: {error}") from None


def _checked(fields: Any, names: Sequence[str], nullable: str = "") -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise ValueError("it is not an object")
    if missing := [name for name in names if name not in fields]:
        raise ValueError(f"{missing[0]!r} is missing")
    if unknown := [name for name in fields if name not in names]:
        raise ValueError(f"{reprlib.repr(unknown[0])} is not a field of format {FORMAT}")
    return {name: None if name == nullable and value is None else _value(name, value) for name, value in fields.items()}


def _value(name: str, value: Any) -> Any:
    """The field as the database holds it."""
    if name == "config":
        if not isinstance(value, dict):
            raise _not_a(name, "an object", value)
        return json.dumps(value)
    if name == "microseconds":
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
            raise _not_a(name, "a number from 0", value)
        return float(value)
    if not isinstance(value, str) or SURROGATE.search(value):
        raise _not_a(name, "text", value)
    if name in _CHOICES and value not in _CHOICES[name]:
        raise _not_a(name, f"one of {', '.join(_CHOICES[name])}", value)
    if name == "tuned_at" and not _is_time(value):
        raise _not_a(name, "a time with its zone, such as 2026-01-31T12:00:00+00:00", value)
    if name == "arguments" and value:
        try:
            json.loads(value)  # not strictly: a call may well pass an infinity
        except (ValueError, RecursionError):
            raise _not_a(name, "empty or JSON", value) from None
    return value


_CHOICES = {"origin": get_args(Origin), "status": get_args(Status)}


def _is_time(text: str) -> bool:
    try:
        return datetime.fromisoformat(text).tzinfo is not None
    except ValueError:
        return False


def _not_a(name: str, kind: str, value: Any) -> ValueError:
    return ValueError(f"{name!r} must be {kind}, not {reprlib.repr(value)}")
