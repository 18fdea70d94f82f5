"""Each torch function that can be fused gives torch's values, dtypes and gradients."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import assert_same, every_schedule, with_gradients
from helpers import DEVICE, HAS_CLUSTERS, needs_gpu, python, randn

import kgen
from kgen.fusion.tracing.functions import FUNCTIONS

pytestmark = pytest.mark.usefixtures("deterministic")

ANYWHERE = """abs neg exp exp2 expm1 sigmoid tanh erf erfc sin cos atan sinh cosh asinh floor ceil trunc round sign frac
square isnan isinf isfinite isposinf isneginf logical_not relu nan_to_num"""
IN_0_TO_1 = "log log2 log10 log1p sqrt rsqrt reciprocal erfinv asin acos atanh tan logit"
ACTIVATIONS = """silu gelu mish relu6 leaky_relu elu celu selu softplus softsign tanhshrink hardshrink softshrink
hardtanh hardsigmoid hardswish logsigmoid"""
OF_TWO = """add sub mul div maximum minimum max min atan2 fmod remainder logaddexp eq ne lt le gt ge logical_and
logical_or logical_xor"""


def several(names, module=torch):
    """A few to a kernel, since each kernel costs a compile."""
    functions = [getattr(module, name) for name in names.split()]
    return [
        pytest.param(functions[start : start + 6], id=names.split()[start]) for start in range(0, len(functions), 6)
    ]


@pytest.mark.parametrize("functions", several(ANYWHERE) + several(ACTIVATIONS, F))
def test_functions_of_any_number(functions):
    fused = kgen.fuse(lambda *xs: tuple(function(x) for function, x in zip(functions, xs, strict=True)))
    assert_same(fused, *[randn(3, 50) * 3 for _ in functions])
    edges = torch.tensor([0, -0.0, 1e-20, 1e-3, 0.5, -0.5, 1.5, 2.5, 3, -3, 6, 25, -25, 80, math.nan], device=DEVICE)
    for own, function in zip(fused(*[edges] * len(functions)), functions, strict=True):
        atol = 1e-6 * (function in (F.gelu, F.tanhshrink))
        torch.testing.assert_close(own, function(edges), rtol=2e-5, atol=atol + 1e-37, equal_nan=True)


@pytest.mark.parametrize("functions", several(IN_0_TO_1))
def test_functions_of_a_probability(functions):
    fused = kgen.fuse(lambda *xs: tuple(function(x) for function, x in zip(functions, xs, strict=True)))
    assert_same(fused, *[randn(3, 50).sigmoid() for _ in functions])


@pytest.mark.parametrize("functions", several(OF_TWO))
def test_functions_of_two(functions):
    x, y = randn(3, 50), randn(3, 50)
    y[0, :5] = x[0, :5]
    assert_same(kgen.fuse(lambda x, y: tuple(function(x, y) for function in functions)), x, y)


def cosine(x, y):
    return (F.normalize(x, dim=-1) * F.normalize(y, dim=-1)).sum(-1)


def in_place(x, y):
    total = x + y
    total *= 2
    total.unsqueeze(0).clamp_(min=-1)
    return F.relu(total.sub_(y).masked_fill_(x > 1, 3), inplace=True)


def quantised(x, y):
    with torch.no_grad():
        scale = (x.float().abs().max(-1, keepdim=True).values / 127).clamp_(min=1e-5)
    steps = x / scale
    steps -= steps.detach().amax(-1, keepdim=True)
    return steps * y


def by_hand(x, y):
    top = x.max(dim=-1, keepdim=True).values
    values, indices = y.min(-1)
    return (x - top).exp() / (x - top).exp().sum(-1, keepdim=True), values, indices, x.argmax(-1)


FORMS = {
    "operators": lambda x, y: (
        1 - x / 3,
        2 / y,
        -x * y + 1,
        x % 0.7,
        x.detach() // 0.7,
        2**x,
        abs(x) ** 1.5,
        x.abs() ** y,
    ),
    "powers": lambda x, y: (x**2, x**3, x**0, x**1, (z := y.abs() + 0.5) ** -2, z**0.5, z**-0.5),
    "options": lambda x, y: (x.add(y, alpha=2), x.div(y, rounding_mode="trunc"), x.lerp(y, 0.3), x.addcmul(y, y)),
    "choices": lambda x, y: (x.where(y > 0, y), torch.where(~(x > y) | (x > 1), 1.0, x), x.clamp(y, y + 1)),
    "activations": lambda x, y: (F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.threshold(y, 0.1, 5)),
    "special": lambda x, y: (torch.xlogy(x, y.abs()), torch.special.entr(y.abs()), (y.abs() + 1.1).acosh()),
    "casts": lambda x, y: ((x * 3).half(), (x * y).bfloat16().float(), (x * 90).long(), (y * 9).to(torch.int8) * 50),
    "constants": lambda x, y: (torch.ones_like(x), torch.maximum(x, torch.tensor(0.5)), x * x.new_tensor(2) + 1e-40),
    "integers": lambda x, y: ((n := (x * 9).int()) // 4, n % 3, n / 2, n.amax(-1), n.sum(-1), (x > 0).sum(-1), n & 5),
    "sums": lambda x, y: (x.sum(-1), x.mean(1, keepdim=True), torch.sum(x * y, axis=1), torch.ones_like(x).sum(-1)),
    "extremes": lambda x, y: (x.round().amax(-1), (x * y).amin(-1), x.round().max(-1)[0], (y > 1).any(-1), x.all(1)),
    "moments": lambda x, y: (x.var(-1), x.std(-1, unbiased=False), *torch.var_mean(y, 1, correction=2)),
    "softmaxes": lambda x, y: (F.softmax(x, dim=-1), y.log_softmax(1), x.logsumexp(1), F.softmin(y, 1)),
    "norms": lambda x, y: (x.norm(dim=1), torch.norm(x, 1, 1), torch.linalg.vector_norm(y, math.inf, 1)),
    "layers": lambda x, y: (F.layer_norm(x, x.shape[-1:]), F.rms_norm(y, [50]), F.cosine_similarity(x, y)),
    "first dimension": lambda x, y: x.softmax(0) * y.mean(0),
    "all dimensions": lambda x, y: (x / x.abs().max(), F.mse_loss(x, y), F.smooth_l1_loss(x, y, reduction="sum")),
    "losses": lambda x, y: (
        F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="none").sum(-1),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
        F.cross_entropy(x, y.softmax(-1), reduction="none", label_smoothing=0.1),
    ),
    "views": lambda x, y: (x[:, None].mean(-1)[..., None] * y.view(-1, 1, x.shape[1])).squeeze(1).T.contiguous(),
    "expanded": lambda x, y: x.mean(1).reshape(-1, 1).expand_as(y).square().sum(1),
    "detached": lambda x, y: x + (y * x).round().detach(),
    "side by side": lambda x, y: (x.softmax(-1), y.softmax(-1)),
    "factories": lambda x, y: (x + torch.zeros((), device=x.device), x * torch.full(x.shape, 2.0, device=y.device)),
    "several extremes": lambda x, y: (*x.max(-1), y.to(torch.float32, copy=True).add_(1).min(1)[:1][0]),
    "quantised": quantised,
    "cancelled": lambda x, y: ((z := x.exp()) - z) / 3 / y,
    "cosine": cosine,
    "in place": in_place,
    "by hand": by_hand,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form(form):
    assert_same(kgen.fuse(FORMS[form]), randn(3, 50), randn(3, 50))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_intermediates_are_float32_and_a_cast_rounds(dtype):
    x = randn(4, 64, dtype=dtype)
    assert kgen.fuse(lambda x: (x + 256) - 256)(x).float().sub(x).abs().max() < 2**-15
    assert kgen.fuse(lambda x: (x + 256).to(x.dtype) - 256)(x).equal((x + 256) - 256)
    assert kgen.fuse(lambda x: x == 0.1)(torch.full_like(x, 0.1)).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (z := x.masked_fill(x > 0, -1e4)).masked_fill(z == -1e4, 0),
        lambda x: x.clamp(-0.3, 0.3).abs() >= 0.3,
        lambda x: x.float() * torch.tensor(3072**0.5, dtype=x.dtype),
        lambda x: (x.abs() * 1e5 + 1e5).nan_to_num() if x.dtype == torch.float16 else x,
        lambda x: torch.lerp(x.float() * 1e9, x.float(), 1.0),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_constants_in_half_types(function, dtype):
    assert kgen.fuse(function)(x := randn(4, 64, dtype=dtype)).equal(function(x))


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_masked_logits_do_not_cancel(fill):
    def function(x, y, mask):
        logp, logq = (scores.masked_fill(mask, fill).log_softmax(-1) for scores in (x, y))
        return (logp - logq).where(~mask, 0).sum(-1), (logq.exp() * (logq - logp)).sum(-1), (logp - logq).sum(-1)

    assert_same(kgen.fuse(function), randn(3, 40), randn(3, 40), randn(3, 40) > 1)


def test_a_scaled_maximum_cancels_exactly():
    def function(x, scale):
        scores = x * scale
        return scores.softmax(-1), scores - scores.amax(-1, keepdim=True) == 0

    x = randn(3, 40)
    x[0] = -1e30
    assert_same(kgen.fuse(function), x, 0.3)


def test_an_infinite_statistic_spoils_a_later_sum_as_in_torch():
    x = randn(2, 40)
    x[0, 0] = -math.inf
    assert kgen.fuse(lambda x, y: (x.norm(dim=1, keepdim=True) * y).sum(1))(x, randn(2, 40)).isnan().tolist() == [1, 0]


def test_a_loss_module_with_no_smoothing_takes_a_logit_of_minus_infinity():
    loss, x = torch.nn.CrossEntropyLoss(reduction="none"), randn(3, 8)
    x[:, 3] = -math.inf
    assert_same(kgen.fuse(loss), x, torch.tensor([0, -100, 5], device=DEVICE), function=loss)


def test_dtypes_are_promoted_as_in_torch():
    def function(half, single, scalar, count, flag):
        return half * scalar, half * single, count * 0.5, count + flag, flag + flag, half * count, flag * half

    args = randn(9).half(), randn(9), randn(1)[0], torch.arange(9, device=DEVICE).int(), randn(9) > 0
    for own, wanted in zip(kgen.fuse(function)(*args), function(*args), strict=True):
        torch.testing.assert_close(own, wanted)


@needs_gpu
def test_autocast_gives_torchs_dtypes():
    def function(x):
        return x.softmax(-1), x.sum(-1), x.mean(-1), x.exp(), x.tanh(), x**2, F.layer_norm(x, [8]), F.normalize(x)

    fused, x = kgen.fuse(function), randn(4, 8).bfloat16()
    for enabled in False, True:
        with torch.autocast("cuda", torch.bfloat16, enabled):
            assert [one.dtype for one in fused(x)] == [one.dtype for one in function(x)]


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 1), (1, 7), (2, 1, 7), (2, 3, 1), (3, 7), (1, 1, 1)])
def test_a_broadcast_input_and_its_gradient(shape):
    x, other = randn(2, 3, 7), randn(math.prod(shape)).view(shape)
    assert_same(kgen.fuse(lambda x, other: F.silu(x * other)), x, other)
    assert_same(kgen.fuse(lambda x, other: ((x * other).softmax(-1), other + 1)), x, other)


def test_an_outer_product():
    assert_same(kgen.fuse(lambda a, b: (a[:, None] - b).square().logsumexp(-1)), randn(5), randn(33))


def test_any_strides():
    fused, x = kgen.fuse(lambda a, b: F.silu(a) * b), randn(6, 5, 64)
    for a, b in x.chunk(2, -1), (x.transpose(0, 2), x.transpose(0, 2)), (x[:, :, 1::2], x[:1, :, :32].expand(6, 5, 32)):
        assert_same(fused, a, b)
        assert fused(a, b).stride() == (F.silu(a) * b).stride()


@needs_gpu
@pytest.mark.parametrize("shape, dim", [((200_001, 21), 1), ((131, 50257), 1), ((7, 150, 4200), 1)])
def test_every_config_of_inputs_large_enough_to_prefetch(shape, dim):
    fused = kgen.fuse(lambda x, keep: (x * keep).softmax(dim))
    x, keep = randn(*shape), randn(*shape) > -1
    for _, y in every_schedule(lambda: fused(x, keep), every_config=True):
        torch.testing.assert_close(y, fused.__wrapped__(x, keep), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_inputs(shape):
    assert_same(kgen.fuse(lambda x, w: ((x * w).softmax(-1), x.sum(-1), w.sum(-1))), randn(*shape), randn(shape[1]))


def focal_loss(logits, labels, gamma):
    loss = F.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-loss)) ** gamma * loss + 1e-4 * logits.logsumexp(-1) ** 2


def test_gather_takes_no_pass_of_its_own():
    fused, labels = kgen.fuse(focal_loss), torch.tensor([3, -100, 2999], device=DEVICE)
    assert_same(fused, logits := randn(3, 3000), labels, 2.0)
    assert "split_2" not in fused.source(logits, labels, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize("index", [8, -1])
def test_an_index_out_of_range_asserts(index):
    script = f"""
