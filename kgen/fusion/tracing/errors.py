"""Finds the user's line, and says why it cannot be fused."""

import linecache
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_NOT_THE_USERS = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parents[1]))


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f'  File "{self.file}", line {self.number}\n    {linecache.getline(*self).strip()}'


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def users_line() -> Line:
    frame = users_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


class Refusal(Exception):
    """Raised inside an operation, whose name is added on the way out."""


def unsupported(what: str, why: str = "", line: Line | None = None) -> NotImplementedError:
    return NotImplementedError(f"kgen.fuse does not support {what}{f': {why}' * bool(why)}\n{line or users_line()}")
