"""Users' functions compile into every kernel, and captured values never change a binary."""

import pytest
import torch
from machine_code import disassembled, unset_descriptors

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named


def calls_of(name, shape, **options):
    task = Job(operator_named(name), Workload(shape, torch.bfloat16, options=options)).task(torch.device("cpu"))
    return task, [call for one in {one.variant: one for one in task.candidates[::-1]}.values() for call in one.calls]


@pytest.mark.parametrize("name", ["flex_attention", "flex_attention.backward"])
@pytest.mark.parametrize(
    "size, options",
    [
        (128, {"recipe": "alibi", "learned": True}),
        (64, {"recipe": "neighbourhood", "block_size": 48}),
        (64, {"recipe": "table", "learned": True, "dropout_p": 0.1}),
        (256, {"recipe": "documents"}),
    ],
    ids=str,
)
def test_bf16_compiles(name, size, options):
    binaries = [call.compile() for call in calls_of(name, (2, 4, 2, 1000, 1000, size), **options)[1]]
    assert any("hopper" in binary.name for binary in binaries)
    for binary in binaries:
        assert binary.metadata.shared <= 227 << 10 and not unset_descriptors(disassembled(binary)), binary.name


def test_bf16_sums_in_order_compile(deterministic):
    _, calls = calls_of("flex_attention.backward", (1, 2, 300, 64), recipe="table", learned=True)
    first, second = [call.compile().asm["ptx"] for call in calls if "dcaptured" in call.kernel.__name__][:2]
    assert ".max.s32" in first and ".add.u64" in second and ".add.f32" not in first + second


def test_other_bf16_lengths_in_a_bucket_take_the_same_binaries():
    found = [calls_of("flex_attention", (1, 16, 16, 1, keys, 64), recipe="documents") for keys in (2048, 1025)]
    assert found[0][0].key == found[1][0].key and found[0][0].candidates[0].variant == "split"
    assert [call.compile().hash for call in found[0][1]] == [call.compile().hash for call in found[1][1]]
