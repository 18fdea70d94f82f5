"""Each schedule of a fused function compiles for sm_90."""

import re

import pytest
import torch

from kgen.autotune import Buffer, Workload
from kgen.bench import functions
from kgen.fusion.operator import operator_for
from kgen.fusion.workloads import Example
from kgen.ops.layer_norm.op import _fused as layer_norm


def binaries(example, *steps):
    """Of each variant's first config."""
    for step in steps:
        task = operator_for("fuse.example").task(getattr(example, step)())
        for candidate in {one.variant: one for one in reversed(task.candidates)}.values():
            yield from ((call.compile(), call.arguments) for call in candidate.calls)


@pytest.mark.parametrize(
    "function, shape",
    [
        (functions.swiglu, (4096, 14336)),
        (functions.kl_divergence, (64, 32000)),
        (functions.capped_softmax, (64, 20001)),
        (functions.channel_norm, (32, 192, 128, 128)),
        (layer_norm, (16384, 8192)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_wide_loads_and_no_shuffled_tile(function, shape):
    example = function._kgen_fused.example(Workload(shape, torch.bfloat16))
    for binary, arguments in binaries(example, "training", "backward"):
        if "TILE" in arguments and not binary.name.endswith("kl_divergence_split_write"):
            assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*0x10", binary.asm["ptx"]) or "write" in binary.name
            assert not re.search(rf"convert_layout.*<{arguments['ROWS']}x{arguments['TILE']}x", binary.asm["ttgir"])


def test_masks_indices_integers_and_several_passes():
    def function(x, mask, index, power, top):
        centred = x - x.var(-1, keepdim=True) + mask.sum(-1, keepdim=True)
        scores = centred.masked_fill(mask, 0).abs() ** power
        return scores / scores.amax(-1, keepdim=True), x.gather(-1, index), (index % 3).clamp(max=top), x.argmax(-1)

    shape = 4, 20000
    args = Buffer(shape, torch.float16), Buffer(shape, torch.bool), Buffer((4, 1), torch.int64), 1.5, 2
    compiled = binaries(Example(function, args), "inference")
    found = {binary.name.removeprefix("example_"): binary for binary, _ in compiled}
    assert {"one_tile", "online", "split_2", "shared", "cluster"} <= found.keys()
    assert "__assertfail" in found["one_tile"].asm["ptx"]
