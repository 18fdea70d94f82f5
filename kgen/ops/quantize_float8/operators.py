"""Describes a call as a row reduction, and declares the operator with its workloads."""

from typing import Any

import torch

from kgen.autotune import Buffer, Operator, Workload
from kgen.autotune.buffer import dense_like
from kgen.ops.arguments import check_float, choice, flag, wrap_dim
from kgen.ops.quantize_float8 import references
from kgen.ops.rows.layout import arrange
from kgen.ops.rows.problem import RowProblem, layout_words, sizes_of
from kgen.ops.rows.variants import variants

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

# Small enough for the interpreter.
SMALL = [(6, 40)]
ACTIVATIONS = [(16384, 4096), (2048, 4096)]
WORKLOADS = [
    *(
        Workload(shape, torch.bfloat16, options=how)
        for shape in SMALL + ACTIVATIONS
        for how in ({"tensorwise": True}, {})
    ),
    *(Workload(shape, torch.bfloat16, 0) for shape in ACTIVATIONS),
]


def outputs(x: Buffer, dtype: torch.dtype, dim: int | None, *rest: Any) -> list[Buffer]:
    kept = () if dim is None else tuple(1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape))
    return [dense_like(x, dtype), Buffer(kept, torch.float32)]


def describe(x: Buffer, dtype: torch.dtype, dim: int | None, power_of_2: bool) -> RowProblem:
    check_float("quantize_float8", x.dtype)
    dims = range(x.ndim) if dim is None else [wrap_dim(dim, x.ndim)]
    out, scales = outputs(x, dtype, dim)
    rows = arrange(x.shape, dims, {"x": x, "scales": scales, "out": out}, per_row=["scales"])
    words = layout_words(rows, {"out": out}, x.dtype) + ["tensorwise"] * (dim is None) + ["power_of_2"] * power_of_2
    return RowProblem(
        dtype=x.dtype,
        sizes=sizes_of(rows),
        outputs=[out, scales],
        layout=", ".join(words),
        template="quantize_float8",
        rows=rows,
        inputs={"x": rows.operands["x"]},
        targets={"out": rows.operands["out"], "scales": rows.operands["scales"], "POWER_OF_2": power_of_2},
        may_split=dim is None,
    )


def _arguments(
    workload: Workload, *, tensorwise: bool = False, format: str = "e4m3", power_of_2: bool = False
) -> tuple[Any, ...]:
    dim = None if flag("tensorwise", tensorwise) else workload.dim
    return (
        Buffer(workload.shape, workload.dtype),
        choice("format", format, FORMATS),
        dim,
        flag("power_of_2", power_of_2),
    )


QUANTIZE_FLOAT8 = Operator(
    "quantize_float8",
    describe=describe,
    variants=variants("one_tile", "split", "online"),
    reference=references.quantize,
    workloads=WORKLOADS,
    arguments=_arguments,
    sample=lambda args, outputs: [],
    verify=references.fault,
    min_capability=(8, 9),
)
