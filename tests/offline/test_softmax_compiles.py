"""Every kernel of the softmax family compiles for sm_90."""

import importlib
import json
import re

import pytest
import torch
from helpers import RAGGED, python

from kgen.autotune import Buffer, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators, operators_named
from kgen.autotune.operators.task import OperatorTask
from kgen.dtypes import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", [operator.name for operator in operators_named(["softmax", "log_softmax", "logsumexp"])]
)
def test_compiles_with_wide_loads_and_no_shuffled_tile(name, dtype):
    calls = {}
    for shape, dim in RAGGED:
        task = Job(operators()[name], Workload(shape, getattr(torch, DTYPES[dtype].full_name), dim)).task()
        for call in (call for candidate in task.candidates for call in candidate.calls):
            calls.setdefault(call.kernel.__name__, call)
    module = importlib.import_module(f"kgen.generated.{task.problem.template}_{dtype}")
    assert set(calls) == {name for name in vars(module) if name.endswith(dtype)}

    for call in calls.values():
        binary, arguments = call.compile(), call.arguments
        if "TILE" in arguments:
            assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", binary.asm["ptx"]), binary.name
            assert not re.search(rf"convert_layout.*<{arguments['ROWS']}x{arguments['TILE']}x", binary.asm["ttgir"])
        if "slots" in arguments:
            assert arguments["ROWS"] * arguments["LANES"] >= 32 * arguments["num_warps"]


@pytest.mark.parametrize("shape, dim", [((16384, 4096), 1), ((4096, 50257), 1), ((64, 1024, 1024), 1)])
def test_only_the_bf16_configs_that_ask_for_it_prefetch(shape, dim):
    candidates = Job(operators()["softmax"], Workload(shape, torch.bfloat16, dim)).task().candidates
    prefetching = [candidate for candidate in candidates if "AHEAD" in candidate.config]
    first, last = (candidate.calls[0].compile().asm["ptx"] for candidate in (candidates[0], prefetching[-1]))
    assert "prefetch.global.L2" not in first and "prefetch.global.L2" in last


def test_a_lane_takes_eight_elements_of_a_short_unaligned_bf16_row():
    call = Job(operators()["softmax"], Workload((100_000, 7), torch.bfloat16)).task().candidates[0].calls[0]
    assert call.arguments["TILE"] == 8 and "shfl.sync.bfly" not in call.compile().asm["ptx"]


@pytest.mark.parametrize("rows, n", [(2, 3), (5, 12), (4, 100), (2, 500), (3000, 12), (3000, 197)])
@pytest.mark.parametrize("layout", ["contiguous", "broadcast", "transposed output"])
def test_the_threads_of_a_short_bf16_row_are_neighbours(rows, n, layout):
    x = Buffer((rows, n), torch.bfloat16, strides=(0 if layout == "broadcast" else n, 1))
    if layout == "transposed output":
        x = Buffer((2, n, rows), torch.bfloat16, strides=(rows * n, 1, n))
    for candidate in OperatorTask(operators()["softmax"], (x, 1, None, None, None), torch.device("cpu")).candidates:
        ttgir = candidate.calls[0].compile().asm["ttgir"]
        for lanes, warps in re.findall(r"#ttg.linear<.*lane = (.*), warp = (.*), block", ttgir):
            bits = "".join("-|"[basis[-1] > 0] for basis in json.loads(lanes) + json.loads(warps) if len(basis) == 2)
            assert "-" not in bits.strip("-"), candidate.name


def test_a_new_process_finds_fp32_binaries_on_disk_whatever_was_compiled_before_them(tmp_path):
    script = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from kgen.autotune import Workload
from kgen.autotune.operators import jobs
from kgen.runtime import compiler
from kgen.autotune.operators.registry import operator_named

compiler.CompileOnlyDriver(GPUTarget("cuda", 90, 32)).activate()
triton.knobs.compilation.listener = lambda cache_hit, **rest: print(cache_hit)
for dtype in sys.argv[1:]:
    task = jobs.Job(operator_named("softmax"), Workload((4096, 50257), getattr(torch, dtype))).task()
    task.candidates[0].calls[0].compile()
"""
    env = {"TRITON_CACHE_DIR": str(tmp_path)}
    assert python("-c", script, "bfloat16", "float32", env=env).stdout.split() == ["False", "False"]
    assert python("-c", script, "float32", "bfloat16", env=env).stdout.split() == ["True", "True"]
