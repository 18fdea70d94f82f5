import math
import re

import pytest
import torch
from attention_helpers import DTYPES
from helpers import DEVICE, ON_GPU, forced, needs_gpu, python, randn, variants_here
from torch.nn import functional

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named
from kgen.bench.benchmark import judge_by_reference
from kgen.ops.linear_cross_entropy import variants
from kgen.ops.linear_cross_entropy.op import LinearCrossEntropy, LinearCrossEntropyBackward

FORWARD, BACKWARD = LinearCrossEntropy.operator, LinearCrossEntropyBackward.operator
EVERY_OPTION = {"label_smoothing": 0.2, "softcap": 4.0, "logit_scale": -0.7, "z_loss": 0.01}


@pytest.fixture
def untuned(monkeypatch):
    """On a GPU a contest compiles every candidate, and most tests need only one."""
    monkeypatch.setenv("KGEN_MODE", "frozen")


@pytest.fixture
def small_chunks(monkeypatch):
    """Three rows of 128 half logits."""
    monkeypatch.setattr(variants, "CHUNK_BYTES", 3 * 128 * 2)


pytestmark = pytest.mark.usefixtures("untuned")


def head(tokens, hidden, classes, dtype=torch.float32, *, bias=False, ignored=-100):
    """The leaves, and labels among which are the first class, the last and some that are ignored."""
    leaves = [randn(tokens, hidden, dtype=dtype), (2 * hidden**-0.5 * randn(classes, hidden)).to(dtype)]
    target = torch.randint(classes, [tokens], device=DEVICE)
    target[2::5], target[:1], target[1:2] = ignored, 0, classes - 1
    return leaves + [randn(classes, dtype=dtype)] * bias, target


def ours(x, matrix, bias=None, *, target, **options):
    return kgen.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options)


def in_torch(x, matrix, bias=None, *, target, weight=None, softcap=None, logit_scale=1, z_loss=0, **options):
    """As a transformers model has it: half logits, and a float32 loss."""
    logits = functional.linear(x, matrix, bias).reshape(-1, len(matrix))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    weight, labels = None if weight is None else weight.to(logits.dtype), target.flatten()
    reduction, is_kept = options.pop("reduction", "mean"), labels != options.get("ignore_index", -100)
    options.pop("dtype", None)
    losses = functional.cross_entropy(logits, labels, weight, reduction="none", **options)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(1).square().where(is_kept, 0)
    divisor = is_kept.sum() if weight is None else weight[labels[is_kept]].sum()
    return losses.view(target.shape) if reduction == "none" else losses.sum() / (divisor if reduction == "mean" else 1)


def with_gradients(function, leaves, dy=3.0, **options):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    loss = function(*leaves, **options)
    seed = torch.as_tensor(dy, device=DEVICE).to(loss.dtype).expand(loss.shape)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, seed)]


