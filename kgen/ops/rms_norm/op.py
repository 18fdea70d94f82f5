"""RMSNorm with an optional residual, and its backward pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Definition, Problem, Workload, wrapper
from kgen.ops.arguments import FLOATS, check_float, choice, dense, flag, number, sizes, with_dense_rows
from kgen.ops.built_in import BuiltIn, Named
from kgen.ops.rms_norm.variants import BACKWARD
from kgen.rows import describe_rows, row_variants, sample_rows

DEFAULT_EPS = torch.finfo(torch.float32).eps
ELEMENTS_AT_ONCE = 1 << 22

TOKENS = [Workload(shape, dtype) for dtype in FLOATS for shape in [(16384, 4096), (2048, 4096)]]
WORKLOADS = [
    Workload((6, 40), torch.bfloat16),  # small enough for the interpreter
    *TOKENS,
    Workload((16384, 4096), torch.bfloat16, options={"residual": True}),
    Workload((8192, 5120), torch.bfloat16),
    Workload((4096, 16384), torch.bfloat16),
    Workload((524288, 128), torch.bfloat16),  # queries and keys, head by head
    Workload((32, 4096), torch.bfloat16),  # decoding
]
EDGE_CASES = [Workload(shape, torch.bfloat16, options={"residual": True}) for shape in [(37, 197), (3, 16411)]]


@wrapper()
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    round_before_weight: bool = False,
) -> Any:
    """`torch.nn.functional.rms_norm`. Statistics are float32, and the result has the input's dtype.

    Args:
        residual: Normalise `input + residual`, and return the result and that sum.
        round_before_weight: Round to the input's dtype before multiplying by the weight, as Llama does.
    """
    shape = sizes("normalized_shape", normalized_shape)
    if (eps := DEFAULT_EPS if eps is None else number("eps", eps)) < 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")
    dense("input", input)
    for name, tensor in ("weight", weight), ("residual", residual):
        if tensor is not None:
            dense(name, tensor, input)
    found = RmsNorm(input, shape, weight, eps, residual, flag("round_before_weight", round_before_weight)).run()
    return found["out"] if residual is None else (found["out"], found["total"])


class _Norm(BuiltIn):
    """What both passes take."""

    input: Tensor
    shape: tuple[int, ...]
    weight: Tensor | None
    eps: float

    workloads = WORKLOADS
    edge_cases = EDGE_CASES

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))

    def problem(
        self, template: str, dtype: torch.dtype, inputs: Mapping[str, Any], targets: Mapping[str, Any], *words: str
    ) -> Problem:
        x, shape, weight, added = self.input, self.shape, self.weight, inputs.get("residual", inputs.get("dtotal"))
        check_float("rms_norm", x.dtype)
        if not shape or x.shape[-len(shape) :] != shape:
            raise ValueError(
                f"normalized_shape must be the last sizes of the input's {list(x.shape)}, not {list(shape)}"
            )
        if weight is not None and weight.shape != shape:
            raise ValueError(f"weight must have the normalized_shape, {list(shape)}, not {list(weight.shape)}")
        if weight is not None and weight.dtype not in FLOATS:
            raise TypeError(f"weight must be float16, bfloat16 or float32, not {weight.dtype}")
        if added is not None and added.shape != x.shape:
            raise ValueError(f"residual must have the input's shape, {list(x.shape)}, not {list(added.shape)}")
        if added is not None and added.dtype not in (x.dtype, torch.float32):
            raise TypeError(f"residual must be float32 or the input's {x.dtype}, not {added.dtype}")
        options = [name for name in ("weight", "residual", "dtotal") if inputs.get(name) is not None]
        options += [*words, *["round_first"] * targets["ROUND_FIRST"]]
        return describe_rows(
            template, self.dims, inputs, targets, layout=options, dtype=dtype, peeling=False, reads_two=bool(options)
        )

    def normalised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x / rms, and 1 / rms."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        inverse = (wide.square().mean(self.dims, keepdim=True) + self.eps).rsqrt()
        return wide * inverse, inverse


class RmsNorm(_Norm, name="rms_norm"):
    residual: Tensor | None
    round_first: bool

    variants = row_variants("one_tile", "split", "online")
    returns = "out", "total"

    def outputs(self) -> list[Buffer | None]:
        """The total is input + residual."""
        x, residual = self.input, self.residual
        return [Buffer(x.shape, x.dtype), None if residual is None else Buffer(x.shape, residual.dtype)]

    def describe(self, out: Buffer, total: Buffer | None) -> Problem:
        inputs = {"x": self.input, "residual": self.residual, "weight": self.weight}
        targets = {"out": out, "total": total, "eps": self.eps, "ROUND_FIRST": self.round_first}
        return self.problem("rms_norm", out.dtype, inputs, targets)

    def saves(self) -> list[str]:
        return ["input" if self.residual is None else "total", "weight"]

    def backward(self, outputs: Named, grads: Named, needed: Collection[str]) -> Named:
        dy, dtotal = grads["out"], grads["total"]
        if dy is None:
            return {"input": dtotal, "residual": dtotal, "weight": None}
        found = RmsNormBackward(
            input=self.input if self.residual is None else outputs["total"],
            shape=self.shape,
            weight=self.weight,
            eps=self.eps,
            dtotal=None if dtotal is None else with_dense_rows(dtotal),
            round_first=self.round_first,
            dy=with_dense_rows(dy),
            wants_dweight="weight" in needed,
        ).run()
        return {"input": found["dx"], "residual": found["dx"], "weight": found["dweight"]}

    def reference(self) -> tuple[Tensor, Tensor | None]:
        x = self.input
        y, _ = self.normalised(total := x if self.residual is None else x + self.residual)
        y = y.to(x.dtype).to(y.dtype) if self.round_first else y
        return (y if self.weight is None else y * self.weight).to(x.dtype), None if self.residual is None else total

    def sample(self, *outputs: Tensor) -> Any:
        return sample_rows(self, outputs, self.dims, "input", "residual")

    @classmethod
    def from_workload(
        cls, workload: Workload, *, weight: str = "native", residual: bool = False, round_before_weight: bool = False
    ) -> Self:
        """`dim` is the first that is normalised. `weight` is "native" (the input's dtype), "fp32" or "absent"."""
        x, shape = Buffer(workload.shape, workload.dtype), workload.shape[workload.dim :]
        if not -x.ndim <= workload.dim < x.ndim:
            raise ValueError(f"dim {workload.dim} is out of range for {x.ndim} dimensions")
        dtype = choice("weight", weight, {"native": x.dtype, "fp32": torch.float32, "absent": None})
        added = Buffer(x.shape, x.dtype) if flag("residual", residual) else None
        round_first = flag("round_before_weight", round_before_weight)
        return cls(x, shape, dtype and Buffer(shape, dtype), DEFAULT_EPS, added, round_first)


class RmsNormBackward(_Norm, name="rms_norm.backward"):
    """`input` is what was normalised, so with a residual it is the total."""

    dtotal: Tensor | None
    round_first: bool
    dy: Tensor
    wants_dweight: bool

    variants = BACKWARD
    returns = "dx", "dweight"
    backward = Definition.backward_by_reference

    def outputs(self) -> list[Buffer | None]:
        weight = self.weight if self.wants_dweight else None
        return [
            Buffer(self.input.shape, self.input.dtype),
            None if weight is None else Buffer(self.shape, weight.dtype),
        ]

    def describe(self, dx: Buffer, dweight: Buffer | None) -> Problem:
        inputs = {"x": self.input, "dy": self.dy, "dtotal": self.dtotal, "weight": self.weight}
        targets = {"dx": dx, "eps": self.eps, "ROUND_FIRST": self.round_first}
        return self.problem("rms_norm_backward", self.dy.dtype, inputs, targets, *["dweight"] * (dweight is not None))

    def is_empty(self) -> bool:
        return not self.input.numel()

    def reference(self) -> tuple[Tensor, Tensor | None]:
        (y, inverse), weight = self.normalised(self.input), self.weight
        dy = self.dy.to(y.dtype)
        g = dy if weight is None else dy * weight
        dx = inverse * (g - y * (y * g).mean(self.dims, keepdim=True))
        dx = (dx if self.dtotal is None else dx + self.dtotal).to(self.input.dtype)
        if not self.wants_dweight or weight is None:
            return dx, None
        return dx, (dy * (y.to(self.dy.dtype) if self.round_first else y)).sum_to_size(self.shape).to(weight.dtype)

    def sample(self, dx: Tensor, dweight: Tensor | None) -> Any:
        """The weight's gradient needs every row, so on a large input it is left to `verify`."""
        parts = list(sample_rows(replace(self, wants_dweight=False), [dx], self.dims, "input", "dtotal", "dy"))
        return parts if len(parts) > 1 else [(self, [dx, dweight])]

    def verify(self, dx: Tensor, dweight: Tensor | None) -> str | None:
        """Against float64, some rows at a time."""
        x, shape = self.input, self.shape
        if dweight is None or x.ndim == len(shape):
            return None
        longest = max(range(x.ndim - len(shape)), key=x.size)
        step, exact = max(1, ELEMENTS_AT_ONCE * x.size(longest) // x.numel()), x.new_zeros(shape, dtype=torch.float64)
        for rows, dy in zip(x.split(step, longest), self.dy.split(step, longest), strict=True):
            exact += (dy * self.normalised(rows.double())[0]).sum_to_size(shape)
        roundings = [dweight.dtype, self.dy.dtype][: 1 + self.round_first]
        allowed = sum(torch.finfo(dtype).eps for dtype in roundings) + 64 * torch.finfo(torch.float32).eps
        # A sum of random terms is about as large as the root of their count, unless by chance it cancels.
        size = max(float(exact.abs().max()), (x.numel() / exact.numel()) ** 0.5)
        return None if (dweight - exact).abs().max() <= allowed * size else "the weight's gradient is wrong"

    @classmethod
    def from_workload(cls, workload: Workload, **options: Any) -> Self:
        """The forward pass's residual stands for dtotal."""
        forward = RmsNorm.from_workload(workload, **options)
        return cls(*forward, Buffer(workload.shape, workload.dtype), forward.weight is not None)
