"""The inputs that `kgen tune` prepares for and `kgen bench` measures."""

from collections.abc import Callable
from functools import partial

import torch

from kgen.autotune import Buffer, Workload
from kgen.ops.arguments import choice
from kgen.strides import contiguous_strides, dense_strides

VOCABULARY_PADDING = 64

# Small enough for the interpreter.
SMALL_SHAPES = [((8, 128), -1), ((8, 300), -1), ((2, 40, 16), 1)]

MODEL_SHAPES = [
    # Attention scores and hidden sizes.
    ((1048576, 64), -1),
    ((302592, 197), -1),
    ((65536, 1024), -1),
    ((16384, 4096), -1),
    # Vocabularies in training: Llama 2, GPT-2, Llama 3, Gemma 3.
    ((4096, 32000), -1),
    ((4096, 50257), -1),
    ((2048, 128256), -1),
    ((1024, 262144), -1),
    # Few rows, as in decoding.
    ((1, 128256), -1),
    ((32, 128256), -1),
    ((1, 16777216), -1),
    # Classes over pixels, and other reductions across memory.
    ((16, 21, 262144), 1),
    ((32, 150, 16384), 1),
    ((64, 1024, 1024), 1),
    ((8192, 8192), 0),
    ((4194304, 8), 0),
]

WORKLOADS = [
    Workload(shape, dtype, dim)
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
    for shape, dim in SMALL_SHAPES + MODEL_SHAPES
]

# Between them they reach every variant, and no size fills its tiles.
RAGGED_SHAPES = [((2, 2051), 1), ((3, 16411), 1), ((2, 150, 24), 1), ((2100, 24), 0), ((41, 15, 3), 1)]
EDGE_CASES = [Workload(shape, torch.bfloat16, dim) for shape, dim in RAGGED_SHAPES]


def input_of(workload: Workload, layout: str) -> Buffer:
    """`padded` is cut from a last dimension that was rounded up, and `sliced` is `whole[:, :-1]`."""
    shape = workload.shape
    if layout == "contiguous":
        return Buffer(shape, workload.dtype)
    strides_of = choice("layout", layout, _STRIDES)
    if len(shape) < 2:
        raise ValueError(f"the layout {layout} needs two dimensions or more, not {workload}")
    return Buffer(shape, workload.dtype, strides=strides_of(shape))


def _with_innermost(dim: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    ranks = list(range(len(shape) + 1, 1, -1))
    ranks[dim] = 1
    return dense_strides(shape, ranks)


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return contiguous_strides((*shape[:-1], (shape[-1] // VOCABULARY_PADDING + 1) * VOCABULARY_PADDING))


_STRIDES: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "contiguous": contiguous_strides,
    "transposed": partial(_with_innermost, -2),
    "channels_last": partial(_with_innermost, 1),
    "padded": _padded,
    "sliced": lambda shape: contiguous_strides((shape[0], shape[1] + 1, *shape[2:])),
}