def assert_near(found, exact, dtype, label=""):
    """A few roundings in the dtype of the logits, beside the largest value."""
    for place, (actual, wanted) in enumerate(zip(found, exact, strict=True)):
        size = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        slack = size * (2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(
            actual.double(),
            wanted,
            rtol=0,
            atol=slack,
            equal_nan=True,
            msg=lambda text: f"{label} {place}: {text}",  # noqa: B023
        )


def check(leaves, target, **options):
    found = with_gradients(ours, leaves, target=target, **options)
    exact = with_gradients(in_torch, [leaf.double() for leaf in leaves], target=target, **options)
    assert_near(found, exact, leaves[0].dtype)
    return found


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize(
    "classes, dtype",
    [(128, torch.float32), (8300, torch.float16), (24001, torch.float32)]
    + [(50257, torch.bfloat16), (151936, torch.bfloat16)] * ON_GPU,
    ids=str,
)
def test_every_candidate_of_both_passes(classes, has_options, dtype, monkeypatch):
    """The operands are small integers over 8, so the logits are exact and each gradient of one is rounded once."""
    tokens = 300 if ON_GPU else 5
    monkeypatch.setattr(variants, "CHUNK_BYTES", (128 if ON_GPU else 3) * variants.padded(classes) * dtype.itemsize)
    leaves, target = head(tokens, 8, classes, dtype, bias=has_options)
    leaves[:2] = torch.eye(8, device=DEVICE).repeat(38, 1)[:tokens].to(dtype), (16 * leaves[1]).round() / 8
    options = EVERY_OPTION | {"weight": randn(classes).abs()} if has_options else {}
    given = [options.get(name) for name in ("softcap", "logit_scale")]
    rest = -100, options.get("label_smoothing", 0.0), *given, options.get("z_loss", 0.0), dtype
    tensors = *leaves[:2], target, leaves[2] if has_options else None, options.get("weight")
    wide, wants, dy = [leaf.double() for leaf in leaves], (True, True, has_options), randn(tokens).abs()

    def assert_rows_near(found, exact, label):
        """Each class's gradient by its own size, so that the labels' do not hide the others."""
        assert_near(found, exact, dtype if dtype.itemsize == 2 else torch.float16, label)  # the sums are long
        errors = (found[1].double() - exact[1]).abs().sum(1) / exact[1].abs().sum(1)
        assert errors.nanmedian() < max(1e-5, 2 * torch.finfo(dtype).eps), label

    loss, *exact = with_gradients(in_torch, wide, 1.0, target=target, reduction="sum", **options)
    for candidate, (found, unit, *sums) in forced(FORWARD, *tensors, "sum", *rest, *wants):
        assert_near([found], [loss], torch.float32, candidate.name)
        assert_rows_near([unit * one[: len(leaf)] for one, leaf in zip(sums, leaves)], exact, candidate.name)  # noqa: B905
    losses, *exact = with_gradients(in_torch, wide, 64 * dy, target=target, reduction="none", **options)
    for candidate, (found, _) in forced(FORWARD, *tensors, "none", *rest, False, False, False):
        assert_near([found], [losses], torch.float32, candidate.name)
    for candidate, found in forced(BACKWARD, *tensors, "none", *rest, *wants, 64 * dy, None, None, None, None):
        assert_rows_near(found, exact, candidate.name)


def test_the_workloads_reach_every_variant_with_few_candidates():
    reached = set()
    for shape in (8192, 64, 8000), (8192, 64, 16000), (8192, 2048, 128256), (8192, 64, 1 << 20):
        candidates = (
            Job(FORWARD, Workload(shape, torch.float32 if shape[2] == 8000 else torch.bfloat16)).task().candidates
        )
        assert len(candidates) <= 8
        reached |= {candidate.variant for candidate in candidates}
    assert reached >= variants_here(FORWARD) - {"one_tile_half_chunks"}


@pytest.mark.parametrize(
    "tokens, classes, rows",
    [(8192, 128256, 2048), (6000, 151936, 1536), (8192, 50304, 4096), (5, 128256, 5), (9, 1 << 26, 3), (2, 1 << 29, 1)],
)
def test_chunks_are_few_and_even(tokens, classes, rows):
    assert variants.chunk_rows(tokens, 2 * classes, 512 << 20) == rows


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 0])
def test_it_is_torchs_loss(ignored, reduction, dtype, small_chunks):
    leaves, target = head(8, 24, 70, dtype, bias=not ignored, ignored=ignored)
    options = {} if ignored else {"weight": randn(140, dtype=dtype).abs()[::2], "label_smoothing": 0.1}
    found = check(leaves, target, ignore_index=ignored, reduction=reduction, **options)
    assert {one.dtype for one in found} == {dtype}


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="needs torch 2.13")
def test_it_takes_what_torchs_own_function_takes():
    (x, matrix, bias), target = head(6, 8, 20, bias=True)
    options = {"linear_bias": bias, "weight": randn(20).abs(), "ignore_index": None, "label_smoothing": 0.3}
    for args in (x, matrix, target), (x[0], matrix, target[0]):
        torch.testing.assert_close(*(one.linear_cross_entropy(*args, **options) for one in (kgen, functional)))


@pytest.mark.parametrize("name", EVERY_OPTION)
@pytest.mark.parametrize("classes", [2, 64, 100])
def test_each_option_alone(name, classes):
    check(*head(4, 8, classes), **{name: EVERY_OPTION[name]})


def test_a_gradient_for_each_token(small_chunks):
    leaves, target = head(8, 16, 70)
    check([leaves[0].view(2, 4, 16), leaves[1]], target.view(2, 4), reduction="none", dy=randn(4, 2).T)


def test_any_strides():
    (x, matrix, bias), target = head(12, 16, 70, torch.bfloat16, bias=True)
    shifted = [x.view(2, 6, 16)[:, :-1], matrix.T.contiguous().T, bias[:1].expand(70)]
    assert check(shifted, target.view(2, 6)[:, 1:], dtype=torch.float32)[0].dtype == torch.float32
    check([x[1::2, 1::2], matrix[:, 1:9], bias], target[1::2])
    check([x[:1].expand(5, 16), matrix], target[1:2].expand(5))


