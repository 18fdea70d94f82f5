import itertools
import math
import re
from unittest import mock

import pytest
import torch
from attention_helpers import DTYPES
from built_ins import QUANTIZE_FLOAT8
from helpers import DEVICE, ON_GPU, ROOT, forced, needs_gpu, python, randn, variants_here

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.runtime import device

E4M3, E5M2 = FORMATS = torch.float8_e4m3fn, torch.float8_e5m2
# With their dims. Between them they reach every variant.
SHAPES = [((7, 197), 1), ((2, 16411), 1), ((150, 24), 0), ((1100, 24), 0), ((3, 5471), None)]
SHAPES += [((2048, 4096), 1), ((2048, 4096), None), ((40_000, 32), 0), ((8192, 4096), 0)] * ON_GPU


def by_torchao(x, dtype=E4M3, dim=None, power_of_2=False):
    amax = x.abs().max() if dim is None else x.abs().amax(dim, keepdim=True)
    scale = (torch.finfo(dtype).max / amax.double().clamp(min=1e-12)).float()
    if power_of_2:
        scale = torch.exp2(torch.floor(torch.log2(scale)))
    return (x.float() * scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype), scale


def assert_same(found, wanted, name=""):
    """Bit for bit, but for which NaN."""
    for actual, exact in zip(found, wanted, strict=True):
        assert (actual.shape, actual.dtype) == (exact.shape, exact.dtype), name
        is_nan, bits = exact.float().isnan(), torch.uint8 if exact.element_size() == 1 else torch.int32
        assert torch.equal(actual.float().isnan(), is_nan), name
        assert torch.equal(actual.view(bits)[~is_nan], exact.view(bits)[~is_nan]), name


def check_every_candidate(x, dtype=E4M3, dim=None, power_of_2=False):
    for candidate, outputs in forced(QUANTIZE_FLOAT8, x, dtype, dim, power_of_2):
        assert_same(outputs, by_torchao(x, dtype, dim, power_of_2), candidate.name)


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape, dim", SHAPES, ids=str)
def test_every_variant_with_a_zero_row_and_with_one_nan(shape, dim, dtype):
    x = randn(*shape, dtype=dtype)
    x.select(0 if dim else 1, 0).zero_()
    for format in FORMATS if ON_GPU else [E4M3]:
        check_every_candidate(x, format, dim)
        spoilt = x.clone()
        spoilt[-1, -2] = -math.nan
        check_every_candidate(spoilt, format, dim, power_of_2=format == E5M2)


def test_the_shapes_reach_every_variant_that_a_dense_tensor_can():
    workloads = [
        Workload(shape, torch.bfloat16, dim or 0, options={"tensorwise": dim is None}) for shape, dim in SHAPES
    ]
    reached = {one.variant for workload in workloads for one in Job(QUANTIZE_FLOAT8, workload).task().candidates}
    assert reached == variants_here(QUANTIZE_FLOAT8)


def test_rows_along_memory_take_one_launch_and_columns_two_at_most():
    for rows, columns, dim in itertools.product([1, 2, 33, 40_000, 2**21], [2, 32, 512, 2**20 + 1], [0, 1]):
        candidates = Job(QUANTIZE_FLOAT8, Workload((rows, columns), torch.bfloat16, dim)).task().candidates
        launches = {len(one.calls) + ("shared" in one.variant) for one in candidates}  # its slots are zeroed first
        assert launches == {1} if dim == 1 else launches <= {1, 2}


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_tie_and_its_neighbours_round_to_nearest_even(format, deterministic):
    values = torch.arange(128, dtype=torch.uint8, device=DEVICE).view(format).float()
    values = values[values.isfinite()]
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    q, scale = kgen.quantize_float8(torch.cat([x, -x]), format)
    assert scale == 1
    assert_same([q], [torch.cat([x, -x]).to(format)])


@pytest.mark.parametrize("power_of_2", [False, True])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_scales_over_the_whole_range_and_beside_each_power_of_two(format, power_of_2, deterministic):
    exact = torch.finfo(format).max * 2.0 ** torch.arange(-58, 110, 1 if ON_GPU else 7, device=DEVICE)
    steps = torch.tensor([-1, 0, 1, 2, 5, 20, 60], device=DEVICE, dtype=torch.int32)
    near = (exact.view(torch.int32)[:, None] + steps).view(torch.float32).flatten()
    special = torch.tensor([0, 1e-40, 1e-12, 1.0000001e-12, 3.4e38, math.inf], device=DEVICE)
    peaks = torch.cat([near, special, (20 * randn(100_000 if ON_GPU else 100)).clamp(-80, 80).exp()])
    x = peaks[:, None] * torch.tensor([1, -0.3], device=DEVICE)
    assert_same(kgen.quantize_float8(x, format, 1, power_of_2), by_torchao(x, format, 1, power_of_2))


