"""The public functions, as a user calls them."""

import numpy
import pytest
import torch
from helpers import DEVICE, FLOATS, ON_GPU, assert_accurate, python, randn
from torch.fx.experimental.proxy_tensor import make_fx

import kgen
from kgen.autotune import Buffer
from kgen.autotune.operators.registry import operator_named
from kgen.autotune.operators.task import OperatorTask
from kgen.autotune.tuner.contest import hold_contest

NAMES = ["softmax", "log_softmax", "logsumexp"]
each_function = pytest.mark.parametrize("name", NAMES)


def gradient(function, x, dy, *args):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, *args), x, dy)[0]


def check_both_ways(name, x, dim):
    ours, theirs = getattr(kgen, name), getattr(torch, name)
    y, along = ours(x, dim), dim if x.ndim else None
    assert_accurate(y, theirs, x, dim, dim=None if name == "logsumexp" else along)
    if name != "logsumexp":
        assert y.stride() == theirs(x, dim).stride()
    dy = torch.randn_like(y)
    before = dy.clone()
    dx = gradient(ours, x, dy, dim)
    # These gradients are differences, of terms that carry the forward pass's rounding.
    terms = (
        {"softmax": lambda: 4 * y * dy.abs().max(), "log_softmax": lambda: dy.abs() * 4}.get(name)
        if y.numel()
        else None
    )
    assert_accurate(dx, lambda x, dy: gradient(theirs, x, dy, dim), x, dy, dim=along, rounding_of=terms and terms())
    assert torch.equal(dy, before)


@each_function
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_tuned_call_matches_torch(name, dtype):
    check_both_ways(name, randn(3, 40, dtype=dtype), -1)


VIEWS = {
    "transposed": lambda: randn(32, 32).T,
    "step": lambda: randn(12, 40)[::2, ::3],
    "expanded": lambda: randn(1, 24).expand(6, 24),
    "one_element_in": lambda: randn(8 * 32 + 1)[1:].view(8, 32),
    "row_slice": lambda: randn(6, 64)[:, :40],
    "channels_last": lambda: randn(2, 8, 3, 8).contiguous(memory_format=torch.channels_last),
    "short_run": lambda: randn(40, 16, 3),
    "five_unmergeable": lambda: randn(2, 3, 2, 2, 5).permute(4, 2, 0, 3, 1),
    "negated": lambda: torch.complex(randn(4, 9), randn(4, 9)).conj().imag,
}


@each_function
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dim", [0, 1])
def test_views(name, view, dim, deterministic):
    check_both_ways(name, VIEWS[view](), dim)


@each_function
@pytest.mark.parametrize(
    "shape, dim", [((10, 0), 0), ((10, 0), 1), ((0, 10), 0), ((0, 10), 1), ((), 0), ((), -1), ((1,), 0)]
)
def test_empty_and_scalar(name, shape, dim):
    check_both_ways(name, randn(*shape), dim)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    "source, dtype",
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.float64),
        (torch.int64, torch.float32),
    ],
    ids=str,
)
def test_dtype_converts_the_input_first(name, source, dtype, deterministic):
    x = (randn(3, 40) * 3).to(source)
    ours, theirs = getattr(kgen, name), getattr(torch, name)
    y = ours(x, -1, dtype)
    assert_accurate(y, theirs, x.to(dtype), -1, dim=-1)
    if source.is_floating_point:
        dy = torch.randn_like(y)
        dx, expected = gradient(ours, x, dy, -1, dtype), gradient(theirs, x, dy, -1, dtype)
        assert dx.dtype == source
        assert (dx - expected).norm() <= 8 * max(torch.finfo(source).eps, torch.finfo(dtype).eps) * expected.norm()


def test_half_to_float32_is_read_as_half():
    explanation = kgen.explain(kgen.softmax, randn(3, 40, dtype=torch.float16), dtype=torch.float32)
    assert (explanation.dtype, explanation.layout) == ("fp16", "inner, out:fp32")


