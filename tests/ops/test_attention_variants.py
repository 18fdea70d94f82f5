"""Every attention variant, forced, forward and backward."""

import math

import pytest
import torch
from attention_helpers import (
    DTYPES,
    LOOPING,
    VARIANTS,
    assert_close,
    check,
    expected,
    only,
    qkv,
    rounding_step,
    with_gradients,
)
from helpers import DEVICE, ON_GPU, forced, randn

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators_named
from kgen.autotune.tuner.accuracy import Expectation

# The Gluon kernels need several tiles of 128 to fill their pipelines, which would take the interpreter too long.
QUERIES, KEYS = (411, 523) if ON_GPU else (70, 139)


@pytest.fixture(params=VARIANTS)
def variant(request):
    with only(request.param):
        yield request.param


@pytest.fixture(params=LOOPING)
def looping(request):
    with only(request.param):
        yield request.param


def keys_for(variant):
    return 100 if variant == "one_tile" else KEYS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_grouped_heads(variant, dtype):
    if variant == "hopper" and dtype == torch.float32:
        pytest.skip("the Gluon kernels are for half types")
    tensors = qkv(QUERIES, keys_for(variant), 40, batch=1 + ON_GPU, heads=3, kv_heads=1, value_size=24, dtype=dtype)
    check(*tensors, enable_gqa=True, through_lse=True)


@pytest.mark.parametrize("size", [64, 128, 256] if ON_GPU else [16])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32] if ON_GPU else [torch.bfloat16], ids=str)
@pytest.mark.parametrize("operator", operators_named(["attention"]), ids=lambda operator: operator.name)
def test_every_config(operator, dtype, size):
    shapes = [(3, 4, 2, 333, 333, size), (1, 4, 2, 3, 700, size), (2, 2, 2, 50, 61, size)]
    ran = set()
    for shape in shapes if ON_GPU else [(1, 2, 1, 3, 300, size), (1, 1, 1, 20, 21, size)]:
        workload = Workload(shape, dtype, options={"is_causal": True, "causal_align": "bottom_right"})
        args = Job(operator, workload).task().random_arguments()
        expectation = Expectation(operator.reference, args)
        for candidate, outputs in forced(operator, *args):
            assert expectation.fault(outputs) is None, (shape, candidate.variant, candidate.config)
            ran.add(candidate.variant)
    assert "online" in ran and (operator.name != "attention" or "split" in ran)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"is_causal": True, "causal_align": "bottom_right", "window": (37, None)},
        {"window": (3, 70)},
        {"window": (20, None), "causal_align": "bottom_right"},
    ],
    ids=str,
)
@pytest.mark.parametrize("more_queries", [False, True])
def test_bands(looping, options, more_queries):
    check(*qkv(*((KEYS, QUERIES) if more_queries else (QUERIES, KEYS)), heads=1 + 2 * ON_GPU), **options)


@pytest.mark.parametrize(
    "queries, keys, align, counts",
    [(2, 5, "top_left", [1, 2]), (2, 5, "bottom_right", [4, 5]), (5, 2, "bottom_right", [0, 0, 0, 1, 2])],
)
def test_causal_alignment(variant, queries, keys, align, counts):
    q, k, v = qkv(queries, keys, heads=32 if ON_GPU else 4)  # so few gradients can all cancel by chance
    _, lse, dq, *_ = check(q, k, v, is_causal=True, causal_align=align)
    one_hot = torch.eye(keys, 16, dtype=q.dtype, device=DEVICE).expand_as(v)
    assert (kgen.attention(q, k, one_hot, is_causal=True, causal_align=align)[0, 0] > 0).sum(-1).tolist() == counts
    empty = [row for row, count in enumerate(counts) if not count]
    assert not dq[0, 0, empty].any() and (lse[0, 0, empty] == -math.inf).all()


def test_head_size_96_and_one_query(variant):
    check(*qkv(1, keys_for(variant), 96, heads=2))


@pytest.mark.parametrize("kind", [torch.bool, torch.float16], ids=str)
def test_a_row_with_no_keys_is_zero(variant, kind):
    keep = torch.rand(20, keys_for(variant), device=DEVICE) > 0.3
    keep[7] = False
    mask = keep if kind == torch.bool else randn(*keep.shape, dtype=kind).masked_fill(~keep, -math.inf)
    out, lse, dq, *_ = check(*qkv(*keep.shape), mask, through_lse=True)
    assert not out[0, 0, 7].any() and not dq[0, 0, 7].any() and lse[0, 0, 7] == -math.inf


@pytest.mark.parametrize(
    "dtype, mask_dtype", [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)], ids=str
)
def test_a_mask_row_of_the_lowest_value_averages_v(variant, dtype, mask_dtype):
    q, k, v = qkv(20, keys_for(variant), dtype=dtype)
    mask = torch.zeros(20, k.shape[-2], dtype=mask_dtype, device=DEVICE)
    mask[:5], mask[:, :9] = torch.finfo(mask_dtype).min, torch.finfo(mask_dtype).min
    out = check(q, k, v, mask)[0]
    assert_close(out[0, 0, 0], v[0, 0].double().mean(0))


def test_leading_tiles_of_minus_infinity(looping):
    mask = randn(1, 1, 1, 304, dtype=torch.float16)
    mask[..., :290] = -math.inf
    check(*qkv(3, 304, heads=2, kv_heads=1), mask, enable_gqa=True)


