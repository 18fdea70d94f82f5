"""The problem of an operator whose template extends _row_reduction.py.jinja."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kgen.autotune import Buffer, Problem
from kgen.dtypes import short_name
from kgen.rows.layout import Layout, arrange

SATURATING_ELEMENTS, SATURATING_PROGRAMS = 1 << 24, 1024
# Buckets tell runs apart up to this many rows, or further if together the rows have no more elements than this.
WIDEST_TILE, ELEMENTS_OF_SHORT_ROWS = 64, 4096


@dataclass(frozen=True, kw_only=True)
class RowProblem(Problem):
    template: str | Path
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


def describe_rows(
    template: str | Path,
    dims: Collection[int],
    inputs: Mapping[str, Any],
    targets: Mapping[str, Any],
    *,
    per_row: Collection[str] = (),
    layout: Sequence[str] = (),
    dtype: torch.dtype | None = None,
    peeling: bool = True,
    reads_two: bool = False,
    may_split: bool = True,
) -> RowProblem:
    """The Problem of a template that extends kgen's row reduction.

    Args:
        template: The Path of a `.py.jinja` file.
        dims: The dimensions that make a row.
        inputs: The kernels' arguments for the template's `inputs`. The first has the full shape, and other tensors
            broadcast to it. A tensor may have any strides.
        targets: Those for its `targets`.
        per_row: The tensors that have one value for each row.
        layout: Words for the bucket, one for each option that changes the kernel.
        dtype: The one to render the template for, if not the first input's.
        peeling: As the template sets it.
        reads_two: A tile holds two values for each element, so it should be smaller.
        may_split: False keeps the call to one launch.
    """
    buffers = {name: value for name, value in (*inputs.items(), *targets.items()) if isinstance(value, Buffer)}
    first = buffers[next(iter(inputs))]
    shape, dtype, rank = first.shape, dtype or first.dtype, len(first.shape) or 1
    if not all(-rank <= dim < rank for dim in dims):
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, not {list(dims)}")
    rows = arrange(shape, [dim % rank for dim in dims], buffers, per_row, may_peel=peeling)
    full = {name: buffer for name, buffer in buffers.items() if name not in per_row} if per_row else buffers
    return RowProblem(
        dtype=dtype,
        sizes=sizes_of(rows),
        layout=", ".join([*layout_words(rows, full, dtype), *layout]),
        template=template,
        rows=rows,
        inputs={name: rows.operands.get(name, value) for name, value in inputs.items()},
        targets={name: rows.operands.get(name, value) for name, value in targets.items()},
        reads_two=reads_two,
        per_row=full.keys().isdisjoint(targets),
        may_split=may_split,
    )


def layout_words(rows: Layout, buffers: Mapping[str, Buffer], dtype: Any) -> list[str]:
    others = [f"{name}:{short_name(buffer.dtype)}" for name, buffer in buffers.items() if buffer.dtype != dtype]
    return [rows.name, *others]


def sizes_of(rows: Layout) -> dict[str, int]:
    """Rows beyond those that fill the GPU many times over, or a tile, do not change the winner, so they are capped."""
    length_bits = max(rows.n - 1, 0).bit_length()
    enough = max(SATURATING_PROGRAMS * (WIDEST_TILE if rows.crosswise else 1), SATURATING_ELEMENTS >> length_bits)
    widest = max(WIDEST_TILE, ELEMENTS_OF_SHORT_ROWS >> length_bits)
    return {"n": rows.n, "rows": min(rows.batch * rows.rows, enough), "run": min(rows.rows, widest)}