import torch, kgen
x = torch.zeros(2, 8, device="{DEVICE}")
print(kgen.fuse(lambda x, index: x.gather(1, index))(x, torch.tensor([[0], [{index}]], device=x.device)))
"""
    result = python("-c", script, check=False)
    assert result.returncode and "gather: an index is out of range" in result.stdout + result.stderr


def kl(student, teacher):
    logp, logq = (student / 2).log_softmax(-1), (teacher / 2).log_softmax(-1)
    return (logq.exp() * (logq - logp)).sum(-1)


@pytest.mark.parametrize(
    "function",
    [
        kl,
        lambda x, y: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
        lambda x, y: -(y * x.log_softmax(-1)).sum(-1),
        lambda x, y: ((x - x.mean(-1, keepdim=True)) ** 2).mean(-1),
    ],
)
def test_statistics_that_merge_take_one_pass_and_stay_accurate_far_from_zero(function):
    fused, x, y = kgen.fuse(function), randn(2, 9001) * 3 + 1000, randn(2, 9001).abs() * 3
    assert "split_2" not in fused.source(x, y)
    exact = function(x.double(), y.double())
    for _, found in every_schedule(lambda: fused(x, y)):
        torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("value", [0, -math.inf])
def test_a_row_of_one_value_is_shared_without_a_hang(value):
    def function(x):
        return (x - x.sum(-1, keepdim=True) + (x > 0).sum(-1, keepdim=True)).softmax(-1) + x.var(-1, keepdim=True)

    fused, x = kgen.fuse(function), torch.full((2, 16384), float(value), device=DEVICE)
    results = [*every_schedule(lambda: fused(x))]
    assert {"shared", "cluster" if HAS_CLUSTERS else "shared"} <= {ran[0] for ran, _ in results}
    for _, found in results:
        torch.testing.assert_close(found, function(x), equal_nan=True)


@pytest.mark.parametrize("length", [2051, 16411])
def test_long_rows_that_lie_off_the_grid_differently_in_each_tensor(length):
    def function(x, y):
        return (x * y).softmax(-1)

    fused, x, y = kgen.fuse(function), randn(2, 3, length)[:, :-1], randn(2, 2, length + 2)[..., 1:-1]
    for pair in (x, y), (y, x):
        wanted = with_gradients(function, *pair)
        for _, found in every_schedule(lambda pair=pair: with_gradients(fused, *pair)):
            torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("length", [16384, 16411])
def test_programs_that_will_not_wait_finish_unaided(length, monkeypatch):
    def function(x):
        return (x - x.amax(-1, keepdim=True)).square().softmax(-1)

    monkeypatch.setattr("kgen.fusion.variants.PATIENCE", 0)
    fused, x = kgen.fuse(function), randn(2, length) / 4
    found = {ran[0]: result for ran, result in every_schedule(lambda: fused(x))}
    torch.testing.assert_close(found["shared"], function(x), rtol=2e-5, atol=0)


def test_a_weights_gradient_is_summed_in_float32_and_repeats():
    fused, x = kgen.fuse(lambda x, w: x * w), torch.ones(3000, 8, dtype=torch.bfloat16, device=DEVICE)
    w = torch.ones_like(x[0], requires_grad=True)
    assert torch.autograd.grad(fused(x, w).sum(), w)[0].equal(torch.full_like(w, 3000))
    x = randn(300, 8)
    assert all(map(torch.equal, with_gradients(fused, x, x[0]), with_gradients(fused, x, x[0])))


def test_only_inputs_and_statistics_are_saved():
    x, saved = randn(4, 64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        kgen.fuse(lambda x: (x.tanh().exp() * 3).softmax(-1).square())(x)
    assert [tensor.shape for tensor in saved] == [(4, 64), (4,), (4,)] and saved[0] is x


def test_second_derivatives_and_unused_results():
    def function(x, w):
        return (x * w).softmax(-1), x.var(-1)

    def penalty(function, x, w):
        (dx,) = torch.autograd.grad(function(x, w)[0].square().sum(), x, create_graph=True)
        return dx.square()

    fused = kgen.fuse(function)
    assert_same(
        lambda *args: penalty(fused, *args), randn(3, 9), randn(9), function=lambda *args: penalty(function, *args)
    )


def test_every_entry_of_the_table_is_a_name_of_torchs():
    homes = torch, torch.Tensor, F, torch.special, torch.linalg, torch._C._nn, torch._C._linalg
    spellings = [lambda name: name, "__{}__".format]
    assert [
        name for name in FUNCTIONS if not any(hasattr(home, spell(name)) for home in homes for spell in spellings)
    ] == []


def test_without_kernels_cpu_tensors_get_the_graph_in_torch():
    with mock.patch("kgen.runtime.device.INTERPRETING", False):
        assert_same(kgen.fuse(kl), torch.randn(3, 9), torch.randn(3, 9))


def test_the_terms_of_a_sum_share_one_gradient():
    def function(a, b, wide):
        return (a + b + wide).softmax(-1)

    tensors = randn(3, 40, dtype=torch.float16), randn(3, 40, dtype=torch.float16), randn(3, 40)
    found, wanted = with_gradients(kgen.fuse(function), *tensors), with_gradients(function, *tensors)
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-3)
    assert found[1].data_ptr() == found[2].data_ptr()
    leaves = [one.requires_grad_() for one in tensors]
    kgen.fuse(function)(*leaves)[0, 0].backward()
    assert leaves[0].grad.data_ptr() != leaves[1].grad.data_ptr()
