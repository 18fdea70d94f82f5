"""dQ as sums in memory, to which each block of keys adds its ds @ k, in any order.

The sums are float32 [heads, tiles of 64 queries, 64 * head size]. A tile keeps the order of the accumulator's
registers, so that each thread writes 16 bytes at a time. To the TMA unit they are rows of 32.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from kgen.primitives.attention import hopper
from kgen.primitives.attention.heads import padded
from kgen.primitives.attention.hopper import CONSUMER_ROWS
from kgen.primitives.attention.weights import term_pitch


@triton.jit
def _start_of(rows, sizes):
    return (rows.head_number * term_pitch(sizes) + rows.first) * padded(sizes.HEAD)


@gluon.jit
def start_product(ds_tiles, block_pipe, iteration, tile, CONSUMER: gl.constexpr):
    """Starts the consumer's half of ds @ k: 64 of 128 queries, or else 64 of 128 columns."""
    token = hopper.zeros(CONSUMER_ROWS)
    for i in gl.static_range(2):
        ds, k = ds_tiles[i], hopper.held(block_pipe, 2 * iteration + i, tile)[0]
        if ds.shape[1] > CONSUMER_ROWS:
            ds = ds.slice(CONSUMER * CONSUMER_ROWS, CONSUMER_ROWS, 1)
        else:
            k = k.slice(CONSUMER * CONSUMER_ROWS, CONSUMER_ROWS, 1)
        token = warpgroup_mma(ds.permute((1, 0)), k, token, use_acc=i > 0, is_async=True)
    return token


@gluon.jit
def start_add(half, buffers, sums, rows, sizes, CONSUMER: gl.constexpr):
    # A row is (warp, register, lane // 4), and a column is (register, lane % 4, register).
    hopper.fill(buffers.index(CONSUMER), half.reshape([4, 2, 8, 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([128, 32]))
    first = (_start_of(rows, sizes) + CONSUMER * half.numel) // 32
    hopper.tma_add(sums, (first.to(gl.int32), 0), buffers.index(CONSUMER))


@triton.jit
def load(sums, rows, sizes):
    """The tile of these 64 queries, in the usual order."""
    WIDTH: tl.constexpr = padded(sizes.HEAD)
    values = tl.load(sums + _start_of(rows, sizes) + tl.arange(0, CONSUMER_ROWS * WIDTH))
    return values.reshape([WIDTH // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape([CONSUMER_ROWS, WIDTH])
