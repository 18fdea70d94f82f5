"""softmax, log_softmax and logsumexp, with their backward passes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Definition, Problem, Workload, wrapper
from kgen.dtypes import DTYPES
from kgen.ops.arguments import HALVES, NUMBERS, dense, flag, wrap_dim, wrap_dims
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.softmax.workloads import EDGE_CASES, WORKLOADS, input_of
from kgen.rows import describe_rows, row_variants, sample_rows
from kgen.strides import memory_of

FLOATS = tuple(getattr(torch, dtype.full_name) for dtype in DTYPES.values())


@wrapper()
def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.softmax(input * scale + mask, dim, dtype)` in one kernel, with no rounding between the steps.

    `mask` broadcasts to the input's shape. A floating mask is added, and a boolean one keeps where it is True.
    """
    input, dtype = _converted(input, dtype)
    if scale is not None:
        if not isinstance(scale, NUMBERS):
            raise TypeError(f"scale must be a number, not {type(scale).__name__}")
        if type(scale) is int and scale.bit_length() > 1000:
            raise ValueError("scale is too large for a float")
        scale = float(scale)
    if mask is not None:
        _check_mask(dense("mask", mask), input.shape)
    return Softmax(input, wrap_dim(dim, input.ndim), dtype, scale, mask).run()["out"]