@pytest.mark.parametrize("dim", [(0, 2), (1, 2), [0, 1, 2], (-1, 0)], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_logsumexp_over_several_dimensions(dim, keepdim, deterministic):
    x = randn(3, 5, 16)
    y = kgen.logsumexp(x, dim, keepdim)
    assert_accurate(y, torch.logsumexp, x, dim, keepdim)
    dy = torch.randn_like(y)
    dx = gradient(kgen.logsumexp, x, dy, dim, keepdim)
    assert_accurate(dx, lambda x, dy: gradient(torch.logsumexp, x, dy, dim, keepdim), x, dy, dim=tuple(dim))


def test_logsumexp_of_integers_is_float():
    x = torch.arange(12, device=DEVICE).view(3, 4)
    assert_accurate(kgen.logsumexp(x, 1), torch.logsumexp, x.float(), 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_static_cache_attention_scores(dtype):
    x, keep = (
        randn(2, 3, 2, 40, dtype=dtype) * 4,
        torch.arange(40, device=DEVICE) < torch.tensor([7, 40], device=DEVICE).view(2, 1, 1, 1),
    )
    x.masked_fill_(~keep, torch.nan)  # a cache's unwritten tail
    y = kgen.softmax(x, scale=0.1, mask=keep)
    exact = (x.double() * 0.1).masked_fill(~keep, -torch.inf).softmax(-1)
    torch.testing.assert_close(y, exact.to(dtype), rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_a_mask_of_the_lowest_value_does_not_overflow():
    x, mask = randn(2, 16, dtype=torch.float16), torch.full((16,), torch.finfo(torch.float32).min, device=DEVICE)
    assert torch.equal(kgen.softmax(x, mask=mask), torch.full_like(x, 1 / 16))


@pytest.mark.parametrize("scale", [0.0, -2.0, 3])
def test_gradients_of_input_and_mask(scale, deterministic):
    x, mask = randn(2, 3, 10).double().requires_grad_(), randn(3, 10).double().requires_grad_()
    dy = torch.randn_like(x)
    ours = torch.autograd.grad(kgen.softmax(x, 1, scale=scale, mask=mask), (x, mask), dy)
    theirs = torch.autograd.grad(torch.softmax(x * scale + mask, 1), (x, mask), dy)
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-14)


@each_function
def test_second_derivative(name, deterministic):
    x = randn(2, 6).double().requires_grad_()

    def penalty_gradient(function):
        (dx,) = torch.autograd.grad(function(x, 1).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    torch.testing.assert_close(
        penalty_gradient(getattr(kgen, name)), penalty_gradient(getattr(torch, name)), rtol=1e-9, atol=1e-13
    )


@pytest.mark.parametrize("n", [1, 2, 115, 128, 142])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["softmax.backward", "log_softmax.backward"])
def test_a_constant_incoming_gradient_rejects_no_candidate(name, n, dtype):
    y, dy = randn(1, n, dtype=dtype), randn(1, 1, dtype=dtype).expand(1, n)
    trials = hold_contest(operator_named(name).task((y, dy, -1, dtype)))
    assert {trial.status for trial in trials} <= {"won", "lost", "dropped"}


def test_the_gradient_of_a_sum_is_zero():
    x = randn(1, 128).requires_grad_()
    kgen.softmax(x).sum().backward()
    assert x.grad.abs().max() < 1e-7


def test_a_scale_that_overflows_gives_nan_as_in_torch():
    assert kgen.softmax(randn(2, 9), scale=1e39).isnan().all()


@pytest.mark.parametrize("dim", [numpy.int64(1), torch.tensor(1)], ids=["numpy", "tensor"])
def test_any_integer_is_a_dim(dim):
    x = randn(3, 40)
    assert torch.equal(kgen.softmax(x, dim), kgen.softmax(x, 1))
    assert torch.equal(kgen.logsumexp(x, (dim,)), kgen.logsumexp(x, 1))


@pytest.mark.parametrize("create_graph", [False, True])
def test_logsumexp_gradient_beside_infinity(create_graph):
    x = torch.tensor([1, torch.inf, 2], device=DEVICE, requires_grad=True)
    (dx,) = torch.autograd.grad(kgen.logsumexp(x, 0), x, create_graph=create_graph)
    assert dx.nan_to_num(7).tolist() == [0, 7, 0]


@pytest.mark.filterwarnings("ignore")
def test_jit_tracing_is_refused_and_not_left_empty():
    kgen.softmax(x := randn(3, 40))
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(lambda x: kgen.softmax(x), x)


def test_make_fx_records_the_op():
    kgen.softmax(x := randn(3, 40))
    assert_accurate(make_fx(lambda x: kgen.softmax(x))(x)(x * 2), torch.softmax, x * 2, -1, dim=-1)


def test_the_reference_of_logsumexp_does_not_overflow_on_a_long_float16_row():
    x = torch.zeros(70_000, dtype=torch.float16, device=DEVICE)
    assert operator_named("logsumexp").reference(x, 0, False).item() == pytest.approx(11.156, abs=0.004)


def test_a_slice_is_tuned_without_its_gaps():
    last_tokens = Buffer((8, 128256), torch.bfloat16, strides=(4096 * 128256, 1))
    task = OperatorTask(operator_named("softmax"), (last_tokens, -1), torch.device(DEVICE))
    assert task.stand_in().args[0].strides == (128256 + 128, 1)
    x = randn(2, 3, 50, 40)[:, :, -1]
    assert_accurate(kgen.softmax(x), torch.softmax, x, -1, dim=-1)


def test_forward_mode_is_refused_and_not_dropped():
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="softmax has no forward-mode derivative"),
    ):
        kgen.softmax(torch.autograd.forward_ad.make_dual(randn(3, 40), randn(3, 40)))


