"""The kernels of linear cross-entropy and of label smoothing compile for sm_90."""

import re

import pytest
import torch
from machine_code import INSTRUCTION, disassembled

from kgen.autotune import Buffer, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named
from kgen.autotune.operators.task import OperatorTask
from kgen.runtime.call import Call

OPTIONS = {"bias": True, "weight": True, "label_smoothing": 0.1, "softcap": 5.0, "logit_scale": 0.7, "z_loss": 0.1}


def first_calls(*tasks):
    """Of each kernel."""
    calls = [call for task in tasks for candidate in task.candidates for call in candidate.calls]
    return {call.kernel.__name__: call for call in reversed(calls) if isinstance(call, Call)}


def task_of(name, shape, dtype=torch.bfloat16, **options):
    return Job(operator_named(name), Workload(shape, dtype, options=options)).task(torch.device("cpu"))


@pytest.mark.parametrize(
    "name, dtype, options",
    [
        ("linear_cross_entropy", torch.float32, {}),
        ("linear_cross_entropy", torch.bfloat16, OPTIONS | {"gradients": False}),
        ("linear_cross_entropy.backward", torch.float16, OPTIONS | {"reduction": "none", "autocast": True}),
    ],
)
def test_an_odd_vocabulary_is_read_and_written_16_bytes_at_a_time(name, dtype, options):
    for kernel, call in first_calls(*(task_of(name, (9, 8, n), dtype, **options) for n in (1001, 50257))).items():
        ptx = call.compile().asm["ptx"]
        assert ("__assertfail" in ptx) == ("survey" in kernel), kernel
        if "logits" in call.arguments:
            assert re.search(r"ld\.global\S*\.v4", ptx), kernel
            assert bool(re.search(r"st\.global\S*\.v4", ptx)) == call.arguments["GRADIENTS"], kernel


def test_the_best_guess_takes_each_exponential_once_and_spills_next_to_nothing():
    call = first_calls(task_of("linear_cross_entropy", (8192, 768, 50257)))["linear_cross_entropy_cluster_bf16"]
    opcodes = [opcode for opcode, _ in INSTRUCTION.findall(disassembled(call.compile()))]
    assert opcodes.count("MUFU.EX2") < 2 * 64 and sum(opcode.startswith("STL") for opcode in opcodes) < 16


def test_one_binary_takes_any_number_of_tokens():
    tasks = [task_of("linear_cross_entropy", (tokens, 8, 128256)) for tokens in (1, 16, 4097, 8192, 70_000)]
    calls = [call for task in tasks for call in task.candidates[0].calls if isinstance(call, Call)]
    assert len({call.compile().hash for call in calls}) == 3  # the survey, the rows and the total


@pytest.mark.parametrize("name", ["cross_entropy", "cross_entropy.backward"])
def test_label_smoothing_compiles(name):
    tasks = []
    for shape, strides in ((8, 1000), None), ((3, 20_001), None), ((40, 152), (1, 40)), ((24, 2104), (1, 24)):
        x, target = Buffer(shape, torch.bfloat16, strides=strides), Buffer(shape[:1], torch.int64)
        rest = (
            ("mean", x.dtype) if name == "cross_entropy" else (Buffer(shape[:1], x.dtype), Buffer((3,), torch.float32))
        )
        weight = Buffer(shape[1:], torch.float32) if shape[1] > 1000 else None
        tasks.append(OperatorTask(operator_named(name), (x, target, weight, -100, *rest, 0.1), torch.device("cpu")))
    for call in first_calls(*tasks).values():
        assert call.compile()
