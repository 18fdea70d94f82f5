"""Tables, JSON and progress bars. Markup is off, so that no name or note is read as any."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

# rich takes about a millisecond to lay out a row.
MOST_WRAPPED_ROWS = 200
WIDEST_COLUMN = 1000


def _console(*, stderr: bool = False) -> Console:
    # In a pipe or a file, a row stays on one line.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


def print_json(value: Any, *, err: bool = False) -> None:
    click.echo(json.dumps(value, indent=2), err=err)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], numeric: Sequence[str] = ()) -> None:
    cells = [[printable(value) for value in row] for row in rows]
    if len(cells) > MOST_WRAPPED_ROWS or any(len(cell) > WIDEST_COLUMN for row in cells for cell in row):
        _print_unwrapped([headers, *cells], [header in numeric for header in headers])
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, header in enumerate(headers):
        one_word = not any(" " in row[index] for row in cells)  # a narrow terminal wraps the other columns first
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold", no_wrap=one_word)
    for row in cells:
        table.add_row(*row)
    _console().print(table)


def _print_unwrapped(rows: Sequence[Sequence[str]], to_the_right: Sequence[bool]) -> None:
    columns = []
    for column, right in zip(zip(*rows, strict=True), to_the_right, strict=True):
        lengths = [len(cell) if cell.isascii() else cell_len(cell) for cell in column]
        width, pad = min(max(lengths), WIDEST_COLUMN), str.rjust if right else str.ljust
        columns.append([pad(cell, width + len(cell) - length) for cell, length in zip(column, lengths, strict=True)])
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def printable(value: Any) -> str:
    """Text from a database must not steer the terminal."""
    if (text := str(value)).isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def microseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def track(steps: Iterable[Any], total: int, label: str) -> Iterator[Any]:
    """A progress bar on standard error, which goes when it is done."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = _console(stderr=True)
    # Drawn between steps only: a thread that redraws would disturb the timings.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        bar.refresh()
        for step in steps:
            yield step
            bar.update(task, advance=1, refresh=True)