@wrapper()
def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`."""
    input, dtype = _converted(input, dtype)
    return LogSoftmax(input, wrap_dim(dim, input.ndim), dtype).run()["out"]


@wrapper()
def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`torch.logsumexp`, over one dimension or several."""
    input, dtype = _converted(input, None)
    if dtype or not (input.is_floating_point() or input.is_complex()):
        input = input.to(dtype or torch.get_default_dtype())
    return LogSumExp(input, wrap_dims(dim, input.ndim), flag("keepdim", keepdim)).run()["out"]


def _converted(input: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype | None]:
    """torch converts the input to `dtype` first. The kernels do that as they load, but only from half to float32."""
    dense("input", input)
    if dtype is None:
        is_widened = input.is_cuda and input.dtype in HALVES and torch.is_autocast_enabled("cuda")
        return input, torch.float32 if is_widened else None
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if _is_read_as(input.dtype, dtype):
        return input, dtype
    return input.to(dtype, memory_format=torch.contiguous_format), None


def _is_read_as(source: torch.dtype, dtype: torch.dtype | None) -> bool:
    return dtype in (None, source) or (source in HALVES and dtype == torch.float32)


def _check_dtypes(operator: str, source: torch.dtype, dtype: torch.dtype | None = None) -> None:
    if source not in FLOATS:
        raise TypeError(f"{operator} works in {', '.join(DTYPES)}, not {source}")
    if not _is_read_as(source, dtype):
        raise TypeError(f"the op {operator} cannot read {source} as {dtype}: convert the input first")


def _check_mask(mask: Tensor, shape: Sequence[int]) -> None:
    if mask.dtype not in (torch.bool, *FLOATS):
        raise TypeError(f"mask must be boolean (True keeps) or floating (added), not {mask.dtype}")
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(f"mask of shape {list(mask.shape)} does not broadcast to the input's {list(shape)}")


def _scaling(scale: float | None, dtype: torch.dtype) -> tuple[float | None, list[str]]:
    """The kernel's argument, and the bucket's word. A float64 kernel declares its scale's type, so not None."""
    if dtype == torch.float64:
        return 1.0 if scale is None else scale, []
    return scale, ["scaled"] * (scale is not None)


def _accumulating(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _RowReduction(BuiltIn):
    variants = row_variants()
    workloads = WORKLOADS
    edge_cases = EDGE_CASES


class Softmax(_RowReduction, name="softmax"):
    input: Tensor
    dim: int
    dtype: torch.dtype | None = None
    scale: float | None = None
    mask: Tensor | None = None

    def outputs(self) -> Buffer:
        return Buffer(self.input.shape, self.dtype or self.input.dtype)

    def describe(self, out: Buffer) -> Problem:
        _check_dtypes("softmax", self.input.dtype, self.dtype)
        if self.mask is not None:
            _check_mask(self.mask, self.input.shape)
        scale, scaled = _scaling(self.scale, self.input.dtype)
        inputs, words = {"x": self.input, "mask": self.mask, "scale": scale}, ["masked"] * (self.mask is not None)
        return describe_rows("softmax", [wrap_dim(self.dim, out.ndim)], inputs, {"out": out}, layout=words + scaled)

    def saves(self) -> list[str]:
        return ["out"]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        y, dy, found = outputs["out"], grads["out"], {}
        if "input" in needed:
            found["input"] = SoftmaxBackward(y, dy, self.dim, self.input.dtype, self.scale).run()["out"]
        if "mask" in needed and self.mask is not None:
            found["mask"] = SoftmaxBackward(y, dy, self.dim, y.dtype).run()["out"].sum_to_size(self.mask.shape)
        return found

    def reference(self) -> Tensor:
        mask = self.mask
        if self.scale is None and mask is None:
            return torch.softmax(self.input, self.dim, self.dtype)
        scores = _accumulating(self.input) * (1 if self.scale is None else self.scale)
        if mask is not None:
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
        return torch.softmax(scores, self.dim).to(self.dtype or self.input.dtype)

    def sample(self, out: Tensor) -> Any:
        whole = self if self.mask is None else replace(self, mask=self.mask.expand(self.input.shape))
        return sample_rows(whole, [out], [self.dim], "input", "mask")

    @classmethod
    def from_workload(cls, workload: Workload, *, layout: str = "contiguous") -> Self:
        return cls(input_of(workload, layout), workload.dim)


class _FromOutput(_RowReduction):
    """A backward pass that needs the forward one's result, `y`, and not its input. `dtype` is that input's."""

    y: Tensor
    dy: Tensor
    dim: int
    dtype: torch.dtype

    backward = Definition.backward_by_reference

    def outputs(self) -> Buffer:
        return Buffer(self.y.shape, self.dtype)

    def sample(self, out: Tensor) -> Any:
        return sample_rows(self, [out], [self.dim], "y", "dy")

    @property
    def row_length(self) -> int:
        return self.y.shape[self.dim] if self.y.ndim else 1

    @classmethod
    def from_workload(cls, workload: Workload, *, layout: str = "contiguous") -> Self:
        """The layout is the gradient's: a forward pass's result is always contiguous."""
        return cls(Buffer(workload.shape, workload.dtype), input_of(workload, layout), workload.dim, workload.dtype)


class SoftmaxBackward(_FromOutput, name="softmax.backward"):
    scale: float | None = None

    def describe(self, out: Buffer) -> Problem:
        scale, words = _scaling(self.scale, self.dtype)
        dims, inputs = [wrap_dim(self.dim, out.ndim)], {"y": self.y, "dy": self.dy, "scale": scale}
        return describe_rows(
            "softmax_backward", dims, inputs, {"out": out}, layout=words, dtype=self.dtype, reads_two=True
        )

    def reference(self) -> Tensor:
        y, dy = _accumulating(self.y), _accumulating(self.dy)
        return (y * (dy - (y * dy).sum(self.dim, keepdim=True)) * (1 if self.scale is None else self.scale)).to(
            self.dtype
        )

    def condition(self) -> None:
        """Rows sum to a half at most. At 1, a constant dy would have no gradient to measure an error against."""
        memory_of(self.y).abs_().clamp_(0.2, 1).div_(2 * self.row_length)


class LogSoftmax(_RowReduction, name="log_softmax"):
    input: Tensor
    dim: int
    dtype: torch.dtype | None = None

    def outputs(self) -> Buffer:
        return Buffer(self.input.shape, self.dtype or self.input.dtype)

    def describe(self, out: Buffer) -> Problem:
        _check_dtypes("log_softmax", self.input.dtype, self.dtype)
        return describe_rows("log_softmax", [wrap_dim(self.dim, out.ndim)], {"x": self.input}, {"out": out})

    def saves(self) -> list[str]:
        return ["out"]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        return {"input": LogSoftmaxBackward(outputs["out"], grads["out"], self.dim, self.input.dtype).run()["out"]}

    def reference(self) -> Tensor:
        return torch.log_softmax(self.input, self.dim, self.dtype)

    def sample(self, out: Tensor) -> Any:
        return sample_rows(self, [out], [self.dim], "input")

    @classmethod
    def from_workload(cls, workload: Workload, *, layout: str = "contiguous") -> Self:
        return cls(input_of(workload, layout), workload.dim)


class LogSoftmaxBackward(_FromOutput, name="log_softmax.backward"):
    def describe(self, out: Buffer) -> Problem:
        dims, inputs = [wrap_dim(self.dim, out.ndim)], {"y": self.y, "dy": self.dy}
        return describe_rows("log_softmax_backward", dims, inputs, {"out": out}, dtype=self.dtype, reads_two=True)

    def reference(self) -> Tensor:
        y, dy = _accumulating(self.y), _accumulating(self.dy)
        return (dy - y.exp() * dy.sum(self.dim, keepdim=True)).to(self.dtype)

    def condition(self) -> None:
        memory_of(self.y).abs_().neg_().sub_(math.log(2 * self.row_length))


class LogSumExp(_RowReduction, name="logsumexp"):
    input: Tensor
    dim: tuple[int, ...]
    keepdim: bool = False

    def outputs(self) -> Buffer:
        dims, sizes = wrap_dims(self.dim, self.input.ndim), enumerate(self.input.shape)
        shape = tuple(1 if dim in dims else size for dim, size in sizes if self.keepdim or dim not in dims)
        return Buffer(shape, self.input.dtype)

    def describe(self, out: Buffer) -> Problem:
        _check_dtypes("logsumexp", self.input.dtype)
        dims = wrap_dims(self.dim, self.input.ndim)
        return describe_rows("logsumexp", dims, {"x": self.input}, {"out": out}, per_row=["out"])

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        return {"input": LogSumExpBackward(self.input, grads["out"], self.dim).run()["out"]}

    def reference(self) -> Tensor:
        """Torch's own keeps its sum in the input's dtype, which a long float16 row overflows."""
        return torch.logsumexp(_accumulating(self.input), self.dim, self.keepdim).to(self.input.dtype)

    def condition(self) -> None:
        """Errors are judged relative to the result, which therefore should not be near 0."""
        memory_of(self.input).add_(4)

    def sample(self, out: Tensor) -> Any:
        return sample_rows(self, [out], wrap_dims(self.dim, self.input.ndim), "input")

    @classmethod
    def from_workload(cls, workload: Workload, *, layout: str = "contiguous") -> Self:
        return cls(input_of(workload, layout), (workload.dim,))


class LogSumExpBackward(_RowReduction, name="logsumexp.backward"):
    x: Tensor
    dy: Tensor
    dim: tuple[int, ...]

    backward = Definition.backward_by_reference

    def outputs(self) -> Buffer:
        return Buffer(self.x.shape, self.x.dtype)

    def describe(self, out: Buffer) -> Problem:
        dims, inputs = wrap_dims(self.dim, out.ndim), {"x": self.x, "dy": self.dy}
        return describe_rows("logsumexp_backward", dims, inputs, {"out": out}, per_row=["dy"])

    def reference(self) -> Tensor:
        dims, scores = wrap_dims(self.dim, self.x.ndim), _accumulating(self.x)
        exps = (scores - scores.detach().amax(dims, keepdim=True).nan_to_num()).exp()
        row_sums = exps.sum(dims, keepdim=True)
        return (exps * (self.dy.reshape(row_sums.shape) / row_sums)).to(self.x.dtype)

    def sample(self, out: Tensor) -> Any:
        return sample_rows(self, [out], wrap_dims(self.dim, out.ndim), "x", "dy")

    @classmethod
    def from_workload(cls, workload: Workload, *, layout: str = "contiguous") -> Self:
        forward = LogSumExp.from_workload(workload, layout=layout)
        return cls(forward.input, forward.outputs(), forward.dim)