@pytest.mark.parametrize("trained", range(3))
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nothing_is_made_for_what_is_frozen(trained, reduction):
    (leaves, target), saved = head(5, 8, 70, bias=True), []
    exact = with_gradients(in_torch, [one.double() for one in leaves], 1.0, target=target, reduction=reduction)
    leaves[trained].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = ours(*leaves, target=target, reduction=reduction)
    made = [one.numel() for one in saved if not any(one is given for given in (*leaves, target))]
    assert made == [1, *[(5 * 8, 128 * 8, 128)[trained]] * (reduction == "mean")]
    assert_near(torch.autograd.grad(loss.sum(), leaves[trained]), [exact[1 + trained]], torch.float32)


def test_no_grad_makes_no_gradients(monkeypatch):
    (x, matrix), target = head(5, 8, 70)
    monkeypatch.setattr("kgen.ops.linear_cross_entropy.products._product", None)
    with torch.no_grad():
        loss = kgen.linear_cross_entropy(x.requires_grad_(), matrix.requires_grad_(), target)
        assert_near([loss], [in_torch(x.double(), matrix.double(), target=target)], torch.float32)


def test_the_bits_repeat_and_a_backward_pass_changes_nothing():
    leaves, target = head(5, 8, 70)
    leaves, results = [leaf.requires_grad_() for leaf in leaves], []
    for _ in range(3):  # the third is replayed
        loss = ours(*leaves, target=target)
        loss /= 4  # as in gradient accumulation
        results += [(loss, *torch.autograd.grad(loss, leaves, retain_graph=True)) for _ in range(2)]
    assert all(all(map(torch.equal, one, results[0])) for one in results)


def test_a_second_derivative():
    def penalty(function):
        def squares(*leaves, **options):
            gradients = torch.autograd.grad(function(*leaves, **options), leaves, create_graph=True)
            return sum(one.square().sum() for one in gradients)

        return squares

    leaves, target = head(5, 8, 20, bias=True)
    exact = with_gradients(penalty(in_torch), [one.double() for one in leaves], target=target, **EVERY_OPTION)
    assert_near(with_gradients(penalty(ours), leaves, target=target, **EVERY_OPTION), exact, torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_float32_leaves_their_float32_sums(input_dtype, reduction, small_chunks):
    leaves, target = head(8, 16, 70, bias=True)
    leaves[0] = leaves[0].to(input_dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = with_gradients(ours, leaves, 1.0, target=target, reduction=reduction)
    lowered = [leaf.bfloat16() for leaf in leaves]
    plain = with_gradients(ours, lowered, 1.0, target=target, reduction=reduction, dtype=torch.float32)
    assert [one.dtype for one in found] == [torch.float32, *(leaf.dtype for leaf in leaves)]
    assert_near(found, [one.double() for one in plain], torch.bfloat16)
    assert not torch.equal(found[2], found[2].bfloat16().float())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("size, loss_scale", [(1e-7, 2.0**30), (1, 2.0**16), (1e5, 2.0**-10)])
def test_float16_gradients_neither_underflow_nor_overflow(size, loss_scale, reduction):
    """Under a GradScaler, whatever the size of the classes' weights. Most probabilities are subnormal in float16."""
    (x, matrix), target = head(4, 8, 16000)
    x, matrix, options = x.half().float(), matrix.half().float(), {"weight": size * (1 + randn(16000).abs())}
    options |= {"target": target, "reduction": reduction, "dy": loss_scale}
    with torch.autocast(DEVICE, torch.float16):
        found = with_gradients(ours, [x, matrix], **options)
    exact = with_gradients(in_torch, [x.double(), matrix.double()], **options)
    assert_near(found, exact, torch.float16)
    errors = (found[2] - exact[2]).abs().sum(1) / exact[2].abs().sum(1)
    assert errors.quantile(0.99) < 0.01


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_special_values_stay_in_their_tokens(value):
    (x, matrix), target = head(5, 8, 70)
    x[0, 0], dy = value, torch.tensor([1, value, value, 1, 1], device=DEVICE)
    losses, dx, _ = with_gradients(ours, [x, matrix], dy, target=target, reduction="none")
    exact = with_gradients(in_torch, [x[3:].double(), matrix.double()], 1.0, target=target[3:], reduction="none")
    assert_near([losses[3:], dx[3:]], exact[:2], torch.float32)
    assert losses[0].isnan() and not dx[:2].isfinite().any() and not dx[2].any()


def test_a_bias_of_minus_infinity_bars_a_class():
    leaves, target = head(5, 8, 70, bias=True)
    leaves[2][1:69], target[3:] = -math.inf, 0
    assert all(one.isfinite().all() for one in check(leaves, target))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [3, 0])
def test_nothing_to_count_is_as_in_torch(tokens, reduction):
    leaves, target = head(tokens, 8, 20, bias=True)
    loss, *gradients = with_gradients(ours, leaves, target=target.fill_(-100), reduction=reduction, **EVERY_OPTION)
    assert not any(map(torch.any, gradients)) and (loss.isnan() if reduction == "mean" else not loss.any())


def test_a_layer_with_no_inputs_has_its_bias_for_logits():
    check([randn(3, 0), randn(9, 0), randn(9)], torch.tensor([0, 8, -100], device=DEVICE))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(dynamic, reduction):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in 6, 10:
        (x, *rest), target = head(tokens, 8, 70, bias=True)
        options = {"target": target.view(2, -1), "reduction": reduction, "softcap": 3.0}
        torch.testing.assert_close(
            *(with_gradients(one, [x.view(2, -1, 8), *rest], **options) for one in (compiled, ours))
        )


def test_a_program_exported_without_gradients_can_be_differentiated():
    class Head(torch.nn.Module):
        def forward(self, x, matrix, target):
            return kgen.linear_cross_entropy(x, matrix, target)

    leaves, target = head(6, 8, 70)
    program = torch.export.export(Head(), (*leaves, target)).module()
    found = with_gradients(lambda *leaves: program(*leaves, target), leaves)
    torch.testing.assert_close(found, with_gradients(ours, leaves, target=target))


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"autocast": True}], ids=str)
def test_tuning_a_workload_serves_both_passes_in_strict_mode(options, monkeypatch):
    monkeypatch.setenv("KGEN_MODE", "tune")
    for operator in operators_named(["linear_cross_entropy"]):
        Job(operator, Workload((8, 16, 70), torch.bfloat16, options=options)).tune()
    monkeypatch.setenv("KGEN_MODE", "strict")
    kgen.modes.forget_guesses()
    leaves, target = head(5, 16, 100, torch.float32 if "autocast" in options else torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled="autocast" in options):
        with_gradients(ours, leaves, target=target, reduction=options.get("reduction", "sum"))


