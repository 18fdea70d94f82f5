"""kgen's launcher hands the CUDA driver the very bytes that Triton's does."""

import ctypes.util
import re
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from built_ins import ATTENTION
from small_kernels import accumulate
from stand_in_cuda import StandInDriver
from triton.backends.nvidia import driver as nvidia

import kgen
from kgen import modes
from kgen.autotune import Workload
from kgen.autotune.operators import formulas
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.plan import allocator_for, make_steps
from kgen.autotune.operators.registry import operator_named
from kgen.runtime import compat, launcher
from kgen.runtime.buffer import Buffer
from kgen.runtime.call import Call, evaluate_grid
from kgen.runtime.compiler import _binaries
from kgen.runtime.signature import signature

pytestmark = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="the real driver is installed")

CLUSTER_DIMENSION = 4  # CUDA's number for that attribute of a launch


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return StandInDriver(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def launches(driver):
    def note(config, function, parameters):
        ptx = next(binary for binary in _binaries if binary.function == function).asm["ptx"]
        declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?_param_\d+(?:\[(\d+)\])?", ptx.partition(".entry")[2])
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
        values = [ctypes.string_at(parameters[place], size) for place, size in enumerate(sizes)]
        config = config.contents
        attribute = (config.attributes[0], config.attributes[2]) if config.attribute_count else None
        noted.append((function, [*config.grid], [*config.block], config.shared, config.stream, attribute, values))

    noted = []
    driver.watch(note)
    return noted


def through_triton(call):
    call.kernel.run(grid=evaluate_grid(call.grid, call.arguments), warmup=False, **call.arguments)


@triton.jit
def takes_everything(out, narrow, wide: tl.float64, flag, count, huge, nothing, pair, SIZE: tl.constexpr):
    tl.store(out, narrow + wide + flag + count + huge + tl.load(pair[0]) + pair[1][0] + SIZE)


@pytest.mark.parametrize("count, huge", [(-3, -(2**40)), (1, 2**63 + 5), (32, 2**31)])
def test_every_kind_of_argument(count, huge, launches):
    x = torch.zeros(8)
    call = Call.bind(takes_everything, (2, 3), (x, 0.1, 0.1, True, count, huge, None, (x[1:], (9, 1)), 4), {})
    assert call.load()._native
    call.launch(), through_triton(call)
    ours, theirs = launches
    assert ours == theirs and ours[1] == [2, 3, 1]


@pytest.mark.parametrize(
    "name, shape, variant",
    [
        ("softmax", (3, 16411), "inner_split"),
        ("rms_norm.backward", (37, 197), "one_tile"),  # with a programmatic dependent launch
        ("attention", (2, 4, 2, 197, 333, 64), "hopper"),  # with TMA descriptors
    ],
)
def test_a_plan_on_new_tensors(name, shape, variant, launches):
    task = Job(operator_named(name), Workload(shape, torch.bfloat16)).task(torch.device("cpu"))
    candidate = next(one for one in task.candidates if one.variant == variant)
    known = [*task.args, *task.problem.outputs]
    workspaces, steps = make_steps(candidate, known)
    buffers = [*known, *workspaces]
    assert all(type(step).__name__ == "Launch" for step in steps)
    for _ in range(2):
        slots = [allocator_for(one, task.device)() if isinstance(one, Buffer) else one for one in buffers]
        tensors = {id(buffer): slot for buffer, slot in zip(buffers, slots, strict=True)}
        launches.clear()
        launcher.planned([], steps, 0)(slots)
        for call in candidate.calls:
            through_triton(call.substitute(lambda one, own=tensors: own[id(one)] if isinstance(one, Buffer) else one))
        assert len(launches) == 2 * len(steps) and launches[: len(steps)] == launches[len(steps) :]


def test_kernels_between_matrix_products(launches):
    workload = Workload((3, 8, 24001), torch.bfloat16, options={"reduction": "none", "weight": True, "softcap": 3.0})
    task = Job(operator_named("linear_cross_entropy.backward"), workload).task(torch.device("cpu"))
    candidate = next(one for one in task.candidates if one.variant == "online")
    known = [*task.args, *task.problem.outputs]
    workspaces, steps = make_steps(candidate, known)
    buffers = [*known, *workspaces]
    slots = [allocator_for(one, task.device)() if isinstance(one, Buffer) else one for one in buffers]
    tensors = {id(buffer): slot for buffer, slot in zip(buffers, slots, strict=True)}
    launcher.planned([], steps, 0)(slots)
    calls = [call for call in candidate.calls if isinstance(call, Call)]
    for call in calls:
        through_triton(call.substitute(lambda one: tensors[id(one)] if isinstance(one, Buffer) else one))
    assert sum(type(step).__name__ == "Launch" for step in steps) == len(calls) == 4
    assert [launch[1:] for launch in launches[:4]] == [launch[1:] for launch in launches[4:]]


@pytest.mark.parametrize("queries", [1, None], ids=["decoding", "prefill"])
def test_a_formula_launches_what_planning_in_full_does(queries, launches, deterministic, monkeypatch):
    def launched(keys):
        launches.clear()
        q, k = (memory[: 2 * 64 * length].view(1, 2, length, 64) for length in (queries or keys, keys))
        assert kgen.attention(q, k, k[:], is_causal=not queries).shape == q.shape
        return [*launches]

    def allocator(shape, strides, dtype, device):  # so that addresses repeat
        return lambda: memory.view(dtype).as_strided(shape, strides, 1024 * len(shape))

    monkeypatch.setattr("kgen.autotune.operators.operator.goes_to_torch", lambda device: False)
    monkeypatch.setattr(compat, "allocator", allocator)
    memory, lengths = torch.empty(1 << 20, dtype=torch.float16), range(600, 1024, 7)
    with mock.patch.object(formulas, "MOST_TRACES", 0):
        in_full = [launched(keys) for keys in lengths]
    modes.forget_guesses()
    with mock.patch.object(ATTENTION, "task", wraps=ATTENTION.task) as planned:
        assert [launched(keys) for keys in lengths] == in_full and all(in_full)
    assert planned.call_count <= 1 + formulas.MOST_TRACES


def test_a_new_thread_gets_the_context_and_each_launch_the_current_stream(driver, launches, monkeypatch):
    x = torch.zeros(64)
    (call := Call.bind(accumulate, (1,), (x, x, 64, 64), {})).load()
    call.launch()
    monkeypatch.setattr(driver, "stream", 9)
    (thread := threading.Thread(target=call.launch)).start()
    thread.join()
    assert [launch[4] for launch in launches] == [7, 9]


def test_a_binary_that_triton_loaded_launches_from_threads_without_a_context(launches):
    x = torch.zeros(64)
    (call := Call.bind(accumulate, (1,), (x, x, 64, 512), {})).compile()
    through_triton(call)
    for step in call.load, call.launch:
        (thread := threading.Thread(target=step)).start()
        thread.join()
    assert len(launches) == 2 and launches[0] == launches[1]


@pytest.mark.parametrize("size, is_warming", [(2048, False), (4096, True)])
def test_tritons_launcher_is_built_only_for_its_use_or_by_a_warm_up(size, is_warming, driver, launches, monkeypatch):
    monkeypatch.setattr(driver, "launcher_cls", build := mock.Mock(wraps=nvidia.CudaLauncher))
    x = torch.zeros(64)
    call = Call.bind(accumulate, (1,), (x, x, 64, size), {})
    with modes.warming() if is_warming else nullcontext():
        call.load()
    call.launch()
    assert build.call_count == is_warming
    through_triton(call), through_triton(call)
    assert build.call_count == 1 and launches == [launches[0]] * 3
    assert call.load().binary.run.launch_pdl is False


def in_a_cluster(shape):
    task = Job(operator_named("softmax"), Workload(shape, torch.bfloat16)).task(torch.device("cpu"))
    call = next(one for one in task.candidates if one.variant == "inner_cluster").calls[0]
    return call.substitute(lambda one: allocator_for(one, task.device)() if isinstance(one, Buffer) else one)


@pytest.mark.parametrize("hook", [None, print], ids=["plain", "profiled"])
def test_the_programs_of_a_row_are_launched_as_one_cluster(hook, launches, monkeypatch):
    if hook:
        monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", hook)
    (call := in_a_cluster((3, 50257))).launch()
    parts = -(-50257 // call.arguments["TILE"])
    [(_, grid, _, _, _, attribute, _)] = launches
    assert grid == [3 * parts, 1, 1] and attribute == (CLUSTER_DIMENSION, parts)


def test_a_gpu_with_smaller_clusters_refuses_the_kernel(driver, monkeypatch):
    monkeypatch.setattr(ctypes.c_int.in_dll(driver.library, "largest_cluster"), "value", 8)
    with pytest.raises(triton.OutOfResources, match="programs in a cluster"):
        in_a_cluster((3, 200_000)).load()


def test_a_binary_without_its_ptx_is_left_to_triton(launches):
    x = torch.zeros(64)
    binary = Call.bind(accumulate, (1,), (x, x, 64, 1024), {}).compile()
    del binary.asm["ptx"]  # as with TRITON_STORE_BINARY_ONLY
    assert not launcher.Launcher(binary).is_native


def test_a_call_under_jit_tracing_has_a_signature_of_its_own(driver):
    launcher.c_module()
    keys = [signature([x := torch.zeros(3)])]
    torch.jit.trace(lambda y: keys.append(signature([y])) or y + 1, x, check_trace=False)
    assert keys[0] != keys[1]


def test_signatures_from_c_tell_apart_what_those_from_python_do(driver):
    assert launcher.c_module()
    x = torch.zeros(4, 8)
    tensors = [
        x,
        x.T,
        x[:, 1:],
        x[:, :7],
        x[:1],
        x[:, ::2],
        x[0].expand(4, 8),
        x[0, 0],
        x[:0],
        x.view(8, 4),
        x.to("meta"),
    ]
    tensors += [x.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.bool, torch.uint8, torch.int8, torch.int32)]
    tensors += [
        x.to(torch.float8_e4m3fn),
        x.to(torch.float8_e5m2),
        x.as_strided((1, 8), (32, 1)),
        torch.nn.Parameter(x),
    ]
    keys = [signature([tensor]) for tensor in tensors]
    assert bytes in map(type, keys[0]) and len({*keys}) == len(tensors) and signature([x.clone()]) == keys[0]
    for tensor in x.to_sparse(), torch._C._functorch._add_batch_dim(x, 0, 1):
        with pytest.raises(RuntimeError):
            signature([tensor])


def test_an_empty_grid_launches_nothing(launches):
    x = torch.zeros(64)
    for _ in range(2):
        Call.bind(accumulate, (0,), (x, x, 64, 64), {}).launch()
    assert launches == []


def test_without_a_compiler_triton_launches(launches, monkeypatch):
    monkeypatch.setattr("triton.runtime.build.compile_module_from_src", None)
    with pytest.warns(RuntimeWarning, match="cannot build its launcher"):
        assert launcher._build.__wrapped__() is None
    monkeypatch.setattr(launcher, "c_module", lambda: None)
    x = torch.zeros(64)
    call = Call.bind(accumulate, (1,), (x, x, 64, 256), {})
    assert call.load()._native is None
    call.launch(), through_triton(call)
    assert launches[0] == launches[1]
