"""L2 normalisation with its backward pass, on kgen's row template. docs/adding-an-operator.md walks through it.

python examples/normalize/normalize.py
kgen bench --import examples/normalize/normalize.py normalize
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from kgen.autotune import Buffer, Definition, Problem, Workload, check_operator
from kgen.rows import describe_rows, row_variants

TEMPLATE = Path(__file__).with_name("normalize.py.jinja")
WORKLOADS = [Workload(shape, torch.bfloat16) for shape in [(6, 40), (16384, 1024)]]
# Between them they reach every schedule, along memory and across it, and no size fills a tile.
EDGE_CASES = [
    Workload((5, 197), torch.float16),
    Workload((2, 16411), torch.float32),
    Workload((2100, 24), torch.float32, dim=0),
]


class Normalize(Definition, name="normalize"):
    """x / sqrt(sum(x * x) + eps) along a dimension."""

    x: Tensor
    dim: int = -1
    eps: float = 1e-12

    returns = "y", "norms"
    nondifferentiable = ("norms",)
    variants = row_variants()
    workloads, edge_cases = WORKLOADS, EDGE_CASES

    def outputs(self) -> tuple[Buffer, Buffer]:
        one_per_row = list(self.x.shape)
        one_per_row[self.dim] = 1
        return Buffer(self.x.shape, self.x.dtype), Buffer(tuple(one_per_row), torch.float32)

    def describe(self, y: Buffer, norms: Buffer) -> Problem:
        targets = {"out": y, "norms": norms, "eps": self.eps, "BACKWARD": False}
        return describe_rows(TEMPLATE, [self.dim], {"x": self.x, "dy": None}, targets, per_row=["norms"])

    def reference(self) -> tuple[Tensor, Tensor]:
        x = self.x.to(torch.promote_types(self.x.dtype, torch.float32))
        norms = (x.square().sum(self.dim, keepdim=True) + self.eps).sqrt()
        return (x / norms).to(self.x.dtype), norms.detach()

    def saves(self) -> list[str]:
        return ["y", "norms"]

    def backward(self, outputs: dict[str, Any], grads: dict[str, Any], needed: Collection[str]) -> dict[str, Any]:
        return {"x": NormalizeBackward.operator(outputs["y"], outputs["norms"], grads["y"], self.dim)}


class NormalizeBackward(Definition, name="normalize.backward"):
    y: Tensor
    norms: Tensor
    dy: Tensor
    dim: int = -1

    variants = row_variants()
    workloads, edge_cases = WORKLOADS, EDGE_CASES

    def outputs(self) -> Buffer:
        return Buffer(self.y.shape, self.y.dtype)

    def describe(self, dx: Buffer) -> Problem:
        inputs, targets = {"x": self.y, "dy": self.dy}, {"out": dx, "norms": self.norms, "eps": 0.0, "BACKWARD": True}
        return describe_rows(TEMPLATE, [self.dim], inputs, targets, per_row=["norms"], reads_two=True)

    def reference(self) -> Tensor:
        y, dy = self.y.to(self.norms.dtype), self.dy.to(self.norms.dtype)
        return ((dy - y * (y * dy).sum(self.dim, keepdim=True)) / self.norms).to(self.y.dtype)

    def condition(self) -> None:
        """Tuning starts from normal numbers, and these two must look like the forward pass's."""
        self.norms.abs_().add_(1)
        self.y.div_(self.y.shape[self.dim] ** 0.5)

    @classmethod
    def from_workload(cls, workload: Workload) -> Self:
        y, norms = Normalize.from_workload(workload).outputs()
        return cls(y, norms, Buffer(y.shape, y.dtype), workload.dim)


def normalize(x: Tensor, dim: int = -1, eps: float = 1e-12) -> Tensor:
    return Normalize(x, dim, eps).run()["y"]


if __name__ == "__main__":
    for definition in Normalize, NormalizeBackward:
        check_operator(definition.operator)
        print(f"{definition.operator.name} passes every check")
