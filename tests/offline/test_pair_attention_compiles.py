"""Pair attention's kernels compile, and to what was meant."""

import importlib
import re

import pytest
import torch
from helpers import python

from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named


def calls(shape, dtype, **options):
    tasks = [
        Job(operator, Workload(shape, dtype, options=options)).task()
        for operator in operators_named(["pair_attention"])
    ]
    return {call.kernel.__name__: call for task in tasks for one in task.candidates[::-1] for call in one.calls}


@pytest.mark.parametrize(
    "name, dtype, size", [("fp16", torch.float16, 8), ("bf16", torch.bfloat16, 128), ("fp32", torch.float32, 16)]
)
def test_every_kernel_compiles(name, dtype, size):
    found = calls((40, 2, 99, size), dtype, bias="fp32", gate=True)
    templates = ["pair_attention", "pair_attention_backward", *["pair_attention_hopper"] * (name != "fp32")]
    modules = [importlib.import_module(f"kgen.generated.{template}_{name}") for template in templates]
    assert set(found) == {kernel for module in modules for kernel in vars(module) if kernel.endswith(name)}
    for kernel, call in found.items():
        binary = call.compile()
        assert binary.metadata.shared <= 232448, kernel
        wide_load = r"cp\.async\.bulk\.tensor" if "hopper" in kernel else r"cp\.async\.cg|ld\.global\S*\.v4"
        assert re.search(wide_load, binary.asm["ptx"]) or "repack" in kernel or "merge" in kernel, kernel


def test_a_second_batch_entry_needs_no_new_binary():
    one, two = (calls((batch, 130, 4, 99, 99, 4), torch.float16) for batch in (1, 2))
    for name in "pair_attention_repack_fp16", "pair_attention_dkv_fp16":
        assert one[name].compile() is two[name].compile()


def test_no_queries_compile():
    task = Job(operators_named(["pair_attention"])[1], Workload((1, 2, 1, 0, 8, 8), torch.float16)).task()
    assert all(call.compile() for call in task.candidates[0].calls)


def test_the_last_configs_fit_a_small_ampere_gpu():
    script = """
import torch
from triton.backends.compiler import GPUTarget
from kgen.autotune import Workload
from kgen.autotune.operators import jobs
from kgen.runtime import compiler
from kgen.autotune.operators.registry import operators_named

compiler.CompileOnlyDriver(GPUTarget("cuda", 86, 32)).activate()
for operator in operators_named(['pair_attention']):
    for dtype in torch.float16, torch.float32:
        task = jobs.Job(operator, Workload((4, 1, 512, 128), dtype, options={"bias": "fp32"})).task()
        print(*(call.compile().metadata.shared for call in task.candidates[-1].calls))
"""
    assert max(map(int, python("-c", script).stdout.split())) <= 101376