@pytest.mark.parametrize("operator", [FORWARD, BACKWARD], ids=lambda operator: operator.name)
def test_a_long_call_is_tuned_on_a_shorter_one(operator):
    options = {"reduction": "none"} if operator is BACKWARD else {}
    task = Job(operator, Workload((65536, 4096, 128256), torch.bfloat16, options=options)).task()
    assert task.stand_in().args[0].shape == (8192, 2048)


def test_the_tuner_sees_a_lost_token_and_a_lost_softmax(monkeypatch):
    monkeypatch.setattr("kgen.ops.linear_cross_entropy.references.ELEMENTS_AT_ONCE", 5000)
    call = LinearCrossEntropy(*Job(FORWARD, Workload((40, 16, 1000), torch.bfloat16)).task().random_arguments())
    judge, (loss, unit, dx, dweight, _) = judge_by_reference(FORWARD, *call), call.reference()
    assert judge((loss, unit, dx, dweight), 1).fault is None
    labels_only = dweight * torch.isin(torch.arange(len(dweight), device=DEVICE), call.target)[:, None]
    for wrong in (dx.index_fill(0, call.target.new_tensor([38]), 0), dweight), (dx, labels_only):
        assert "error" in judge((loss, unit, *wrong), 1).fault


@pytest.mark.parametrize("label", [70, -1, 2**32])
@pytest.mark.slow
def test_a_label_that_is_no_class_is_an_error(label):
    """In a process of its own, since an assertion on a GPU ends its context."""
    script = f"""
import torch, kgen
x, matrix = (torch.randn(rows, 8, device="{DEVICE}") for rows in (3, 70))
kgen.linear_cross_entropy(x, matrix, torch.tensor([1, {label}, 2], device="{DEVICE}"))
torch.get_device_module(x.device).synchronize()
"""
    result = python("-c", script, check=False)
    assert result.returncode and "a target is neither a class nor ignore_index" in result.stdout + result.stderr


