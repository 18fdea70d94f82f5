import math
import re

import pytest
import torch
from attention_helpers import DTYPES
from built_ins import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD
from helpers import DEVICE, ON_GPU, forced, needs_gpu, python, randn, variants_here
from torch.nn import functional

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named
from kgen.bench.benchmark import judge_by_reference

# Logits, by the shapes that lie in memory and how they are viewed. Between them they reach every variant.
VIEWS = {
    "few classes": ((37, 21), lambda x: x),
    "peeled": ((3, 2051), lambda x: x),
    "a vocabulary": ((3, 24001), lambda x: x),
    "pixels": ((2, 21, 5, 8), lambda x: x),
    "pixels of many classes": ((1, 2100, 24), lambda x: x),
    "channels last": ((2, 5, 3, 19), lambda x: x.permute(0, 3, 1, 2)),
    "shifted tokens": ((2, 6, 40), lambda x: x[:, :-1].transpose(1, 2)),
    "shifted tokens of an odd vocabulary": ((2, 3, 2051), lambda x: x[:, :-1].transpose(1, 2)),
    "one row": ((33,), lambda x: x),
} | ({"pixels for lone warps": ((2, 37, 16411), lambda x: x)} if ON_GPU else {})


def labels_for(x, ignored=-100):
    """The first class and the last are among them, and some are ignored."""
    classes, shape = (x.size(1), x.shape[:1] + x.shape[2:]) if x.ndim > 1 else (len(x), ())
    flat = torch.randint(classes, [math.prod(shape)], device=DEVICE)
    flat[2::5], flat[0], flat[1:2] = ignored, 0, classes - 1
    return flat.view(shape)


def with_gradient(function, x, *args, dy=None, **options):
    loss = function(x := x.detach().requires_grad_(), *args, **options)
    return loss.detach(), torch.autograd.grad(loss, x, torch.full_like(loss, 3) if dy is None else dy.to(loss.dtype))[0]


def assert_near(found, exact, label=None):
    """One rounding of each value, and float32's error beside the largest."""
    slack = 1e-6 * float(exact.nan_to_num(0, 0, 0).abs().max()) + 1e-7 if exact.numel() else 0
    step = torch.finfo(found.dtype).eps / 2 + 4e-6
    torch.testing.assert_close(found.double(), exact, rtol=step, atol=slack, equal_nan=True, msg=label)


def check(x, target, weight=None, **options):
    found = with_gradient(kgen.cross_entropy, x, target, weight, **options)
    options.pop("dtype", None)
    wide = None if weight is None else weight.double()
    for actual, exact in zip(
        found, with_gradient(functional.cross_entropy, x.double(), target, wide, **options), strict=True
    ):
        assert_near(actual, exact)
    return found


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [torch.bfloat16], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_every_variant_of_both_passes(view, dtype):
    shape, viewed = VIEWS[view]
    target = labels_for(x := viewed(3 * randn(*shape, dtype=dtype)))
    weight, dy = randn(x.size(min(1, x.ndim - 1))).abs(), randn(*target.shape)
    losses, dx = with_gradient(functional.cross_entropy, x.double(), target, weight.double(), dy=dy, reduction="none")
    for candidate, (found, totals) in forced(CROSS_ENTROPY, x, target, weight, -100, "none", torch.float32):
        assert_near(found, losses, str(candidate.name))
        assert_near(totals, torch.stack([losses.sum(), losses.new_ones(())]), str(candidate.name))
    for candidate, found in forced(CROSS_ENTROPY_BACKWARD, x, target, weight, -100, dy, 2 * totals):
        assert_near(found, dx / 2, str(candidate.name))


@pytest.mark.parametrize(
    "view, is_weighted", [*((view, True) for view in VIEWS), ("a vocabulary", False), ("pixels", False)]
)
def test_every_variant_with_label_smoothing(view, is_weighted):
    shape, viewed = VIEWS[view]
    target = labels_for(x := viewed(3 * randn(*shape, dtype=torch.float32 if is_weighted else torch.bfloat16)))
    weights, dy = randn(x.size(min(1, x.ndim - 1))).abs() ** is_weighted, randn(*target.shape)
    weight, options = weights if is_weighted else None, {"reduction": "none", "label_smoothing": 0.3}
    losses, dx = with_gradient(functional.cross_entropy, x.double(), target, weights.double(), dy=dy, **options)
    for candidate, (found, totals) in forced(CROSS_ENTROPY, x, target, weight, -100, "none", torch.float32, 0.3):
        assert_near(found, losses, str(candidate.name))
        assert_near(totals, torch.stack([losses.sum(), losses.new_ones(()), weights.sum()]), str(candidate.name))
    for candidate, found in forced(CROSS_ENTROPY_BACKWARD, x, target, weight, -100, dy, totals, 0.3):
        assert_near(found, dx, str(candidate.name))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.1, 1])
