"""Reads users' files within limits, and says where a fault lies."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MOST_KEY_PARTS = 8
# Every branch matches even if the text ends early, so nothing is scanned twice.
STRING_OR_COMMENT = re.compile(
    r'"""(?:[^\\]|\\.?)*?(?:"{3,5}|\Z)|"(?:[^"\\\n]|\\.)*"?' r"|'{3}.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*", re.DOTALL
)
LONG_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{MOST_KEY_PARTS}}}")


def read_limited(path: Path, most_bytes: int) -> bytes:
    with open(path, "rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ValueError(f"it is larger than the limit of {most_bytes >> 20} MiB")
    return data


def parse_toml(text: str) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of a dotted key's parts.
    bare = STRING_OR_COMMENT.sub(lambda found: "_" + "\n" * found[0].count("\n"), text)
    if key := LONG_KEY.search(bare):
        line = bare.count("\n", 0, key.start()) + 1
        raise ValueError(f"line {line} has a dotted key of more than {MOST_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"it is not TOML: {error}") from error


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Puts the place before a refusal. Operators refuse with any of the last four types."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{place}: it is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    except RecursionError:
        raise ValueError(f"{place}: it is nested too deeply") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ValueError(f"{place}: {error}") from error
