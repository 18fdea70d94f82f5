import math
import re

import pytest
import torch
from attention_helpers import DTYPES, assert_close, rounding_step
from built_ins import RMS_NORM, RMS_NORM_BACKWARD
from helpers import DEVICE, ON_GPU, assert_accurate, forced, needs_gpu, python, randn
from torch.nn import functional

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named

EPS = 1e-5
# Inputs, by the shapes that lie in memory and how they are viewed. Between them they reach every variant.
VIEWS = {
    "short rows": ((37, 24), lambda x: x),
    "ragged rows": ((7, 1031), lambda x: x),
    "long rows": ((2, 16411), lambda x: x),
    "transposed": ((45, 35), lambda x: x.T),
    "transposed long": ((1100, 20), lambda x: x.T),
    "stepped": ((3, 5, 66), lambda x: x[:, ::2, ::2]),
    "shifted": ((5, 64), lambda x: x.flatten()[1:257].view(4, 64)),
    "expanded": ((1, 40), lambda x: x.expand(6, 40)),
}


def by_torch(x, weight, residual=None, shape=None):
    total = x if residual is None else x + residual
    y = functional.rms_norm(total, shape or x.shape[-1:], weight, EPS)
    return (y,) if residual is None else (y, total)


def with_gradients(function, tensors, incoming):
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    outputs = function(*leaves)
    incoming = [gradient.to(output.dtype) for gradient, output in zip(incoming, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf is not None], incoming)]


def exactly(tensors, incoming, **options):
    wide = [None if tensor is None else tensor.double() for tensor in tensors]
    return with_gradients(lambda *leaves: by_torch(*leaves, **options), wide, incoming)


def check(x, weight, residual=None, shape=None, **options):
    def ours(x, weight, residual):
        result = kgen.rms_norm(x, shape or x.shape[-1], weight, EPS, residual=residual, **options)
        return (result,) if residual is None else result

    incoming = [randn(*x.shape, dtype=x.dtype) for _ in range(1 + (residual is not None))]
    before = [gradient.clone() for gradient in incoming]
    found = with_gradients(ours, (x, weight, residual), incoming)
    for place, (actual, exact) in enumerate(
        zip(found, exactly((x, weight, residual), incoming, shape=shape), strict=True)
    ):
        assert_close(actual.detach(), exact.detach(), f"result {place}", 1.5 * rounding_step(x.dtype))
    assert found[0].dtype == x.dtype and all(map(torch.equal, incoming, before))
    return found


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.bfloat16], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_every_variant_of_both_passes(view, dtype):
    shape, viewed = VIEWS[view]
    x, residual, dy, dtotal = (viewed(randn(*shape, dtype=dtype)) for _ in range(4))
    weight = randn(2 * x.shape[-1], dtype=dtype)[:: 2 if view == "stepped" else 1][: x.shape[-1]]
    total = x + residual
    y, dx, dweight = (tensor.detach() for tensor in exactly((total, weight, None), [dy]))
    for candidate, outputs in forced(RMS_NORM, x, x.shape[-1:], weight, EPS, residual, False):
        assert torch.equal(outputs[1], total), candidate.name
        assert_close(outputs[0], y, str(candidate.name))
    for candidate, outputs in forced(RMS_NORM_BACKWARD, total, x.shape[-1:], weight, EPS, dtotal, False, dy, True):
        assert_close(outputs[0], dx + dtotal, f"dx of {candidate.name}")
        assert_close(outputs[1], dweight, f"dweight of {candidate.name}")


def test_the_views_reach_every_variant():
    for operator in operators_named(["rms_norm"]):
        reached = set()
        for shape, viewed in VIEWS.values():
            x = viewed(torch.empty(shape, device=DEVICE))
            args = (x, x.shape[-1:], None, EPS, None, False, x, False)[: 6 if operator is RMS_NORM else 8]
            reached |= {candidate.variant for candidate in operator.task(args).candidates}
        assert reached == {variant.name for variant in operator.variants}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_of_every_input(dtype, deterministic):
    check(randn(2, 5, 48, dtype=dtype), randn(48, dtype=dtype), randn(2, 5, 48, dtype=dtype))
    check(randn(48, dtype=dtype), None)