def test_inference_mode_and_parameters():
    weight = torch.nn.Parameter(randn(3, 40))
    with torch.inference_mode():
        assert_accurate(kgen.softmax(weight), torch.softmax, weight, -1, dim=-1)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda x: kgen.softmax(x, 2), IndexError, "dim 2 is out of range"),
        (lambda x: kgen.softmax(x, 1.0), TypeError, "dim must be an integer"),
        (lambda x: kgen.softmax(x, True), TypeError, "dim must be an integer"),
        (lambda x: kgen.softmax(x, None), TypeError, "dim must be an integer"),
        (lambda x: kgen.softmax(x.long()), TypeError, "torch.int64"),
        (lambda x: kgen.softmax(x, 1, torch.int32), TypeError, "torch.int32"),
        (lambda x: kgen.softmax(x, 1, "fp16"), TypeError, "dtype must be a torch.dtype"),
        (lambda x: kgen.softmax([1.0]), TypeError, "input must be a tensor, not list"),
        (lambda x: kgen.softmax(x.to_sparse()), TypeError, "dense"),
        (lambda x: kgen.softmax(x, scale=x), TypeError, "scale must be a number"),
        (lambda x: kgen.softmax(x, mask=x[:, :3]), ValueError, r"\[3, 3\] does not broadcast"),
        (lambda x: kgen.softmax(x, mask=x.long()), TypeError, "mask must be boolean"),
        (lambda x: kgen.softmax(x, mask=x.to("meta")), ValueError, "meta"),
        (lambda x: kgen.logsumexp(x, (0, -2)), ValueError, "different dimensions"),
        (lambda x: kgen.explain(torch.softmax, x, 1), TypeError, "one of kgen's functions"),
        (lambda x: kgen.logsumexp(x, 0, 1), TypeError, "keepdim"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    x = randn(3, 40)
    kgen.softmax(x, 1)  # an equal value of another type must not ride on a remembered launch
    with pytest.raises(error, match=words):
        call(x)


def test_cpu_tensors_go_to_torch_without_the_interpreter(cache_file):
    script = """
import torch, kgen
x = torch.randn(4, 9, requires_grad=True)
assert torch.equal(kgen.softmax(x, 0), torch.softmax(x, 0)) and kgen.softmax(x).grad_fn.name() == "SoftmaxBackward0"
assert torch.equal(kgen.logsumexp(x, 0), torch.logsumexp(x, 0))
print(kgen.explain("softmax", x))
"""
    assert "cpu tensors go to torch" in python("-c", script, env={"TRITON_INTERPRET": None}).stdout
    assert not cache_file.exists()


def test_explain_before_and_after_tuning(contests):
    x = randn(2, 700, dtype=torch.float64)
    before = kgen.explain("log_softmax", x, dim=-1)
    assert (before.status, before.record_id, contests) == ("untuned", None, [])
    kgen.log_softmax(x)
    after = kgen.explain(kgen.log_softmax, x)
    assert (after.status, after.variant, after.record_id) == ("tuned", "inner_one_tile", 1)
    assert after.config["TILE"] == 1024
    assert ("interpreter" in str(after)) != ON_GPU


def test_the_deterministic_flag_rules_out_timing(contests, deterministic, cache_file):
    x = randn(2, 1500)
    assert torch.equal(kgen.softmax(x), kgen.softmax(x))
    assert (kgen.explain("softmax", x).status, contests, cache_file.exists()) == ("deterministic", [], False)
