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


@triton.jit
def add_one(source, target, n, BLOCK: tl.constexpr):
    """Over descriptors of [n, 16] matrices."""
    row = tl.program_id(0) * BLOCK
    target.store([row, 0], source.load([row, 0]) + tl.full((BLOCK, 16), 1, tl.float32))


def set_blocks(args):
    args["source"].block_shape = [args["BLOCK"], 16]
    args["target"].block_shape[:] = args["BLOCK"], 16


SHAPING = [Config({"BLOCK": block}, pre_hook=set_blocks) for block in (32, 64)]


@triton.jit
def add_one_on_device(x, out, n, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [n, 16], [16, 1], [BLOCK, 16])
    target = tl.make_tensor_descriptor(out, [n, 16], [16, 1], [BLOCK, 16])
    target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)


@triton.jit
def double_strided(x, out, n, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at * stride, at < n), at < n)