def test_label_smoothing_is_torchs(smoothing, reduction):
    x, options = randn(3, 7, 5) + 3e4, {"reduction": reduction, "label_smoothing": smoothing}
    check(x, labels_for(x, 2), randn(7).abs(), ignore_index=2, **options)
    loss, dx = check(x, labels_for(x).fill_(-100), **options)
    assert not dx.any() and (loss.isnan() if reduction == "mean" else not loss.any())


def test_label_smoothing_does_not_overflow_float16():
    x = randn(3, 9000, dtype=torch.float16)
    assert check(x, labels_for(x), label_smoothing=0.1)[0] < 20


def test_the_views_reach_every_variant():
    for operator in operators_named(["cross_entropy"]):
        reached = set()
        for shape, viewed in VIEWS.values():
            target = labels_for(x := viewed(torch.empty(shape, device=DEVICE)))
            rest = ("mean", x.dtype) if operator is CROSS_ENTROPY else (target.float(), randn(2))
            reached |= {candidate.variant for candidate in operator.task((x, target, None, -100, *rest)).candidates}
        assert reached == variants_here(operator)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 0, 255])
def test_it_is_torchs_loss(ignored, reduction, dtype):
    x = randn(3, 7, 5, dtype=dtype)
    weight = randn(14, dtype=dtype).abs()[::2] if ignored else None
    loss, dx = check(x, labels_for(x, ignored), weight, ignore_index=ignored, reduction=reduction)
    assert loss.dtype == dx.dtype == dtype


def test_a_float32_loss_of_half_logits_and_labels_that_are_a_slice():
    x, tokens = randn(2, 5, 40, dtype=torch.bfloat16).transpose(1, 2), torch.randint(40, (2, 6), device=DEVICE)
    loss, dx = check(x, tokens[:, 1:], dtype=torch.float32)
    assert (loss.dtype, dx.dtype, dx.stride()) == (torch.float32, x.dtype, x.stride())
    check(x, tokens[:1, :1].expand(2, 5), reduction="none")


def test_large_logits_keep_a_small_loss_and_a_half_mean_outlasts_its_sum():
    x = randn(4, 9) + 3e4
    check(x, labels_for(x), reduction="none")
    x = torch.tensor([[0, 3e4]] * 4, device=DEVICE).half()
    assert kgen.cross_entropy(x, torch.zeros(4, dtype=torch.int64, device=DEVICE)) == 3e4


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_special_values_stay_in_their_rows(value):
    x, target = randn(5, 6), torch.tensor([0, 0, 0, -100, 0], device=DEVICE)
    x[0, 0] = x[1, 1] = x[2] = x[3] = value
    assert check(x, target, reduction="none")[1][4].isfinite().all()
    assert check(x, target, reduction="none", label_smoothing=0.1)[1][4].isfinite().all()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (2, 4, 0)])
def test_nothing_to_count_is_as_in_torch(shape, reduction):
    target = torch.full(shape[:1] + shape[2:], -100, device=DEVICE)
    loss, dx = check(randn(*shape), target, reduction=reduction)
    assert not dx.any() and (loss.isnan() if reduction == "mean" else not loss.any())


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_ignored_row_has_no_gradient_whatever_comes_to_it(create_graph):
    x = randn(3, 5).requires_grad_()
    roots = kgen.cross_entropy(x, labels_for(x), reduction="none").sqrt()
    (dx,) = torch.autograd.grad(roots.sum(), x, create_graph=create_graph)
    assert dx[:2].all() and not dx[2].any()


