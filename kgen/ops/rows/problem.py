"""The problem of an operator whose template extends _row_reduction.py.jinja."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kgen.autotune import Buffer, Problem
from kgen.dtypes import short_name
from kgen.ops.rows.layout import Layout

SATURATING_ELEMENTS, SATURATING_PROGRAMS = 1 << 24, 1024
# No config spans more rows than this, unless they are so short that together they have no more elements than this.
WIDEST_TILE, ELEMENTS_OF_SHORT_ROWS = 64, 4096


@dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
    template: str
    rows: Layout
    inputs: Mapping[str, Any]
    targets: Mapping[str, Any]
    """The kernels' arguments for the template's `inputs`, and for its `targets`."""
    reads_two: bool = False
    """A tile's values take twice the registers."""
    per_row: bool = False
    """As in the template."""
    may_split: bool = True
    """False if the call must be one launch."""


def layout_words(rows: Layout, buffers: Mapping[str, Buffer], dtype: Any) -> list[str]:
    others = [f"{name}:{short_name(buffer.dtype)}" for name, buffer in buffers.items() if buffer.dtype != dtype]
    return [rows.name, *others]


def sizes_of(rows: Layout) -> dict[str, int]:
    """Rows beyond those that fill the GPU many times over, or a tile, do not change the winner, so they are capped."""
    length_bits = max(rows.n - 1, 0).bit_length()
    enough = max(SATURATING_PROGRAMS * (WIDEST_TILE if rows.crosswise else 1), SATURATING_ELEMENTS >> length_bits)
    widest = max(WIDEST_TILE, ELEMENTS_OF_SHORT_ROWS >> length_bits)
    return {"n": rows.n, "rows": min(rows.batch * rows.rows, enough), "run": min(rows.rows, widest)}
