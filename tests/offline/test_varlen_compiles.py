"""Every kernel of packed and paged attention compiles for sm_90, and the lengths never change a binary."""

import pytest
import torch
from machine_code import disassembled, unset_descriptors

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named

CAUSAL, PAGED = {"is_causal": True}, {"is_causal": True, "page_size": 16}
EVERYTHING = {"window": (40, 2), "softcap": 9.0, "dropout_p": 0.1, "sinks": True}


def task_of(name, shape, dtype=torch.bfloat16, **options):
    return Job(operator_named(name), Workload(shape, dtype, options=options)).task(torch.device("cpu"))


def first_of_each_variant(task):
    return {candidate.variant: candidate for candidate in reversed(task.candidates)}


@pytest.mark.parametrize(
    "name, size, options, variants",
    [
        ("varlen_attention", 128, CAUSAL, {"hopper", "split"}),
        ("varlen_attention", 64, EVERYTHING, {"hopper", "split"}),
        ("varlen_attention", 512, CAUSAL, {"split"}),
        ("varlen_attention", 128, PAGED, {"split"}),
        ("varlen_attention", 128, PAGED | {"float8": True, "chunk": 99}, {"split"}),
        ("varlen_attention", 128, PAGED | {"chunk": 99}, {"hopper", "split"}),
        ("varlen_attention", 32, EVERYTHING | {"page_size": 96, "chunk": 99}, {"hopper", "split"}),
        ("varlen_attention.backward", 128, CAUSAL, {"hopper", "online"}),
        ("varlen_attention.backward", 256, EVERYTHING, {"hopper", "online"}),
        ("varlen_attention.backward", 512, CAUSAL, {"online"}),
    ],
    ids=str,
)
def test_bf16_compiles_with_assertions_only_in_the_listing(name, size, options, variants):
    found = first_of_each_variant(task_of(name, (64, 8, 2, 2000, size), **options))
    assert found.keys() == variants
    for call in (call for candidate in found.values() for call in candidate.calls):
        binary = call.compile()
        assert ("__assertfail" in binary.asm["ptx"]) == (binary.name == "list_work")
        assert binary.metadata.shared <= 227 << 10 and not unset_descriptors(disassembled(binary)), binary.name


@pytest.mark.parametrize(
    "name, options",
    [
        ("varlen_attention", CAUSAL),
        ("varlen_attention.backward", CAUSAL),
        ("varlen_attention", PAGED),
        ("varlen_attention", PAGED | {"chunk": 99}),
    ],
    ids=str,
)
def test_other_lengths_take_the_same_binaries(name, options):
    def binaries(task):
        calls = [call for candidate in first_of_each_variant(task).values() for call in candidate.calls]
        return task.key, [call.compile().hash for call in calls]

    tasks = [
        task_of(name, (count, 8, 2, longest, 128), **options) for count, longest in [(1, 1), (16, 128), (999, 333)]
    ]
    assert tasks[0].stand_in() is not tasks[0]
    assert all(binaries(task) == binaries(tasks[0].stand_in()) for task in tasks)


@pytest.mark.parametrize("float8", [False, True])
def test_bf16_tokens_are_written_with_wide_loads(float8):
    [call] = task_of("write_cache", (100, 8, 128), float8=float8).candidates[0].calls
    assert "ld.global.v4.b32" in call.compile().asm["ptx"]
