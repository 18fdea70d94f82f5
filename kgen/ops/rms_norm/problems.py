"""Checks a call, and describes it as a row reduction."""

from collections.abc import Mapping
from typing import Any

import torch

from kgen.autotune import Buffer
from kgen.ops.arguments import FLOATS, check_float
from kgen.ops.rows.layout import arrange
from kgen.ops.rows.problem import RowProblem, layout_words, sizes_of


def forward_outputs(x: Buffer, shape: Any, weight: Any, eps: Any, residual: Buffer | None, *rest: Any) -> list[Any]:
    """The result and, with a residual, the sum."""
    return [Buffer(x.shape, x.dtype), residual and Buffer(x.shape, residual.dtype)]


def backward_outputs(x: Buffer, shape: tuple[int, ...], weight: Buffer | None, *rest: Any) -> list[Any]:
    """The gradient of x, which is what was normalised, and the weight's if the last argument wants it."""
    return [Buffer(x.shape, x.dtype), Buffer(shape, weight.dtype) if rest[-1] and weight is not None else None]


def forward(
    x: Buffer, shape: tuple[int, ...], weight: Buffer | None, eps: float, residual: Buffer | None, round_first: bool
) -> RowProblem:
    _check(x, shape, weight, residual)
    out, total = forward_outputs(x, shape, weight, eps, residual)
    inputs = {"x": x, "residual": residual, "weight": weight}
    return _problem("rms_norm", x.dtype, shape, inputs, {"out": out, "total": total}, eps, round_first)


def backward(
    x: Buffer,
    shape: tuple[int, ...],
    weight: Buffer | None,
    eps: float,
    dtotal: Buffer | None,
    round_first: bool,
    dy: Buffer,
    wants_dweight: bool,
) -> RowProblem:
    _check(x, shape, weight, dtotal)
    dx, dweight = backward_outputs(x, shape, weight, wants_dweight)
    inputs = {"x": x, "dy": dy, "dtotal": dtotal, "weight": weight}
    return _problem("rms_norm_backward", dy.dtype, shape, inputs, {"dx": dx}, eps, round_first, dweight)


def _check(x: Buffer, shape: tuple[int, ...], weight: Buffer | None, residual: Buffer | None) -> None:
    check_float("rms_norm", x.dtype)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape must be the last sizes of the input's {list(x.shape)}, not {list(shape)}")
    if weight is not None and weight.shape != shape:
        raise ValueError(f"weight must have the normalized_shape, {list(shape)}, not {list(weight.shape)}")
    if weight is not None and weight.dtype not in FLOATS:
        raise TypeError(f"weight must be float16, bfloat16 or float32, not {weight.dtype}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual must have the input's shape, {list(x.shape)}, not {list(residual.shape)}")
    if residual is not None and residual.dtype not in (x.dtype, torch.float32):
        raise TypeError(f"residual must be float32 or the input's {x.dtype}, not {residual.dtype}")


def _problem(
    template: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    inputs: Mapping[str, Any],
    targets: Mapping[str, Any],
    eps: float,
    round_first: bool,
    dweight: Buffer | None = None,
) -> RowProblem:
    buffers = {name: buffer for name, buffer in {**inputs, **targets}.items() if buffer is not None}
    full = buffers["x"].shape
    rows = arrange(full, range(len(full) - len(shape), len(full)), buffers, may_peel=False)
    options: list[str] = [name for name in ("weight", "residual", "dtotal") if name in buffers]
    options += ["dweight"] * (dweight is not None) + ["round_first"] * round_first
    return RowProblem(
        dtype=dtype,
        sizes=sizes_of(rows),
        outputs=[buffer for buffer in (*targets.values(), dweight) if buffer is not None],
        layout=", ".join(layout_words(rows, buffers, dtype) + options),
        template=template,
        rows=rows,
        inputs={name: rows.operands.get(name) for name in inputs},
        targets={name: rows.operands.get(name) for name in targets} | {"eps": eps, "ROUND_FIRST": round_first},
        reads_two=bool(options),
    )
