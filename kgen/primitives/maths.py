"""The functions of fused kernels that Triton lacks, or has only in a slow form."""

import math
from typing import Any

import numpy
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kgen.primitives.online_softmax import LOG2_E
from kgen.primitives.rounding import INTERPRETING


class _Interpreted:
    """The interpreter has no libdevice."""

    def __getattr__(self, name: str) -> Any:
        from statistics import NormalDist

        def erfinv(x: float) -> float:
            return (
                NormalDist().inv_cdf((x + 1) / 2) / 2**0.5 if abs(x) < 1 else x * math.inf if abs(x) == 1 else math.nan
            )

        own = {"erfc": numpy.vectorize(math.erfc), "erfinv": numpy.vectorize(erfinv), "pow": numpy.power}
        function: Any = own.get(name) or getattr(numpy, name.replace("a", "arc", name.startswith("a")))

        def call(*args: Any) -> Any:
            result = args[0] + args[-1]  # a new tensor of the right shape
            result.handle.data = function(*(arg.handle.data.astype(float) for arg in args)).astype(numpy.float32)
            return result

        return call


if INTERPRETING:
    libdevice = _Interpreted()


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@triton.jit
def mul_rn(a, b):
    """A product that is rounded by itself, and never fused with an addition."""
    if INTERPRETING:
        product = a * b
    else:
        product = tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1
        )
    return product


@triton.jit
def reciprocal(x):
    """One instruction, for an x of 1 or more."""
    if INTERPRETING:
        inverse = 1 / x
    else:
        inverse = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return inverse


@triton.jit
def sigmoid(x):
    return reciprocal(1 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x):
    """1 - 2 / (exp(2x) + 1) cancels near 0, where the series takes over. The GPU's own tanh has only 11 good bits."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 1 / 16, series, 1 - 2 * reciprocal(tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def softplus(x):
    return tl.maximum(x, 0.0) + libdevice.log1p(exp(-tl.abs(x)))


@triton.jit
def xlogy(x, y):
    return tl.where((x == 0) & (y == y), 0.0, x * tl.log(y))


@triton.jit
def sign(x):
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def fmod(x, y):
    return libdevice.fmod(x, y) if x.dtype == tl.float32 else x % y


@triton.jit
def unsigned_quotient(x, y):
    """For int32 values that are not negative. It spares the steps for their signs."""
    return (x.to(tl.uint32) // y.to(tl.uint32)).to(tl.int32)


@triton.jit
def unsigned_remainder(x, y):
    return x - unsigned_quotient(x, y) * y