def test_cpu_tensors_go_to_torch(monkeypatch):
    for module in "runtime.device", "ops.linear_cross_entropy.op":
        monkeypatch.setattr(f"kgen.{module}.INTERPRETING", False)
    leaves, target = head(6, 8, 20, bias=True)
    leaves, target = [leaf.cpu().requires_grad_() for leaf in leaves], target.cpu()
    losses = [function(*leaves, target=target, **EVERY_OPTION) for function in (ours, in_torch)]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, leaves)) for loss in losses))


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"input": torch.zeros(2, 4).double(), "linear_weight": torch.zeros(3, 4).double()}, TypeError, "float64"),
        ({"input": torch.zeros(())}, ValueError, "input must be [..., hidden] and target [...]"),
        ({"input": torch.zeros(2, 5)}, ValueError, "linear_weight must be [classes, hidden] = [classes, 5]"),
        ({"linear_weight": torch.zeros(3, 2, 4)}, ValueError, "linear_weight must be [classes, hidden], not [3, 2, 4]"),
        ({"linear_weight": torch.zeros(0, 4)}, ValueError, "from 1 to 2^30 classes"),
        ({"linear_weight": torch.zeros(3, 4).half()}, TypeError, "linear_weight must be torch.float32 as the input"),
        ({"linear_bias": torch.zeros(4)}, ValueError, "linear_bias must be [classes] = [3]"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor"),
        ({"target": torch.zeros(2, 3)}, TypeError, "class indices as torch.int64, not torch.float32"),
        ({"target": torch.zeros(3).long()}, ValueError, "not [2, 4] and [3]"),
        ({"weight": torch.ones(2)}, ValueError, "weight must be [classes] = [3]"),
        ({"weight": torch.ones(3).long()}, TypeError, "not torch.int64"),
        ({"weight": torch.ones(3, requires_grad=True)}, ValueError, "no gradient for its weight"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of none, mean, sum"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"logit_scale": math.inf}, ValueError, "logit_scale must be finite"),
        ({"z_loss": -1}, ValueError, "z_loss must be 0 or more"),
        ({"dtype": torch.float16}, TypeError, "dtype must be torch.float32 or the input's"),
        ({"options": None}, TypeError, "'options'"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    given = {"input": torch.zeros(2, 4), "linear_weight": torch.zeros(3, 4), "target": torch.zeros(2).long()} | changes
    with pytest.raises(error, match=re.escape(words)):
        kgen.linear_cross_entropy(
            **{name: one.to(DEVICE) if torch.is_tensor(one) else one for name, one in given.items()}
        )


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("classes", [50257, 128256])
def test_a_tuned_vocabulary_has_at_most_twice_torchs_error(classes, dtype, monkeypatch):
    monkeypatch.setenv("KGEN_MODE", "tune")
    monkeypatch.setattr(variants, "CHUNK_BYTES", 64 << 20)
    leaves, target = head(700, 256, classes, dtype)
    options = {"target": target, "dy": 1024.0, "dtype": torch.float32}
    exact = with_gradients(in_torch, [leaf.double() for leaf in leaves], **options)
    found, native = (with_gradients(function, leaves, **options) for function in (ours, in_torch))
    assert_near(found[:1], [native[0].double()], torch.float32)
    for actual, theirs, wanted in zip(found[1:], native[1:], exact[1:], strict=True):
        assert (actual - wanted).abs().sum() <= 2 * (theirs - wanted).abs().sum()
    assert all(map(torch.equal, found, with_gradients(ours, leaves, **options)))


@needs_gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_both_passes_on_a_side_stream_and_in_a_graph_without_waiting(reduction):
    leaves, target = head(300, 64, 24001, torch.bfloat16, bias=True)
    options, graph, stream = {"target": target, "reduction": reduction}, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    options["dy"] = torch.ones((), device=DEVICE)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(ours, leaves, **options)
    with torch.cuda.graph(graph, stream=stream):
        found = with_gradients(ours, leaves, **options)
    leaves[0].normal_(), target.random_(24001)
    graph.replay()
    torch.testing.assert_close(found, with_gradients(ours, leaves, **options))


@needs_gpu
def test_it_holds_one_chunk_and_the_float32_sums():
    leaves, target = head(20000, 256, 128256, torch.bfloat16)
    with_gradients(ours, leaves, target=target)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(ours, leaves, target=target)
    assert torch.cuda.max_memory_allocated() - before < (520 << 20) + sum(4 * leaf.numel() for leaf in leaves)


@needs_gpu
@pytest.mark.slow
def test_an_input_of_more_than_2_to_the_31_elements():
    (x, matrix), target = head(1025, 2048, 64, torch.bfloat16)
    options = {"reduction": "sum", "dtype": torch.float32}
    once = with_gradients(ours, [x, matrix], target=target, **options)
    loss, dx, dweight = with_gradients(ours, [x.repeat(1024, 1), matrix], target=target.repeat(1024), **options)
    assert_near([loss / 1024, dx[-1025:], dweight / 1024], [one.double() for one in once], torch.bfloat16)
