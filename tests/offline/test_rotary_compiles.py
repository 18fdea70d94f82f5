"""The rotary kernel compiles for each rotation, and moves whole vectors."""

import pytest
import torch
from machine_code import INSTRUCTION, disassembled

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.ops.rotary.op import Rotary


def opcodes_of(workload):
    (call,) = Job(Rotary.operator, workload).task(torch.device("cpu")).candidates[0].calls
    return {opcode for opcode, _ in INSTRUCTION.findall(disassembled(call.compile()))}


@pytest.mark.parametrize("size, options", [(64, {}), (256, {"per_pair": True}), (128, {"pairs": 32})], ids=str)
def test_halves_move_whole_vectors(size, options):
    opcodes = opcodes_of(Workload((4, 32, 8, 2048, size), torch.bfloat16, options=options))
    assert {one for one in opcodes if one.startswith(("LD", "ST")) and "DC" not in one} == {"LDG.E.128", "STG.E.128"}


@pytest.mark.parametrize("workload", Rotary.edge_cases, ids=str)
def test_no_edge_case_spills(workload):
    assert not any(one.startswith("STL") for one in opcodes_of(workload))