def test_zeros_give_zeros_and_a_finite_scale(deterministic):
    q, scale = kgen.quantize_float8(torch.zeros(3, 5, device=DEVICE))
    assert not q.float().any() and scale.shape == () and scale == torch.tensor(448e12)


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_views(dim, deterministic):
    x = randn(6, 10, 12, dtype=torch.float16)
    for dense in x[0].T, x.permute(2, 0, 1), x[0, 0, :, None], x[0, :1].T, x[0, 0, 0]:
        found = kgen.quantize_float8(dense, dim=dim)
        assert_same(found, by_torchao(dense, dim=dim))
        assert found[0].stride() == dense.stride()
    for view in x[:, ::3, 1::2], x.flatten()[1:65].view(8, 8), x[0, :1].expand(5, 12):
        assert_same(kgen.quantize_float8(view, dim=dim), by_torchao(view, dim=dim))


def test_empty_inputs_have_the_scale_of_zeros():
    q, scale = kgen.quantize_float8(randn(3, 0), dim=1)
    assert q.shape == (3, 0) and q.dtype == E4M3 and scale.eq(448e12).tolist() == [[True]] * 3
    assert kgen.quantize_float8(randn(0, 3), dim=1)[1].shape == (0, 1)


def test_the_results_have_no_gradient(deterministic):
    assert not any(result.requires_grad for result in kgen.quantize_float8(randn(4).requires_grad_()))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"dtype": torch.float8_e4m3fnuz}, TypeError, "dtype must be torch.float8_e4m3fn or torch.float8_e5m2"),
        ({"dtype": "e4m3"}, TypeError, "dtype must be torch.float8_e4m3fn or torch.float8_e5m2"),
        ({"dim": 2}, IndexError, "dim 2 is out of range"),
        ({"dim": (0, 1)}, TypeError, "dim must be an integer"),
        ({"power_of_2": "yes"}, TypeError, "power_of_2 must be True or False"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        kgen.quantize_float8(randn(2, 3), **arguments)


def test_an_older_gpu_is_named():
    with (
        mock.patch.object(device, "identify", lambda _: device.Gpu("NVIDIA A100", "8.0")),
        pytest.raises(ValueError, match=r"needs compute capability 8\.9 or later, and NVIDIA A100 has 8\.0"),
    ):
        kgen.quantize_float8(randn(2, 3, 7))


def test_the_tuner_refuses_one_wrong_bit():
    task = Job(QUANTIZE_FLOAT8, Workload((5, 32), torch.bfloat16)).task()
    testbed = task.testbed(seed=0)
    run, (q, scale) = testbed.runner(task.candidates[0]), testbed._outputs
    assert testbed.fault(run) is None
    assert "values differ" in testbed.fault(lambda: (run(), q.view(torch.uint8)[2, 7].bitwise_xor_(1)))
    assert "scale differs" in testbed.fault(lambda: (run(), scale.view(torch.int32)[2].bitwise_xor_(1)))


@pytest.mark.skipif(not ON_GPU and torch.__version__ < "2.13", reason="its CPU matmul has no row-wise scales")
def test_the_example():
    lines = python(ROOT / "examples/float8_matmul.py", env={"TRITON_INTERPRET": None}).stdout.splitlines()
    assert len(lines) == 2 and all(0.02 < float(line.split()[-1]) < 0.05 for line in lines)


@needs_gpu
@pytest.mark.parametrize(
    "shape, dim, most", [((2048, 4096), 1, 1), ((2, 2**20), 1, 1), ((4096, 512), 0, 2), ((2048, 4096), None, 2)]
)
def test_a_trace_shows_no_launch_for_the_scale(shape, dim, most):
    x = randn(*shape, dtype=torch.bfloat16)
    kgen.quantize_float8(x, dim=dim)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        kgen.quantize_float8(x, dim=dim)
        torch.cuda.synchronize()
    names = [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert 1 <= len(names) <= most and names[-1].startswith("quantize_float8_"), names


@needs_gpu
@pytest.mark.parametrize("dim", [None, 1])
def test_more_than_2_to_the_31_elements(dim, deterministic):
    x = torch.ones(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda")
    x[-2:].normal_()
    q, scale = kgen.quantize_float8(x, dim=dim)
    assert_same((q[-3:], scale if dim is None else scale[-3:]), by_torchao(x[-3:], dim=dim))


@needs_gpu
def test_a_graph_replays_with_new_values(contests):
    x = randn(300, 512, dtype=torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        whole, by_rows = kgen.quantize_float8(x), kgen.quantize_float8(x, dim=1)
    for spread in 9, 0.1:
        x.normal_(std=spread)
        graph.replay()
        assert_same([*whole, *by_rows], [*by_torchao(x), *by_torchao(x, dim=1)])
    assert not contests
