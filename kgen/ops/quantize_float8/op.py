"""Dynamic scaling to float8."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Problem, Workload, wrapper
from kgen.ops.arguments import check_float, choice, dense, flag, wrap_dim
from kgen.ops.built_in import BuiltIn
from kgen.rows import describe_rows, row_variants
from kgen.strides import dense_strides_like

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
LEAST_AMAX = 1e-12
ELEMENTS_AT_ONCE = 1 << 24

ACTIVATIONS = [(16384, 4096), (2048, 4096)]
WORKLOADS = [
    *(
        Workload(shape, torch.bfloat16, options=how)
        for shape in [(6, 40), *ACTIVATIONS]  # the first is small enough for the interpreter
        for how in ({"tensorwise": True}, {})
    ),
    *(Workload(shape, torch.bfloat16, 0) for shape in ACTIVATIONS),
]
EDGE_CASES = [
    *(Workload(shape, torch.bfloat16, dim) for shape, dim in [((3, 16411), 1), ((2100, 24), 0), ((41, 15, 3), 1)]),
    Workload((3, 16411), torch.float32, options={"tensorwise": True}),
]


@wrapper()
def quantize_float8(
    input: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, dim: int | None = None, power_of_2: bool = False
) -> tuple[Tensor, Tensor]:
    """torchao's dynamic scaling, bit for bit. It gives `q` and a float32 `scale`, and the input is about q / scale.

    Args:
        dim: The largest magnitude is taken along this dimension, which `scale` keeps. None is the whole tensor.
        power_of_2: Round the scale down to a power of two.
    """
    dense("input", input)
    if dtype not in FORMATS.values():
        raise TypeError(f"dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype!r}")
    dim = None if dim is None else wrap_dim(dim, input.ndim)
    found = QuantizeFloat8(input, dtype, dim, flag("power_of_2", power_of_2)).run()
    return found["q"], found["scale"]


class QuantizeFloat8(BuiltIn, name="quantize_float8"):
    input: Tensor
    dtype: torch.dtype
    dim: int | None
    power_of_2: bool

    # Two launches at most.
    variants = row_variants("one_tile", "split", "online", "cluster", "shared", "shared_online")
    returns = nondifferentiable = "q", "scale"
    workloads = WORKLOADS
    edge_cases = EDGE_CASES
    min_capability = 8, 9

    def outputs(self) -> list[Buffer]:
        x, reduced = self.input, None if self.dim is None else wrap_dim(self.dim, self.input.ndim)
        kept = () if reduced is None else tuple(1 if dim == reduced else size for dim, size in enumerate(x.shape))
        return [Buffer(x.shape, self.dtype, strides=dense_strides_like(x)), Buffer(kept, torch.float32)]

    def describe(self, q: Buffer, scale: Buffer) -> Problem:
        check_float("quantize_float8", self.input.dtype)
        is_tensorwise = self.dim is None
        return describe_rows(
            "quantize_float8",
            range(q.ndim) if self.dim is None else [self.dim],
            {"x": self.input},
            {"out": q, "scales": scale, "POWER_OF_2": self.power_of_2},
            per_row=["scales"],
            layout=["tensorwise"] * is_tensorwise + ["power_of_2"] * self.power_of_2,
            may_split=self.dim is None or (q.ndim > 0 and self.input.stride()[self.dim] != 1),
        )

    def is_empty(self) -> bool:
        return not self.input.numel()

    def reference(self) -> tuple[Tensor, Tensor]:
        x, scale = self.input.detach(), self.scale()
        return torch.empty_like(x, dtype=self.dtype).copy_(self.scaled(x, scale)), scale

    def scale(self) -> Tensor:
        x, dim, keeps = self.input.detach(), self.dim, self.dim is not None
        amax = torch.linalg.vector_norm(x, math.inf, dim, keeps) if x.numel() else x.sum(dim, keeps)
        scale = (torch.finfo(self.dtype).max / amax.double().clamp(min=LEAST_AMAX)).float()
        return scale.log2().floor().exp2() if self.power_of_2 else scale

    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max
        return (x.float() * scale).clamp(-largest, largest).to(self.dtype)

    def sample(self, *outputs: Tensor) -> Any:
        """No tolerance applies: `verify` wants every bit."""
        return []

    def verify(self, q: Tensor, scale: Tensor) -> str | None:
        x = self.input
        if not torch.equal(scale, self.scale()):
            return "its scale differs from the reference's"
        tensors = torch.atleast_1d(x, scale.expand_as(x), q)
        longest = max(range(tensors[0].ndim), key=tensors[0].size)
        pieces = (tensor.chunk(1 + x.numel() // ELEMENTS_AT_ONCE, longest) for tensor in tensors)
        for values, scales, found in zip(*pieces, strict=True):
            if not torch.equal(found.view(torch.uint8), self.scaled(values, scales).view(torch.uint8)):
                return "its values differ from the reference's"
        return None

    @classmethod
    def from_workload(
        cls, workload: Workload, *, tensorwise: bool = False, format: str = "e4m3", power_of_2: bool = False
    ) -> Self:
        if flag("tensorwise", tensorwise) and workload.dim != -1:
            warnings.warn(f"tensorwise scaling has no dim, so {workload.dim} has no effect", stacklevel=1)
        x, dim = Buffer(workload.shape, workload.dtype), None if tensorwise else workload.dim
        return cls(x, choice("format", format, FORMATS), dim, flag("power_of_2", power_of_2))
