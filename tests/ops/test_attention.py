"""kgen.attention as users call it."""

import math

import pytest
import torch
from attention_helpers import assert_close, check, expected, only, qkv, with_gradients
from built_ins import ATTENTION, ATTENTION_BACKWARD
from helpers import DEVICE, ON_GPU, python, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import kgen
from kgen.autotune import Buffer, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.operator import Operator
from kgen.ops.attention import checking
from kgen.ops.attention.options import Options


@pytest.fixture
def untuned():
    with only("online"):
        yield


def half(*shape):
    return randn(*shape, dtype=torch.float16)


@pytest.mark.slow
def test_a_tuned_call_takes_sdpas_positional_arguments(contests):
    q, k, v = qkv(7, 9, 8, heads=4, kv_heads=2)
    args = None, 0.0, True, 0.5, True
    exact = sdpa(q.double(), k.double(), v.double(), *args[:3], scale=0.5, enable_gqa=True)
    assert_close(kgen.attention(q, k, v, *args), exact)
    check(q, k, v, is_causal=True, scale=0.5, enable_gqa=True)
    assert [bucket.operator for bucket in contests] == ["attention", "attention.backward"]
    assert kgen.explain(kgen.attention, q, k, v, is_causal=True, enable_gqa=True).status == "tuned"


@pytest.mark.parametrize(
    "query, key, value, mask, enable_gqa",
    [
        ((5, 8), (6, 8), (6, 3), (6,), False),
        ((2, 5, 8), (6, 8), (1, 6, 8), (2, 1, 6), False),
        ((4, 5, 8), (2, 6, 8), (2, 6, 8), (4, 5, 6), True),
        ((2, 3, 5, 8), (2, 1, 6, 8), (6, 8), (3, 1, 6), False),
        ((1, 1, 5, 8), (2, 3, 6, 8), (2, 1, 6, 8), (5, 6), False),
        ((1, 6, 5, 8), (1, 2, 6, 8), (1, 3, 6, 8), (5, 6), True),
        ((2, 3, 2, 5, 8), (2, 1, 2, 6, 8), (3, 1, 6, 8), (3, 1, 1, 6), False),
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(untuned, query, key, value, mask, enable_gqa):
    check(half(*query), half(*key), half(*value), half(*mask), enable_gqa=enable_gqa, through_lse=True)


STRIDINGS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "one element in": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "padded rows": lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3],
    "expanded rows": lambda x: x[..., :1, :].expand(x.shape),
}


@pytest.mark.parametrize("striding", STRIDINGS)
def test_any_strides_give_what_a_contiguous_copy_gives(untuned, striding):
    def attend(*tensors):
        return kgen.attention(*tensors, return_lse=True)

    *tensors, dout = map(STRIDINGS[striding], (*qkv(32, 32, 32, heads=2), half(32, 32), half(1, 2, 32, 32)))
    before = dout.clone()
    strided = with_gradients(attend, tensors, dout)
    dense = with_gradients(attend, [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors], before)
    for actual, wanted in zip(strided, dense, strict=True):
        torch.testing.assert_close(actual, wanted, rtol=2**-9, atol=2**-14)
    assert torch.equal(dout, before)


@pytest.mark.parametrize(
    "batch, heads, queries, keys, size, value_size",
    [(0, 2, 3, 4, 8, 8), (1, 0, 3, 4, 8, 8), (1, 2, 0, 4, 8, 8), (1, 2, 3, 0, 8, 8), (1, 1, 3, 4, 8, 0)],
)
def test_empty_dimensions(batch, heads, queries, keys, size, value_size):
    shapes = (queries, size), (keys, size), (keys, value_size)
    leaves = [half(batch, heads, *shape).requires_grad_() for shape in shapes]
    out, lse = kgen.attention(*leaves, return_lse=True)
    assert out.shape == (batch, heads, queries, value_size) and not out.any()
    assert (lse == -math.inf).all() if not keys else lse.isfinite().all()
    out.sum().backward()
    assert all(leaf.grad.shape == leaf.shape and not leaf.grad.any() for leaf in leaves)


@pytest.mark.parametrize("size, value_size", [(1, 256), (255, 3)])
def test_extreme_head_sizes(untuned, size, value_size):
    check(*qkv(18, 35, size, value_size=value_size))


