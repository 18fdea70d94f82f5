"""Attention's kernels compile, and to what was meant."""

import importlib
import re
from itertools import product

import pytest
import torch
from built_ins import ATTENTION, ATTENTION_BACKWARD
from helpers import python
from machine_code import disassembled, unset_descriptors

from kgen.autotune import Buffer, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.task import OperatorTask
from kgen.dtypes import DTYPES
from kgen.ops.attention import tile_lists
from kgen.ops.attention.options import Options

EVERYTHING = {"window": (30, 2), "causal_align": "bottom_right", "softcap": 9.0, "dropout_p": 0.1, "kv_lengths": True}


def first_calls(dtype, options):
    """Between them the shapes reach every kernel."""
    cases = [(ATTENTION, 100, 100, 64, options), (ATTENTION, 1, 1000, 64, options)]
    cases += [(ATTENTION_BACKWARD, 100, 100, size, options) for size in (64, 256)]
    cases += [(ATTENTION, 200, 200, 128, options), (ATTENTION_BACKWARD, 100, 100, 64, {"deterministic": False})]
    calls = {}
    for operator, queries, keys, size, own in cases:
        args = Job(operator, Workload((2, 4, 2, queries, keys, size), dtype, options=own)).task().args
        if operator is ATTENTION_BACKWARD:
            args = *args[:-3], "mask" in own, *args[-2:]
        for candidate in OperatorTask(operator, args, torch.device("cpu")).candidates:
            for call in candidate.calls:
                calls.setdefault(call.kernel.__name__, call)
    return calls


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_every_kernel_compiles(dtype):
    options = {"mask": "additive"} | (EVERYTHING if dtype == "fp16" else {})
    calls = first_calls(getattr(torch, DTYPES[dtype].full_name), options)
    templates = ["", "_backward"] + (["_sliced"] if dtype == "fp32" else ["_hopper", "_dq_hopper", "_dkv_hopper"])
    modules = [importlib.import_module(f"kgen.generated.attention{name}_{dtype}") for name in templates]
    names = {name for module in modules for name in vars(module) if name.endswith(dtype)}
    assert set(calls) == {name for name in names if not re.search("listed|captured", name)}  # those have own tests
    for name, call in calls.items():
        binary = call.compile()
        wide_load = r"cp\.async\.bulk\.tensor" if "hopper" in name else r"cp\.async\.cg|ld\.global\S*\.v4"
        assert re.search(wide_load, binary.asm["ptx"]) and binary.metadata.shared <= 232448, name


@pytest.mark.parametrize(
    "operator, queries, size, options",
    [
        (ATTENTION, 4096, 128, {}),
        (ATTENTION, 1, 64, {"mask_per_key": True}),
        (ATTENTION_BACKWARD, 4096, 128, {}),
        (ATTENTION_BACKWARD, 4096, 256, EVERYTHING),
    ],
    ids=["forward", "decoding", "backward", "wide backward"],
)
def test_a_large_bf16_call_lists_the_tiles_of_a_boolean_mask(operator, queries, size, options):
    workload = Workload((2, 8, 4, queries, 32768, size), torch.bfloat16, options={"mask": "boolean", **options})
    for candidate in {one.variant: one for one in reversed(Job(operator, workload).task().candidates)}.values():
        binaries = [call.compile() for call in candidate.calls]
        assert [binary.name for binary in binaries].count("list_tiles") == 1 + (operator is ATTENTION_BACKWARD)
        assert not any(unset_descriptors(disassembled(binary)) for binary in binaries)


def test_tile_lists_add_no_shared_memory_to_decoding(monkeypatch):
    """A branch around the mask's load converts the scores' layout, which takes that, and a third more registers."""

    def shared_bytes():
        task = Job(ATTENTION, Workload((8, 32, 32, 1, 2048, 64), torch.bfloat16, options={"mask": "boolean"})).task()
        binaries = [call.compile() for candidate in task.candidates for call in candidate.calls]
        listers = sum(binary.name == "list_tiles" for binary in binaries)
        return listers, [binary.metadata.shared for binary in binaries if binary.name.startswith("attention")]

    listers, with_lists = shared_bytes()
    monkeypatch.setattr(tile_lists, "FEWEST_SCORES", 1 << 40)
    assert listers and shared_bytes() == (0, with_lists)


@pytest.mark.parametrize("operator", [ATTENTION, ATTENTION_BACKWARD], ids=lambda operator: operator.name)
def test_the_last_config_for_bf16_heads_of_512_fits_the_smallest_gpus(operator):
    task = Job(operator, Workload((2, 4, 2, 300, 300, 512), torch.bfloat16, options={"sinks": True})).task()
    assert all(call.compile().metadata.shared <= 99 << 10 for call in task.candidates[-1].calls)