@pytest.mark.parametrize("shape", [(2, 4, 20, 40), (1, 4, 1, 40), (2, 1, 20, 40), (1, 1, 20, 1)], ids=str)
def test_masks_broadcast_and_their_gradients_are_summed(variant, shape):
    tensors, mask = qkv(20, 40, batch=2, heads=4, kv_heads=2), randn(*shape)
    # The gradient of a mask that is the same for all keys is zero, but for what comes through the log-sum-exp.
    check(*tensors, mask, enable_gqa=True, is_causal=True, through_lse=True)


def test_a_large_bias_per_key_does_not_overflow_in_the_padding(variant):
    check(*qkv(21, 40, dtype=torch.bfloat16), torch.arange(40.0, device=DEVICE) / 8 + 200)


@pytest.mark.parametrize("softcap, scale", [(1.5, None), (50.0, 1.0), (None, -0.3), (None, 0.0)])
def test_softcap_and_scale(variant, softcap, scale):
    check(*qkv(33, 50), torch.rand(50, device=DEVICE) > 0.2, softcap=softcap, scale=scale)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"is_causal": True, "causal_align": "bottom_right", "window": (30, 0)}],
    ids=str,
)
def test_keys_that_no_query_sees_cannot_affect_the_result(variant, options):
    keys = keys_for(variant)
    q, k, v = qkv(9, keys, batch=4)
    lengths = torch.tensor([keys - 3, 0, 5, keys + 100], device=DEVICE)
    dv = check(q, k, v, kv_lengths=lengths, **options)[4]
    unseen = ~dv.any(-1, keepdim=True)
    assert unseen.sum() >= 2 * keys - 2

    def attend(*tensors):
        return kgen.attention(*tensors, kv_lengths=lengths, return_lse=True, **options)

    dout = torch.randn_like(q)
    clean = with_gradients(attend, [q, k, v], dout)
    dirty = with_gradients(attend, [q, k.masked_fill(unseen, math.nan), v.masked_fill(unseen, math.nan)], dout)
    assert all(map(torch.equal, clean, dirty))


@pytest.mark.parametrize("align, unseen", [("top_left", slice(9, None)), ("bottom_right", slice(None, -29))])
def test_nan_outside_the_band_cannot_affect_the_result(variant, align, unseen):
    def attend(*tensors):
        return kgen.attention(*tensors, window=(20, 0), causal_align=align, return_lse=True)

    q, k, v = qkv(9, keys_for(variant))
    clean = with_gradients(attend, [q, k, v], q)
    k[..., unseen, :] = v[..., unseen, :] = math.nan
    assert all(map(torch.equal, clean, with_gradients(attend, [q, k, v], q)))


@pytest.mark.slow
def test_dropout_drops_the_same_weights_forward_and_backward(variant):
    def attend(*tensors):
        torch.manual_seed(5)
        return kgen.attention(*tensors, dropout_p=0.3, enable_gqa=True, return_lse=True)

    def by_hand(q, k, v):
        scores = q @ k.mT / 8
        return (scores.softmax(-1) * kept / 0.7) @ v, scores.logsumexp(-1)

    q, k, v = qkv(70, 64, 64, batch=2, heads=2, kv_heads=1)
    kept = attend(q, k, torch.eye(64, dtype=q.dtype, device=DEVICE).expand_as(v).contiguous())[0] > 0
    assert abs(kept.float().mean() - 0.7) < 0.015
    dout = torch.randn_like(q)
    exact = with_gradients(by_hand, [q.double(), k.double(), v.double()], dout)
    for actual, wanted in zip(with_gradients(attend, [q, k, v], dout), exact, strict=True):
        assert_close(actual, wanted)


def test_heads_after_rows_in_memory_and_a_broadcast_cache(variant):
    q, k, v = (tensor.transpose(1, 2) for tensor in randn(2, 40, 3, 2, 16, dtype=torch.float16).unbind(2))
    out, _, dq, *_ = check(q, k[:1], v[:1])
    assert out.transpose(1, 2).is_contiguous() and dq.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sinks_join_the_softmax_and_have_a_gradient(variant, dtype):
    if variant == "hopper" and dtype == torch.float32:
        pytest.skip("Gluon takes half types")
    tensors = [*qkv(30, 21, batch=2, heads=4, kv_heads=2, dtype=dtype), randn(4)]
    options = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True}
    incoming = randn(2, 4, 30, 16, dtype=dtype), randn(2, 4, 30)
    ours = with_gradients(lambda *x: kgen.attention(*x[:3], sinks=x[3], return_lse=True, **options), tensors, *incoming)
    exact = with_gradients(lambda *x: expected(*x[:3], sinks=x[3], **options), [x.double() for x in tensors], *incoming)
    for found, wanted in zip(ours, exact, strict=True):
        assert_close(found, wanted, eps=2 * rounding_step(dtype))


@pytest.mark.parametrize("variant", ["online", "split"])
@pytest.mark.parametrize("size, value_size", [(512, 512), (320, 128)])
def test_heads_of_up_to_512(variant, size, value_size):
    with only(variant):
        check(*qkv(20, 37, size, heads=2, kv_heads=1, value_size=value_size), is_causal=True, enable_gqa=True)