def test_the_inputs_are_left_alone_and_are_all_that_is_saved():
    x, saved = randn(6, 40).requires_grad_(), []
    before, target = x.detach().clone(), labels_for(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = kgen.cross_entropy(x, target)
    loss /= 4  # as in gradient accumulation
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(x, before) and torch.equal(first, second)
    assert [one.numel() for one in saved if one is not x and one is not target] == [2]


@pytest.mark.parametrize("label, reduction", [(5, "mean"), (-1, "none"), (2**32, "sum")])
@pytest.mark.slow
def test_a_label_that_is_no_class_is_an_error(label, reduction):
    """In a process of its own, since an assertion on a GPU ends its context."""
    script = f"""
import torch, kgen
torch.use_deterministic_algorithms(True)
x, target = torch.randn(3, 5, device="{DEVICE}"), torch.tensor([1, {label}, 2], device="{DEVICE}")
kgen.cross_entropy(x, target, reduction="{reduction}")
torch.get_device_module(x.device).synchronize()
"""
    result = python("-c", script, check=False)
    assert result.returncode and "a target is neither a class nor ignore_index" in result.stdout + result.stderr


@pytest.mark.slow
def test_cpu_tensors_go_to_torch():
    script = """
import torch, kgen
x, target, weight = torch.randn(4, 5, 3, requires_grad=True), torch.randint(-1, 5, (4, 3)), torch.rand(5)
losses = [loss(x, target, weight, ignore_index=-1) for loss in (kgen.cross_entropy, torch.nn.functional.cross_entropy)]
torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, x)) for loss in losses))
print("same")
"""
    assert python("-c", script, env={"TRITON_INTERPRET": None}).stdout == "same\n"


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"input": torch.zeros(2, 3).double()}, TypeError, "not torch.float64"),
        ({"input": torch.zeros(2, 0)}, ValueError, "1 class or more, not [2, 0]"),
        ({"input": torch.zeros(())}, ValueError, "input must be [classes] or"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor"),
        ({"target": torch.zeros(2, 3)}, TypeError, "class indices as torch.int64, not torch.float32"),
        ({"target": torch.zeros(3).long()}, ValueError, "target must be [2] for an input of [2, 3], not [3]"),
        ({"weight": torch.ones(2)}, ValueError, "each of the 3 classes"),
        ({"weight": torch.ones(3).long()}, TypeError, "weight must be float16"),
        ({"weight": torch.ones(3, requires_grad=True)}, ValueError, "no gradient for its weight"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
        ({"ignore_index": 2**62}, ValueError, "from -2^60 to 2^60"),
        ({"label_smoothing": -0.1}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of none, mean, sum"),
        ({"dtype": torch.float16}, TypeError, "dtype must be torch.float32 or the input's"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    given = {"input": torch.zeros(2, 3), "target": torch.zeros(2).long()} | changes
    with pytest.raises(error, match=re.escape(words)):
        kgen.cross_entropy(**{name: one.to(DEVICE) if torch.is_tensor(one) else one for name, one in given.items()})


def test_the_tuner_sees_one_wrong_row_behind_a_bfloat16_mean(monkeypatch):
    monkeypatch.setattr("kgen.ops.cross_entropy.op.ELEMENTS_AT_ONCE", 1000)
    x, target, *rest = args = Job(CROSS_ENTROPY, Workload((2, 5, 1000), torch.bfloat16)).task().random_arguments()
    assert set(target.unique().tolist()) == {-100, 0, 1, 2, 3, 4}
    (short := target.clone())[0, 0] = -100
    right, wrong = (
        judge_by_reference(CROSS_ENTROPY, *args)(CROSS_ENTROPY.reference(x, labels, *rest), 1).fault
        for labels in (target, short)
    )
    assert right is None and "error" in wrong


def test_the_tuner_sees_a_lost_end_of_a_long_gradient():
    args = Job(CROSS_ENTROPY_BACKWARD, Workload((2, 50257), torch.bfloat16)).task().random_arguments()
    dx = CROSS_ENTROPY_BACKWARD.reference(*args)
    assert CROSS_ENTROPY_BACKWARD.verify(args, [dx]) is None
    dx[:, -15:] = 0
    assert "error" in CROSS_ENTROPY_BACKWARD.verify(args, [dx])


@needs_gpu
@pytest.mark.parametrize("shape", [(17, 21, 500, 500), (16800, 128256)], ids=str)
def test_many_programs_and_offsets_past_32_bits(shape):
    target = labels_for(x := torch.randn(shape, device=DEVICE, dtype=torch.bfloat16))
    loss, dx = with_gradient(kgen.cross_entropy, x, target, reduction="sum", dtype=torch.float32)
    parts = zip(x.tensor_split(17), target.tensor_split(17), strict=True)
    assert_near(loss, sum(functional.cross_entropy(rows.double(), own, reduction="sum") for rows, own in parts))
    assert_near(dx[-2:], with_gradient(functional.cross_entropy, x[-2:].double(), target[-2:], reduction="sum")[1])
    assert torch.equal(loss, kgen.cross_entropy(x, target, reduction="sum", dtype=torch.float32))
