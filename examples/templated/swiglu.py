"""An operator from a template: the fused SiLU and multiply of a gated MLP.

python examples/templated/swiglu.py
PYTHONPATH=examples/templated kgen tune --import swiglu silu_and_mul
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

import kgen
from kgen.autotune import Buffer, Operator, Problem, Variant, Workload, autotune
from kgen.templates import load

TEMPLATE = Path(__file__).with_name("silu_and_mul.py.jinja")
CONFIGS = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((1024, 4), (256, 2), (4096, 8))]


@dataclass(frozen=True, kw_only=True)
class Gating(Problem):
    x: Buffer


def describe(x: Buffer) -> Gating:
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"silu_and_mul takes float16, bfloat16 or float32, not {x.dtype}")
    if x.ndim != 2 or x.shape[1] % 2 or (x.numel() and x.stride() != (x.shape[1], 1)):
        raise ValueError(f"silu_and_mul takes a contiguous [rows, 2 * n], not {x}")
    rows, n = x.shape[0], x.shape[1] // 2
    return Gating(
        dtype=x.dtype,
        sizes={"rows": min(rows, 1024), "n": n},  # more rows than fill the GPU do not change the winner
        layout=("unaligned" if n % 16 else "aligned") + " shifted" * bool(x.misalignment),
        outputs=[Buffer((rows, n), x.dtype)],
        x=x,
    )


@cache
def kernel_for(dtype: torch.dtype) -> Any:
    return autotune(CONFIGS, key=[])(load(TEMPLATE, dtype).silu_and_mul)


def launch(problem: Gating, kernel: Any) -> None:
    (out,) = problem.outputs
    rows, n = out.shape
    kernel[lambda meta: (rows, triton.cdiv(n, meta["BLOCK"]))](problem.x, out, n, ALIGNED=n % 16 == 0)


def reference(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


silu_and_mul = Operator(
    "silu_and_mul",
    describe=describe,
    variants=[Variant("by_blocks", lambda problem: [kernel_for(problem.dtype)], launch)],
    reference=reference,
    # The first shape is small enough for the interpreter, and the others are Llama 3 8B's.
    workloads=[
        Workload(shape, dtype)
        for dtype in (torch.bfloat16, torch.float16)
        for shape in ((4, 600), (1, 28672), (4096, 28672))
    ],
)

OPERATORS = [silu_and_mul]

if __name__ == "__main__":
    x = torch.randn(4, 600, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(silu_and_mul(x), reference(x))
    print(kgen.explain(silu_and_mul, x))