def test_several_normalised_dimensions(deterministic):
    check(randn(3, 6, 5, 4).permute(0, 3, 1, 2), randn(5, 6, 4).permute(2, 1, 0), shape=(4, 6, 5))


def test_a_float32_weight_and_residual_keep_their_dtype_and_not_the_results(deterministic):
    found = check(randn(5, 48, dtype=torch.bfloat16), randn(48), randn(5, 48))
    assert [tensor.dtype for tensor in found] == [torch.bfloat16, torch.float32] * 2 + [torch.float32]


def test_float16_near_its_limit_does_not_overflow(deterministic):
    x = (60_000 + 1000 * randn(3, 64)).half()
    assert_accurate(kgen.rms_norm(x, 64), lambda x: functional.rms_norm(x.double(), [64]).to(x.dtype), x, dim=-1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_default_eps_is_torchs(dtype, deterministic):
    x = randn(3, 64, dtype=dtype) * 3e-4
    assert_close(kgen.rms_norm(x, [64]), functional.rms_norm(x, [64]).double())


def test_round_before_weight_is_llamas_bit_for_bit(deterministic):
    """The root is 3, which leaves no value near a tie, so only the order of the roundings is left to differ."""
    x = torch.tensor([[3.0, 1.0, 1.0, 2.0, 1.0, 2.0, 2.0, 2.0]], device=DEVICE).repeat(1, 32).bfloat16()
    weight, eps = randn(256, dtype=torch.bfloat16), 5.5
    normalised = x.double() / 3
    rounded = kgen.rms_norm(x, 256, weight, eps, round_before_weight=True)
    assert torch.equal(rounded, normalised.bfloat16() * weight)
    assert not torch.equal(rounded, kgen.rms_norm(x, 256, weight, eps))
    check(randn(5, 48, dtype=torch.float16), randn(48), round_before_weight=True)


def test_nan_and_zero_stay_in_their_rows(deterministic):
    x, weight = randn(3, 24), randn(24).requires_grad_()
    x[0], x[1, 5] = 0, math.nan
    assert_close(kgen.rms_norm(x[::2], 24), functional.rms_norm(x[::2].double(), [24], eps=2**-23))
    assert kgen.rms_norm(x, 24).isnan().all(-1).tolist() == [False, True, False]
    (dweight,) = torch.autograd.grad(kgen.rms_norm(randn(3, 24), 24, weight, 0.0).sum(), weight)
    assert dweight.isfinite().all(), "the tile's fourth row is padding"


def test_only_the_sum_is_used(deterministic):
    x, residual = (randn(2, 8).requires_grad_() for _ in range(2))
    kgen.rms_norm(x, 8, residual=residual)[1].sum().backward()
    assert x.grad.eq(1).all() and residual.grad.eq(1).all()


@pytest.mark.parametrize("shape", [(0, 10), (10, 0)], ids=str)
def test_empty_inputs(shape):
    x, weight = randn(*shape).requires_grad_(), randn(shape[1]).requires_grad_()
    kgen.rms_norm(x, shape[1], weight).sum().backward()
    assert x.grad.shape == shape and weight.grad.tolist() == [0] * shape[1]


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"normalized_shape": (4,)}, ValueError, "last sizes of the input's [4, 8], not [4]"),
        ({"normalized_shape": ()}, ValueError, "last sizes of the input's [4, 8], not []"),
        ({"normalized_shape": 8.0}, TypeError, "normalized_shape must be an integer or several, not 8.0"),
        ({"weight": torch.ones(1, 8)}, ValueError, "weight must have the normalized_shape, [8], not [1, 8]"),
        ({"weight": torch.ones(8).long()}, TypeError, "weight must be float16, bfloat16 or float32"),
        ({"residual": torch.ones(8)}, ValueError, "residual must have the input's shape, [4, 8], not [8]"),
        ({"residual": torch.ones(4, 8).half()}, TypeError, "residual must be float32 or the input's"),
        ({"input": torch.ones(4, 8).double()}, TypeError, "rms_norm takes float16, bfloat16 or float32"),
        ({"eps": -1}, ValueError, "eps must be 0 or more"),
        ({"round_before_weight": 1}, TypeError, "round_before_weight must be True or False"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    given = {"input": torch.ones(4, 8), "normalized_shape": 8} | arguments
    with pytest.raises(error, match=re.escape(message)):
        kgen.rms_norm(**{name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in given.items()})


def test_the_tuner_checks_the_weights_gradient_of_an_input_too_large_to_check_whole(monkeypatch):
    monkeypatch.setattr("kgen.rows.corners.ELEMENTS_IN_A_CORNER", 64)
    task = Job(RMS_NORM_BACKWARD, Workload((9, 32), torch.bfloat16)).task()
    testbed = task.testbed(seed=0)
    run = testbed.runner(task.candidates[0])
    assert testbed.fault(run) is None
    assert "weight's gradient" in testbed.fault(lambda: (run(), testbed._outputs[1].mul_(0.9)))


def test_the_three_operators_leave_cpu_tensors_to_torch():
    script = """
import torch, kgen
x = torch.tensor([[3.0, -4.0], [0.0, 7.0]])
print(kgen.rms_norm(x, 2, eps=0.5 * 7)[0].tolist(), kgen.quantize_float8(x)[1].item(), kgen.sample(x, 1, 1).tolist())
"""
    assert python("-c", script, env={"TRITON_INTERPRET": None}).stdout == "[0.75, -1.0] 64.0 [0, 1]\n"


@needs_gpu
def test_more_than_2_to_the_31_elements(deterministic):
    x, weight = torch.empty(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda").normal_(), randn(4096)
    dy = x.new_zeros(1, 1).expand_as(x).clone()
    dy[-2:].normal_()
    y, dx, dweight = with_gradients(lambda x, weight: [kgen.rms_norm(x, 4096, weight, EPS)], (x, weight), [dy])
    for actual, exact in zip((y[-2:], dx[-2:], dweight), exactly((x[-2:], weight, None), [dy[-2:]]), strict=True):
        assert_close(actual.detach(), exact.detach())


@needs_gpu
@pytest.mark.parametrize("shape", [(3001, 4096), (70_001, 96), (700, 5120), (300, 20_000)], ids=str)
def test_many_rows_for_each_program_repeat_bit_for_bit(shape):
    x, dy, weight = randn(*shape, dtype=torch.bfloat16), randn(*shape, dtype=torch.bfloat16), randn(shape[1])
    _, dx, dweight = exactly((x, weight, None), [dy])
    runs = [list(forced(RMS_NORM_BACKWARD, x, shape[1:], weight, EPS, None, False, dy, True)) for _ in range(2)]
    for (candidate, first), (_, second) in zip(*runs, strict=True):
        assert all(map(torch.equal, first, second)), candidate.name
        assert_close(first[0], dx)
        assert_close(first[1], dweight)


@needs_gpu
def test_a_graph_replays_both_passes(contests):
    tensors, incoming = [randn(300, 512), randn(512), randn(300, 512)], [randn(300, 512), randn(300, 512)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = with_gradients(lambda x, w, r: kgen.rms_norm(x, 512, w, EPS, residual=r), tensors, incoming)
    tensors[0].normal_()
    graph.replay()
    for actual, exact in zip(found, exactly(tensors, incoming), strict=True):
        assert_close(actual.detach(), exact.detach())
    assert not contests
