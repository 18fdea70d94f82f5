"""Every generated kernel compiles for sm_90."""

import importlib
import re

import pytest
import torch
from helpers import RAGGED

from kgen.autotune import Workload
from kgen.autotune.ahead import Job
from kgen.dtypes import DTYPES
from kgen.ops.registry import operators


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", operators())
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
        if "LANES" in arguments:
            assert arguments["ROWS"] * arguments["LANES"] >= 32 * arguments["num_warps"]
