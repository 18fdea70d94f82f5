"""Checks each operator's arguments, and describes its problem."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kgen.autotune import Buffer
from kgen.dtypes import DTYPES
from kgen.ops.arguments import HALVES, NUMBERS, wrap_dim
from kgen.ops.rows.layout import arrange
from kgen.ops.rows.problem import RowProblem, layout_words, sizes_of

FLOATS = tuple(getattr(torch, dtype.full_name) for dtype in DTYPES.values())


def softmax(
    input: Buffer,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    scale: float | None = None,
    mask: Buffer | None = None,
) -> RowProblem:
    source = _as_read("softmax", input, dtype)
    buffers = {"x": source, "out": Buffer(input.shape, dtype or input.dtype)}
    if mask is not None:
        check_mask(mask, input.shape)
        buffers = {"x": source, "mask": mask, "out": buffers["out"]}
    options = {"mask": None, "scale": _kernel_scale(scale, source.dtype)}
    return _problem("softmax", source.dtype, [wrap_dim(dim, input.ndim)], buffers, options)


def softmax_backward(y: Buffer, dy: Buffer, dim: int, dtype: torch.dtype, scale: float | None = None) -> RowProblem:
    buffers = {"y": y, "dy": dy, "out": Buffer(y.shape, dtype)}
    return _problem("softmax_backward", dtype, [wrap_dim(dim, y.ndim)], buffers, {"scale": _kernel_scale(scale, dtype)})


def log_softmax(input: Buffer, dim: int = -1, dtype: torch.dtype | None = None) -> RowProblem:
    source = _as_read("log_softmax", input, dtype)
    buffers = {"x": source, "out": Buffer(input.shape, dtype or input.dtype)}
    return _problem("log_softmax", source.dtype, [wrap_dim(dim, input.ndim)], buffers)


def log_softmax_backward(y: Buffer, dy: Buffer, dim: int, dtype: torch.dtype) -> RowProblem:
    buffers = {"y": y, "dy": dy, "out": Buffer(y.shape, dtype)}
    return _problem("log_softmax_backward", dtype, [wrap_dim(dim, y.ndim)], buffers)


def logsumexp(input: Buffer, dim: int | Sequence[int], keepdim: bool = False) -> RowProblem:
    _check_input("logsumexp", input)
    source = _as_read("logsumexp", input, logsumexp_dtype(input.dtype))
    if not isinstance(keepdim, bool):
        raise TypeError(f"keepdim must be True or False, not {keepdim!r}")
    dims = wrap_dims(dim, input.ndim)
    shape = reduced_shape(input.shape, dims, keepdim)
    return _problem("logsumexp", source.dtype, dims, {"x": source, "out": Buffer(shape, source.dtype)}, per_row=["out"])


def logsumexp_backward(x: Buffer, dy: Buffer, dim: int | Sequence[int]) -> RowProblem:
    buffers = {"x": x, "dy": dy, "out": Buffer(x.shape, x.dtype)}
    return _problem("logsumexp_backward", x.dtype, wrap_dims(dim, x.ndim), buffers, per_row=["dy"])


def reduced_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> tuple[int, ...]:
    return tuple(1 if axis in dims else size for axis, size in enumerate(shape) if keepdim or axis not in dims)


def needs_cast(source: torch.dtype, dtype: torch.dtype | None) -> bool:
    """torch converts the input to `dtype` first. The kernels do that as they load only for half to float32."""
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    return dtype not in (None, source) and not (source in HALVES and dtype == torch.float32)


def logsumexp_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def wrap_dims(dim: Any, ndim: int) -> list[int]:
    dims = [wrap_dim(one, ndim) for one in (dim if isinstance(dim, tuple | list) else [dim])]
    if not dims or len(set(dims)) < len(dims):
        raise ValueError(f"dim must name one or more different dimensions, not {dim}")
    return dims


def check_mask(mask: Any, shape: Sequence[int]) -> None:
    if not isinstance(mask, Buffer | torch.Tensor):
        raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dtype not in (torch.bool, *FLOATS):
        raise TypeError(f"mask must be boolean (True keeps) or floating (added), not {mask.dtype}")
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(f"mask of shape {list(mask.shape)} does not broadcast to the input's {list(shape)}")


def plain_scale(scale: Any) -> float | None:
    if scale is not None and not isinstance(scale, NUMBERS):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    return None if scale is None else float(scale)


def _kernel_scale(scale: Any, dtype: torch.dtype) -> float | None:
    # A float64 kernel declares its scale as float64, which rules out None.
    return 1.0 if scale is None and dtype == torch.float64 else plain_scale(scale)


def _check_input(operator: str, input: Any) -> None:
    if not isinstance(input, Buffer):
        raise TypeError(f"{operator} takes a tensor, not {type(input).__name__}")


def _as_read(operator: str, input: Buffer, dtype: torch.dtype | None) -> Buffer:
    """The input as the kernel gets it: after a cast, if the public function has to make one."""
    _check_input(operator, input)
    if dtype is not None and needs_cast(input.dtype, dtype):
        input = Buffer(input.shape, dtype)
    if input.dtype not in FLOATS:
        raise TypeError(f"{operator} works in {', '.join(DTYPES)}, not {input.dtype}")
    return input


def _problem(
    template: str,
    dtype: torch.dtype,
    dims: Sequence[int],
    buffers: Mapping[str, Buffer],
    options: Mapping[str, Any] | None = None,
    per_row: Sequence[str] = (),
) -> RowProblem:
    rows = arrange(next(iter(buffers.values())).shape, dims, buffers, per_row)
    inputs = {**(options or {}), **rows.operands}
    targets, words = {"out": inputs.pop("out")}, layout_words(rows, buffers, dtype)
    if "mask" in buffers:
        words.append("masked")
    if inputs.get("scale") is not None and dtype != torch.float64:
        words.append("scaled")
    return RowProblem(
        dtype=dtype,
        sizes=sizes_of(rows),
        outputs=[buffers["out"]],
        layout=", ".join(words),
        template=template,
        rows=rows,
        inputs=inputs,
        targets=targets,
        reads_two="y" in buffers,
        per_row="out" in per_row,
    )
