"""The standard streams, which may be closed or full."""

import os
import sys
from typing import BinaryIO, Literal

import click

from kgen.cli.output import warn


def replace_closed_streams() -> None:
    """Python has None for a closed stream, and the next file to be opened would take its descriptor."""
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        stream = open(os.devnull, "r" if name == "stdin" else "w")  # noqa: SIM115
        os.set_inheritable(stream.fileno(), True)  # for the workers
        setattr(sys, name, stream)
    if "stdout" in closed:
        warn("standard output is closed, so nothing is printed")


def drop_unwritable_output() -> None:
    """Or Python would try again as it exits, and report the error a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def data_stream(name: Literal["stdin", "stdout"]) -> BinaryIO:
    """What a FILE of `-` stands for."""
    if getattr(sys, f"__{name}__") is None:
        raise click.ClickException(f"`-` needs {name}, which is closed")
    return getattr(sys, name).buffer