@pytest.mark.parametrize("make, align", [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")])
def test_torchs_causal_biases(untuned, make, align):
    q, k, v = qkv(6, 9)
    assert torch.equal(kgen.attention(q, k, v, make(6, 9)), check(q, k, v, is_causal=True, causal_align=align)[0])
    with pytest.raises(ValueError, match=r"attn_mask is for lengths \(6, 8\)"):
        kgen.attention(q, k, v, make(6, 8))


@pytest.mark.parametrize(
    "options", [{"scale": 1e-50}, {"scale": torch.tensor(0.0)}, {"scale": 0, "window": (2**70, None)}]
)
def test_odd_numbers_are_tuned_and_give_the_mean(options):
    q, k, v = qkv(1, 5, 96)
    assert_close(kgen.attention(q, k, v, **options), v.double().mean(-2, keepdim=True))


def test_a_long_cache_is_checked_one_key_head_at_a_time():
    task = Job(ATTENTION, Workload((32, 32, 8, 1, 4096, 128), torch.bfloat16)).task()
    args, outputs = (
        [torch.empty(value.shape, device="meta") if isinstance(value, Buffer) else value for value in values]
        for values in (task.args, task.problem.outputs)
    )
    assert [cut.key.shape for cut, _ in ATTENTION.sample(args, outputs)] == [(1, 1, 4096, 128)] * 2


def test_nan_stays_in_its_row(untuned):
    q, k, v = qkv(5, 9)
    q[0, 0, 2, 0] = math.nan
    assert kgen.attention(q, k, v).isnan().all(-1).flatten().tolist() == [False, False, True, False, False]


def test_the_sum_of_the_output_or_of_the_lse_alone_can_be_differentiated(untuned):
    tensors = qkv(5, 9)
    for place in 0, 1:
        ours, theirs = tensors[0].clone().requires_grad_(), tensors[0].double().requires_grad_()
        kgen.attention(ours, *tensors[1:], return_lse=True)[place].sum().backward()
        expected(theirs, *(tensor.double() for tensor in tensors[1:]))[place].sum().backward()
        assert_close(ours.grad, theirs.grad, eps=2**-9)


def test_kv_lengths_index_the_first_dimension_of_three(untuned):
    check(half(3, 2, 8), half(3, 9, 8), half(3, 9, 8), kv_lengths=torch.tensor([9, -1, 4], device=DEVICE).int())


def test_dropout_follows_torchs_generator(untuned):
    q, k, v = qkv(16, 16)
    torch.manual_seed(1)
    first, second = kgen.attention(q, k, v, dropout_p=0.5), kgen.attention(q, k, v, dropout_p=0.5)
    torch.manual_seed(1)
    kgen.explain(kgen.attention, q, k, v, dropout_p=0.5)
    assert torch.equal(first, kgen.attention(q, k, v, dropout_p=0.5)) and not torch.equal(first, second)
    assert not kgen.attention(q, k, v, dropout_p=1).any()


def test_dropout_is_tuned_and_survives_checkpointing():
    def gradient(call):
        torch.manual_seed(2)
        return torch.autograd.grad(call(q, k, v, None, 0.4).square().sum(), q)[0]

    q, k, v = qkv(16, 16)
    q.requires_grad_()
    direct = gradient(kgen.attention)
    assert torch.equal(direct, gradient(lambda *args: checkpoint(kgen.attention, *args, use_reentrant=False)))


def test_dropped_weights_are_uncorrelated():
    """On the reference's draws, which the tuner holds the kernels to."""
    zeros, one_hot = torch.zeros(2, 4, 256, 1, device=DEVICE), torch.eye(256, device=DEVICE).expand(2, 4, 256, 256)
    seeds = torch.tensor([7, 8, 7 + 2**32], device=DEVICE)
    draws = [ATTENTION.reference(zeros, zeros, one_hot, None, None, seed, Options(dropout_p=0.5))[0] for seed in seeds]
    signs = (torch.stack(draws) > 0).double() * 2 - 1
    along_one = [signs * signs.roll(1, dim) for dim in range(5)]
    corners_of_a_square = along_one[3] * along_one[3].roll(1, 4)
    for product in signs, *along_one, corners_of_a_square:
        assert product.mean().abs() < 4 * math.sqrt(2 / signs.numel())


def test_autocast_lowers_the_inputs(untuned):
    q, k, v = qkv(5, 9, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = kgen.attention(q, k.half(), v, randn(5, 9))
    assert out.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor"),
        ({"key": half(2, 4, 6, 9)}, ValueError, r"head size.*key \[2, 4, 6, 9\]"),
        ({"value": half(2, 4, 7, 8)}, ValueError, r"same length.*value \[2, 4, 7, 8\]"),
        ({"key": half(3, 4, 6, 8)}, ValueError, r"do not broadcast.*key \[3, 4, 6, 8\]"),
        ({"key": half(2, 2, 6, 8)}, ValueError, "enable_gqa is False"),
        ({"key": half(2, 3, 6, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"query": half(8)}, ValueError, r"query is \[8\]"),
        ({"key": randn(2, 4, 6, 8)}, TypeError, "float16, torch.float32 and torch.float16"),
        (dict.fromkeys(["query", "key", "value"], half(2, 8).double()), TypeError, "not torch.float64"),
        ({"value": half(2, 4, 6, 513)}, ValueError, "up to 512 in fp16, and the value's is 513"),
        ({"value": torch.empty(2, 4, 6, 8, device="meta").half()}, ValueError, "meta"),
        ({"attn_mask": half(6, 5)}, ValueError, r"attn_mask of shape \[6, 5\].*\[2, 4, 5, 6\]"),
        ({"attn_mask": half(5, 6).long()}, TypeError, "attn_mask must be.*int64"),
        ({"attn_mask": half(5, 6).to_sparse()}, TypeError, "attn_mask must be a dense"),
        ({"kv_lengths": [6, 6]}, TypeError, "kv_lengths must be a tensor"),
        ({"kv_lengths": half(2)}, TypeError, "kv_lengths must be int32 or int64"),
        ({"kv_lengths": half(3).long()}, ValueError, r"kv_lengths of shape \[3\]"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"is_causal": "yes"}, TypeError, "is_causal"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"causal_align": "lower_right"}, ValueError, "causal_align"),
        ({"window": 5}, TypeError, r"window must be \(left, right\)"),
        ({"window": (-1, 0)}, ValueError, "None for no bound"),
        ({"softcap": 1e39}, ValueError, "softcap must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_input_is_named(change, error, words):
    arguments = {"query": half(2, 4, 5, 8), "key": half(2, 4, 6, 8), "value": half(2, 4, 6, 8)}
    with pytest.raises(error, match=words):
        kgen.attention(**arguments | change)


@pytest.mark.slow
def test_cpu_tensors_go_to_torch_without_the_interpreter():
    script = """
import torch, kgen
q, k, v = (torch.randn(2, 3, 5, 8, requires_grad=True) for _ in range(3))
mask = torch.rand(5, 5) > 0.3
mask[1] = False
outs = [f(q, k, v, mask) for f in (kgen.attention, torch.nn.functional.scaled_dot_product_attention)]
torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), (q, k, v))) for out in outs))
print(kgen.explain("attention", q, k, v).status)
"""
    assert python("-c", script, env={"TRITON_INTERPRET": None}).stdout.strip() == "torch"


@pytest.mark.parametrize("wants_dmask", [False, True])
def test_the_corners_of_a_large_input_are_checked_against_the_whole_result(monkeypatch, wants_dmask):
    monkeypatch.setattr(checking, "SCORES_IN_A_CORNER", 400)
    options = {"dropout_p": 0.2, "mask": "additive", "kv_lengths": True, "window": (9, 2)}
    for operator in ATTENTION, ATTENTION_BACKWARD:
        args = Job(operator, Workload((2, 4, 2, 30, 33, 8), torch.float32, options=options)).task().random_arguments()
        if operator is ATTENTION_BACKWARD:
            args[-3] = wants_dmask
        outputs = operator.reference(*args)
        parts = [(operator.expectation(cut), results) for cut, results in operator.sample(args, outputs)]
        assert [expectation.fault(results) for expectation, results in parts] == [None, None]
        outputs[0][-1, -1, -1, -1] += 0.01
        assert [bool(expectation.fault(results)) for expectation, results in parts] == [False, True]


def test_an_unordered_backward_pass_has_its_own_bucket():
    def task(operator, **options):
        return Job(operator, Workload((1, 2, 9, 8), torch.float16, options=options)).task()

    assert task(ATTENTION, deterministic=False).bucket == task(ATTENTION).bucket
    ordered, unordered = task(ATTENTION_BACKWARD).problem, task(ATTENTION_BACKWARD, deterministic=False).problem
    assert (ordered.layout, ordered.deterministic) == ("head=8", True)
    assert (unordered.layout, unordered.deterministic) == ("head=8 unordered", False)
    with pytest.raises(TypeError, match="deterministic must be True or False"):
        kgen.attention(*qkv(4, 4), deterministic="no")


@pytest.mark.parametrize("compiled", [False, True])
def test_deterministic_reaches_the_backward_pass_unless_torchs_flag_is_set(untuned, monkeypatch, request, compiled):
    def noting(operator, args):
        tasks.append(task := plan(operator, args))
        return task

    def attend(q, k, v):
        return kgen.attention(q, k, v, deterministic=False)

    def backward_problem():
        tasks.clear()
        function(*leaves).sum().backward()
        return [task.problem for task in tasks if task.operator is ATTENTION_BACKWARD][-1]

    tasks, plan, leaves = [], Operator.task, [half(1, 2, 9, 8).requires_grad_() for _ in range(3)]
    monkeypatch.setattr(Operator, "task", noting)
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    assert not backward_problem().deterministic
    function(*leaves).sum().backward()  # so that there is a replay for the flag to set aside
    request.getfixturevalue("deterministic")
    assert backward_problem().deterministic


BOUNDS = st.none() | st.integers(0, 80)


@settings(max_examples=6 if ON_GPU else 15, derandomize=True, deadline=None, database=None)
@given(st.integers(8, 80), st.integers(8, 80), BOUNDS, BOUNDS, st.booleans(), st.integers(-1, 90), st.integers(1, 3))
@pytest.mark.slow
def test_any_band(queries, keys, left, right, bottom_right, length, group):
    torch.manual_seed(0)
    with only("online"):
        check(
            *qkv(queries, keys, heads=group, kv_heads=1),
            enable_gqa=True,
            window=(left, right),
            causal_align="bottom_right" if bottom_right else "top_left",
            kv_lengths=torch.tensor([length], device=DEVICE),
            through_lse=True,
        )
