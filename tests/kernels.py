"""Small kernels for testing the tuner."""

import triton
import triton.language as tl
from triton import Config

BLOCKS = [Config({"BLOCK": 32}), Config({"BLOCK": 64})]


def by_blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@triton.jit
def accumulate(x, out, n, BLOCK: tl.constexpr, factor=1.0, EXTRA: tl.constexpr = 0):
    tl.static_assert(BLOCK != 128, "no blocks of 128")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + tl.load(x + at, at < n) * factor + EXTRA, at < n)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + at, at < n) * 2
    if FAULT == "last":
        y = tl.where(at == n - 1, y + 0.01, y)
    tl.store(out + at, y, at < (n // 2 if FAULT == "half" else n))
