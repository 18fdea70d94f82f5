"""Every kernel of RMSNorm, cross-entropy, float8 scaling and sampling compiles for sm_90."""

import importlib
import re

import pytest
import torch
import triton

from kgen.autotune import Buffer, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.contest import load_error
from kgen.runtime.miscompiles import Miscompiled

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# With whether a row runs across memory.
SHAPES = [((8, 1000), False), ((3, 20_000), False), ((40, 152), True), ((24, 2104), True)]


def arguments(name, x):
    shape, seed = x.shape[-1:], Buffer((), torch.int64)
    weight, other = Buffer(shape, torch.float32), Buffer(x.shape, x.dtype, strides=x.strides)
    target, totals = Buffer(x.shape[:1], torch.int64), Buffer((2,), torch.float32)
    expanded = [Buffer(target.shape, dtype, strides=(0,)) for dtype in (torch.int64, x.dtype)]
    return {
        "cross_entropy": [(x, expanded[0], weight, 0, "none", x.dtype), (x, target, None, -100, "mean", x.dtype)],
        "cross_entropy.backward": [(x, target, weight, -100, expanded[1], totals)],
        "rms_norm": [(x, shape, weight, 1e-5, other, True)],
        "rms_norm.backward": [(x, shape, weight, 1e-5, other, True, other, True)],
        "quantize_float8": [(x, torch.float8_e4m3fn, 1, True), (x, torch.float8_e5m2, None, False)],
        "sample": [(x, Buffer(x.shape[:1], torch.float16), 5, 0.9, seed)],
    }[name]


@pytest.mark.parametrize(
    "name, dtype",
    [(name, "bf16") for name in ("rms_norm", "rms_norm.backward", "quantize_float8", "sample")]
    + [("rms_norm", "fp16"), ("rms_norm.backward", "fp32"), ("quantize_float8", "fp32"), ("sample", "fp16")]
    + [("cross_entropy", "bf16"), ("cross_entropy", "fp32"), ("cross_entropy.backward", "bf16")],
)
def test_compiles_with_wide_loads(name, dtype):
    calls = {}
    for shape, crosswise in SHAPES:
        x = Buffer(shape, DTYPES[dtype], strides=(1, shape[0]) if crosswise else None)
        for args in arguments(name, x):
            for candidate in OperatorTask(operator_named(name), args, torch.device("cpu")).candidates:
                calls = {call.kernel.__name__: call for call in candidate.calls} | calls
    module = importlib.import_module(f"kgen.generated.{name.replace('.', '_')}_{dtype}")
    unused = {kernel for kernel in vars(module) if kernel.endswith(dtype)} - set(calls)
    assert all(kernel.startswith("quantize_float8_non_inner_split") for kernel in unused)
    for kernel, call in calls.items():
        ptx = call.compile().asm["ptx"]
        writes_rows_only = kernel.startswith("cross_entropy") and "split_write" in kernel and "backward" not in kernel
        assert writes_rows_only or re.search(r"cp\.async\.cg|ld\.global\S*\.v[24]", ptx), kernel
        assert ("__assertfail" in ptx) == kernel.startswith("cross_entropy_total"), kernel


@pytest.mark.parametrize("name", ["cross_entropy", "cross_entropy.backward", "rms_norm", "quantize_float8"])
@pytest.mark.parametrize("crosswise", [False, True])
def test_a_prefetch_passes_over_arguments_that_are_no_operands(name, crosswise):
    x = Buffer((100_000, 37), torch.float32, strides=(1, 100_000) if crosswise else None)
    candidates = OperatorTask(operator_named(name), arguments(name, x)[0], torch.device("cpu")).candidates
    prefetching = next(candidate for candidate in candidates if "AHEAD" in candidate.config)
    assert "prefetch.global.L2" in prefetching.calls[0].compile().asm["ptx"]


def test_float8_of_one_element_compiles():
    assert Job(operator_named("quantize_float8"), Workload((1,), torch.float16)).task().candidates[0].calls[0].compile()


def test_a_miscompiled_config_is_refused_and_its_neighbours_are_not():
    """Compiled by Triton 3.6, the shared kernel wrote outside its shared memory on an H100."""
    workload = Workload((1, 2100, 24), torch.float32, options={"weight": "fp32", "reduction": "none"})
    candidates = Job(operator_named("cross_entropy.backward"), workload).task().candidates
    errors = {(one.variant, type(error)) for one in candidates if (error := load_error(one))}
    errors.remove(("non_inner_cluster", triton.OutOfResources))  # there is no driver to launch clusters
    assert errors == ({("non_inner_shared", Miscompiled)} if triton.__version__.startswith("3.6.") else set())


def test_one_binary_takes_any_ignored_index_and_a_sum_or_a_mean():
    operator, (x, target) = operator_named("cross_entropy"), (Buffer((9, 40), torch.float16), Buffer((9,), torch.int64))
    settings = [(-100, "mean"), (0, "sum"), (1, "mean"), (16, "sum")]
    tasks = [OperatorTask(operator, (x, target, None, *one, x.dtype), torch.device("cpu")) for one in settings]
    assert len({(task.bucket, *(call.compile() for call in task.candidates[0].calls)) for task in tasks}) == 1


def test_one_binary_samples_with_any_numbers():
    settings = [{}, {"top_k": 1}, {"top_k": 16, "top_p": 0.5}, {"top_k": 2**40, "temperature": 2}]
    tasks = [Job(operator_named("sample"), Workload((3, 100), torch.float16, options=one)).task() for one in settings]
    assert len({(task.bucket, task.candidates[0].calls[0].compile()) for task in tasks}) == 1
