"""What only a GPU can show."""

import ctypes
import sys

import built_ins as family
import pytest
import torch
import triton
from attention_helpers import HAS_HOPPER
from helpers import assert_accurate, forced, needs_gpu, python, randn
from torch.profiler import ProfilerActivity, profile

import kgen
from kgen.autotune import Buffer
from kgen.autotune.operators.conformance import tasks_to_check
from kgen.autotune.operators.plan import TorchStep
from kgen.autotune.operators.registry import operators

pytestmark = needs_gpu


def kernels_of(function):
    function()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        function()
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB")
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device="cuda").normal_()
    for shape, dim in [((2**25 + 99, 64), 1), ((42_760, 50_257), 1), ((2**19 + 72, 4096), 0), ((69_950, 960, 32), 1)]:
        x = memory[: torch.Size(shape).numel()].view(shape)
        assert x.numel() > 2**31
        last = (slice(None), slice(-8, None)) if dim == 0 else slice(-8, None)
        for _, y in forced(family.SOFTMAX, x, dim, None, None, None):
            assert_accurate(y[last], torch.softmax, x[last], dim, dim=dim)
            del y
    x = memory[: 42_760 * 50_257].view(42_760, 50_257)
    y = kgen.softmax(x)
    assert_accurate(y[-8:], torch.softmax, x[-8:], -1, dim=-1)
    for _, dx in forced(family.SOFTMAX_BACKWARD, y, x, -1, y.dtype, None):
        assert_accurate(dx[-8:], family.SOFTMAX_BACKWARD.reference, y[-8:], x[-8:], -1, y.dtype, dim=-1)
        del dx
    del y

    row = memory.fill_(-torch.inf)[:-3]
    row[0] = row[-1] = 5
    for _, y in forced(family.SOFTMAX, row, 0, None, None, None):
        assert (y[0], y[-1], y[1:-1].max()) == (0.5, 0.5, 0)
        del y


@pytest.mark.parametrize("shape, dim", [((70_000, 5), 1), ((70_000, 3, 2), 1), ((3, 70_000), 0)])
def test_more_than_65535_rows(shape, dim):
    x = randn(*shape)
    assert_accurate(kgen.softmax(x, dim), torch.softmax, x, dim, dim=dim)


def test_it_runs_on_the_current_stream():
    x = torch.zeros(64, 300, device="cuda")
    fresh = torch.randn_like(x)
    kgen.softmax(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.copy_(fresh)
        y = kgen.softmax(x)
    torch.cuda.synchronize()
    assert_accurate(y, torch.softmax, fresh, -1, dim=-1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu():
    x = torch.randn(8, 300, device="cuda:1")
    for _ in range(2):
        assert_accurate(kgen.softmax(x), torch.softmax, x, -1, dim=-1)
    assert torch.cuda.current_device() == 0


def test_first_call_during_graph_capture(contests):
    x, graph = randn(9, 70_000, dtype=torch.float16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kgen.softmax(x)
    assert contests == []
    x.normal_()
    graph.replay()
    assert_accurate(y, torch.softmax, x, -1, dim=-1)
    kgen.softmax(x)
    assert len(contests) == 1


def test_lengths_compile_and_tune_by_the_bucket(contests, monkeypatch):
    def run(lengths):
        for n in lengths:
            x = randn(129 + n % 100, n, dtype=torch.float16)
            assert_accurate(kgen.log_softmax(x), torch.log_softmax, x, -1, dim=-1)

    run([520, 521])
    compiles = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiles.append(details))
    run(range(522, 622))
    assert (len(contests), compiles) == (2, [])


def test_a_new_signature_in_a_known_bucket_touches_no_file():
    x, longer = randn(8, 264), randn(8, 272)
    kgen.softmax(x)
    opened, listening = [], [True]
    sys.addaudithook(lambda event, args: listening and event in ("open", "sqlite3.connect") and opened.append(args))
    kgen.softmax(x)
    kgen.softmax(longer)
    listening.clear()
    assert opened == []


def test_a_new_process_after_tune_neither_times_nor_compiles(tmp_path):
    env = {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    python("-m", "kgen", "tune", "softmax", "--shape", "64x50257", "--dtype", "bf16", "--dtype", "fp32", env=env)
    script = """
import torch, triton, kgen
from kgen.autotune.tuner import tuning
tuning.hold_contest = None
from_disk = []
triton.knobs.compilation.listener = lambda cache_hit, **rest: from_disk.append(cache_hit)
x = torch.randn(60, 50001, device="cuda", requires_grad=True)
kgen.softmax(x, -1).backward(torch.randn_like(x))
assert from_disk and all(from_disk), from_disk
"""
    python("-c", script, env=env)


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda x: kgen.logsumexp(x, (0, 2)), "logsumexp_inner"),
        (lambda x: kgen.softmax(x.transpose(0, 2)), "softmax_non_inner"),
        (lambda x: kgen.softmax(x[:, ::2, :40]), "softmax_inner"),
        (lambda x: kgen.softmax(x, dtype=torch.float32), "softmax_inner"),
        (lambda x: kgen.softmax(x, scale=0.1, mask=x[0, 0]), "softmax_inner"),
    ],
)
def test_one_launch_and_no_copy(call, name):
    x = randn(16, 24, 64, dtype=torch.float16)
    (kernel,) = kernels_of(lambda: call(x))
    assert kernel.startswith(name) and kernel.endswith("fp16")


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_autocast_gives_torchs_dtype(name):
    x = randn(8, 64, dtype=torch.bfloat16)
    getattr(kgen, name)(x, -1)
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(getattr(kgen, name)(x, -1), getattr(torch, name)(x, -1), rtol=1e-5, atol=0)