@pytest.mark.parametrize(
    "dtype, tf32, size, value_size, queries",
    [("fp32", False, 40, 24, 411), ("fp32", True, 16, 16, 411), ("fp32", True, 64, 64, 5), ("bf16", False, 16, 64, 20)],
)
def test_no_wgmma_descriptor_is_left_unset(dtype, tf32, size, value_size, queries):
    dtype = getattr(torch, DTYPES[dtype].full_name)
    shapes = (2, 3, queries, size), (2, 1, 128, size), (2, 1, 128, value_size), (2, 3, queries, 128)
    inputs = *(Buffer(shape, dtype) for shape in shapes), None, None, Options(tf32=tf32)
    forward = OperatorTask(ATTENTION, (*inputs, True), torch.device("cpu"))
    out, *_ = outputs = forward.problem.outputs
    backward = OperatorTask(ATTENTION_BACKWARD, (*inputs, out, None, *outputs, True, True), forward.device)
    calls = [call for task in (forward, backward) for candidate in task.candidates for call in candidate.calls]
    for binary in {call.compile() for call in calls}:
        if "wgmma" in binary.asm["ptx"]:
            assert not unset_descriptors(disassembled(binary)), binary.name
            swizzles = set(re.findall(r"swizzlingByteWidth = (\d+)", binary.asm["ttgir"]))
            assert len(swizzles) == 1 or "hopper" in binary.name, "only Gluon's tiles have an address each"


def test_a_growing_cache_compiles_as_its_buckets_do(launches):
    query, buckets = torch.empty(1, 8, 1, 16, dtype=torch.float16), set()
    for length in range(480, 560):
        key, mask = torch.empty(1, 2, length, 16, dtype=torch.float16), torch.empty(1, 1, 1, length, dtype=torch.bool)
        args = query, key, key, mask, None, None, Options(right=0, bottom_right=True), True, None
        task = ATTENTION.task(args)
        task.plan(task.candidates[0])(args)
        buckets.add(task.bucket)
    splits = {launch.function for launch in launches if "split" in launch.name}
    assert len(buckets) == 4 and len(splits) == 2, "two sizes, and masks that are aligned or not"


@pytest.mark.parametrize("column_strides", [(1,), (0, 3)], ids=["dense", "strided"])
def test_a_ragged_mask_has_one_binary_however_it_broadcasts(column_strides):
    tensor, buckets, binaries = Buffer((2, 2, 21, 16), torch.float16), set(), set()
    for strides in product((0, 2646), (0, 1323), (63,), column_strides):
        mask = Buffer((2, 2, 21, 21), torch.bool, strides=strides)
        task = OperatorTask(ATTENTION, (tensor, tensor, tensor, mask, None, None, Options(), True), torch.device("cpu"))
        buckets.add(task.bucket)
        binaries.add(tuple(call.compile().hash for call in task.candidates[0].calls))
    assert len(buckets) == len(binaries) == 1


@pytest.mark.parametrize("size, options", [(20, {}), (16, {"kv_lengths": True})], ids=str)
def test_a_dimension_of_size_1_needs_no_binary_of_its_own(size, options):
    shapes = [(batch, 2 // batch, 2 // batch, 1, keys, size) for batch, keys in product((1, 2), (1, 7))]
    tasks = [Job(ATTENTION, Workload(shape, torch.float16, options=options)).task() for shape in shapes]
    binaries = {tuple(call.compile().hash for call in task.candidates[0].calls) for task in tasks}
    assert len({task.bucket for task in tasks}) == len(binaries) == 1


def test_descriptors_and_nested_pointers_are_those_of_each_call(launches):
    def leaves(value):
        return [leaf for element in value for leaf in leaves(element)] if isinstance(value, tuple) else [value]

    def arguments():
        tensors = [torch.empty(1, 2, 256, 16, dtype=torch.float16) for _ in range(3)]
        return *tensors, None, torch.tensor([5]), None, Options(), True, None

    task = ATTENTION.task(arguments())
    plan = task.plan(next(candidate for candidate in task.candidates if candidate.variant == "hopper"))
    for args in arguments(), arguments():
        out, _ = plan(args)
        values = leaves(launches[-1].values)
        assert [id(value.base) for value in values[:4]] == [id(tensor) for tensor in (*args[:3], out)]
        assert id(args[4]) in map(id, values[4:]) and not any(isinstance(value, Buffer) for value in values)


def test_the_last_configs_fit_a_small_ampere_gpu():
    script = """
import itertools, torch
from triton.backends.compiler import GPUTarget
from kgen.autotune import Workload
from kgen.autotune.operators import jobs
from kgen.runtime import compiler
from kgen.autotune.operators.registry import operators_named

compiler.CompileOnlyDriver(GPUTarget("cuda", 86, 32)).activate()
for operator in operators_named(['attention']):
    for size, dtype in itertools.product([64, 128, 256], [torch.float16, torch.float32]):
        task = jobs.Job(operator, Workload((1, 1, 512, size), dtype, options={"mask": "additive"})).task()
        assert {candidate.variant for candidate in task.candidates} - {"sliced"} == {"online"}
        last = [candidate for candidate in task.candidates if candidate.variant == "online"][-1]
        print(*(call.compile().metadata.shared for call in last.calls))
"""
    assert max(map(int, python("-c", script).stdout.split())) <= 101376


@pytest.mark.parametrize("strides", [(0, 400, 1, 20), (0, 0, 0, 0)], ids=str)
def test_strides_of_zero_beside_strided_rows_compile(strides):
    tensor = Buffer((2, 2, 20, 20), torch.float16, strides=strides)
    inputs = tensor, tensor, tensor, tensor, Buffer((1,), torch.int32), None, Options()
    forward = OperatorTask(ATTENTION, inputs, torch.device("cpu"))
    backward = OperatorTask(ATTENTION_BACKWARD, (*inputs, tensor, None, *forward.problem.outputs, True), forward.device)
    assert all(call.compile() for task in (forward, backward) for call in task.candidates[-1].calls)