def test_tritons_profiler_hook_sees_warm_calls():
    x, seen = randn(8, 64), []
    expected, hooks = kgen.softmax(x), triton.knobs.runtime.launch_enter_hook
    hooks.add(seen.append)
    try:
        assert torch.equal(kgen.softmax(x), expected)
    finally:
        hooks.remove(seen.append)
    assert [launch.get()["name"] for launch in seen] == ["softmax_inner_one_tile_fp32"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_plain_function_may_be_assigned_as_the_hook(when):
    hook = "triton.knobs.runtime.launch_enter_hook = lambda launch: seen.append(launch.get()['name'])"
    script = f"""
import torch, triton, kgen
torch.use_deterministic_algorithms(True)
x, seen = torch.randn(8, 64, device="cuda"), []
{hook if when == "before" else ""}
kgen.softmax(x), seen.clear()
{hook if when == "after" else ""}
torch.testing.assert_close(kgen.softmax(x), x.softmax(-1))
print(seen)
"""
    assert python("-c", script).stdout == "['softmax_inner_one_tile_fp32']\n"


@pytest.mark.parametrize("mode", ["frozen", "tune"])
def test_cold_first_calls_from_many_threads(mode, tmp_path):
    script = """
import gc, threading, torch, kgen
from concurrent.futures import ThreadPoolExecutor
inputs = [torch.randn(rows, 1024, device="cuda") for rows in (32, 48, 64, 80, 40, 56, 72, 96)]
together = threading.Barrier(len(inputs))
def call(x):
    q = x.half().view(1, 2, -1, 64)
    return kgen.softmax(x), kgen.attention(q[:, :, :1], q, q)
with ThreadPoolExecutor(len(inputs)) as pool:
    first = list(pool.map(lambda x: (together.wait(), call(x))[1], inputs))
gc.collect()
for x, found in zip(inputs * 2, first + [call(x) for x in inputs]):
    q = x.half().view(1, 2, -1, 64)
    torch.testing.assert_close(found[0], x.softmax(-1))
    wanted = torch.nn.functional.scaled_dot_product_attention(q[:, :, :1], q, q)
    torch.testing.assert_close(found[1], wanted, rtol=2e-3, atol=2e-3)
print("right")
"""
    env = {"KGEN_MODE": mode, "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert python("-c", script, env=env, timeout=300).stdout == "right\n"


@pytest.mark.skipif(not HAS_HOPPER, reason="needs TMA")
@pytest.mark.parametrize("rows", [64, 1 << 16])
def test_a_tensor_map_given_its_address_later_is_the_one_encoded_with_it(rows):
    cuda, x = ctypes.CDLL("libcuda.so.1"), randn(rows, 64, dtype=torch.float16)
    memory = torch.zeros(3, 128, dtype=torch.uint8)  # which torch aligns to 64 bytes
    direct, replaced = (ctypes.c_void_p(row.data_ptr()) for row in memory[:2])
    wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    for place, tensor in (direct, x), (replaced, Buffer(x.shape, x.dtype)):
        layout = wide(64, rows), wide(128), narrow(64, 64), narrow(1, 1), 0, 3, 2, 0
        assert cuda.cuTensorMapEncodeTiled(place, 6, 2, ctypes.c_void_p(tensor.data_ptr()), *layout) == 0
    assert cuda.cuTensorMapReplaceAddress(replaced, ctypes.c_void_p(x.data_ptr())) == 0
    assert memory[0].tolist() == memory[1].tolist()


def test_the_built_in_kernels_are_launched_from_c():
    for operator in operators().values():
        candidate = tasks_to_check(operator)[0].candidates[0]
        kernels = [call for call in candidate.calls if not isinstance(call, TorchStep)]
        assert all(call.load().is_native for call in kernels), operator.name
