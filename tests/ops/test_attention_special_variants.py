"""The variants that only some calls are offered: wide heads, float32 in slices, five products, and groups in parts."""

import math

import pytest
import torch
from attention_helpers import HAS_HOPPER, check, only, qkv, with_gradients
from built_ins import ATTENTION, ATTENTION_BACKWARD
from helpers import DEVICE, ON_GPU, randn

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.tuner.accuracy import Expectation

needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
QUERIES, KEYS = (411, 523) if ON_GPU else (70, 75)
CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}


@pytest.fixture(params=["sliced"] + ["hopper"] * HAS_HOPPER)
def wide(request):
    """Makes the inputs of a variant for wide heads, and forces it."""
    dtype = torch.float32 if request.param == "sliced" else torch.bfloat16
    with only(request.param):
        yield lambda *sizes, **options: qkv(*sizes, **options, dtype=dtype)


def variants_of(operator, shape, dtype=torch.bfloat16, **options):
    return {candidate.variant for candidate in Job(operator, Workload(shape, dtype, options=options)).task().candidates}


@pytest.mark.parametrize("size, value_size", [(136, 72), (72, 200)] + [(256, 256)] * ON_GPU)
def test_wide_ragged_grouped_heads(wide, size, value_size):
    tensors = wide(QUERIES, KEYS, size, batch=1 + ON_GPU, heads=2, kv_heads=1, value_size=value_size)
    check(*tensors, enable_gqa=True, through_lse=True, **CAUSAL)


def test_wide_heads_with_a_mask_a_softcap_and_a_window(wide):
    check(*wide(KEYS, QUERIES, 136), randn(KEYS, QUERIES), softcap=3.0, window=(40, 5))


def test_wide_heads_ignore_nan_past_the_length(wide):
    q, k, v = wide(9, KEYS, 136, batch=2)
    lengths = torch.tensor([KEYS - 9, 0], device=DEVICE)

    def attend(*tensors):
        return kgen.attention(*tensors, kv_lengths=lengths, return_lse=True)

    check(q, k, v, kv_lengths=lengths)
    clean = with_gradients(attend, [q, k, v], q)
    k[0, :, -9:] = v[0, :, -9:] = k[1] = v[1] = math.nan
    assert all(map(torch.equal, clean, with_gradients(attend, [q, k, v], q)))


def test_wide_heads_drop_alike_in_both_passes(wide):
    q, k, _ = wide(136, 136, 136) if ON_GPU else wide(72, 72, 72)
    identity = torch.eye(q.shape[-1], dtype=q.dtype, device=DEVICE)[None, None]
    out, *_, dv = with_gradients(
        lambda *tensors: kgen.attention(*tensors, dropout_p=0.5, return_lse=True), [q, k, identity], identity
    )
    assert 0.45 < (out > 0).float().mean() < 0.55
    torch.testing.assert_close(dv.mT, out, rtol=4 * max(torch.finfo(q.dtype).eps, 2**-18), atol=0)


def test_slices_of_strided_heads_keep_an_infinite_value():
    q, k, v = randn(1, 80, 70, 3, 2).permute(3, 0, 4, 2, 1)
    with only("sliced"):
        check(q, k, v)
        v[0, 0, 3, 5] = math.inf
        out = kgen.attention(q, k, v)
    assert (out[0, 0, :, 5] == math.inf).all() and out.isfinite().sum() == out.numel() - 70


@pytest.mark.parametrize("operator", [ATTENTION, ATTENTION_BACKWARD], ids=lambda operator: operator.name)
def test_slices_are_for_many_wide_float32_rows(operator):
    assert "sliced" in variants_of(operator, (1, 2, 512, 128), torch.float32)
    assert "sliced" not in variants_of(operator, (1, 2, 512, 128))
    assert "sliced" not in variants_of(operator, (1, 2, 512, 64), torch.float32)
    assert "sliced" not in variants_of(operator, (1, 2, 2, 1, 4096, 128), torch.float32)


@needs_hopper
@pytest.mark.parametrize(
    "shape, options",
    [
        ((2, 4, 2, 411, 523, 64), CAUSAL),
        ((2, 4, 2, 523, 411, 128), CAUSAL),
        ((1, 2, 2, 70, 900, 128), {"is_causal": True}),
        ((2, 2, 2, 700, 700, 56), {"window": (90, 7)}),
        ((9, 12, 6, 700, 900, 104), {}),
        ((9, 12, 6, 1100, 1100, 64), {"is_causal": True}),
        ((3, 12, 2, 900, 900, 256), CAUSAL),
    ],
    ids=str,
)
def test_every_gluon_backward_config(shape, options):
    workload = Workload(shape, torch.float16, options=options | {"deterministic": False})
    args = Job(ATTENTION_BACKWARD, workload).task().random_arguments()
    task, expectation = ATTENTION_BACKWARD.task(args), Expectation(ATTENTION_BACKWARD.reference, args)
    candidates = [candidate for candidate in task.candidates if candidate.variant != "online"]
    assert any(one.variant == "unordered" for one in candidates) == (shape[-1] <= 128)
    assert any("PARTS" in one.config for one in candidates) == (shape[1] > shape[2] and shape[4] <= 1024)
    for candidate in candidates:
        first, second = (task.plan(candidate)(args) for _ in range(2))
        assert expectation.fault(first) is None, candidate.name
        repeatable = slice(1 if candidate.variant == "unordered" else 0, 3)
        assert all(map(torch.equal, first[repeatable], second[repeatable])), candidate.name


@needs_hopper
def test_five_products_are_offered_only_on_request_and_never_see_unwritten_keys():
    shape = 1, 2, 512, 128
    assert "unordered" in variants_of(ATTENTION_BACKWARD, shape, deterministic=False)
    assert "unordered" not in variants_of(ATTENTION_BACKWARD, shape)
    assert "unordered" not in variants_of(ATTENTION_BACKWARD, shape, deterministic=False, kv_lengths=True)
    assert "unordered" not in variants_of(ATTENTION_BACKWARD, shape, deterministic=False, window=(9, 0), **CAUSAL)


@needs_hopper
def test_five_products_through_autograd_with_nan_that_no_query_sees():
    q, k, v = qkv(200, 400, 128, heads=2)

    def gradients(**options):
        return with_gradients(lambda *ts: kgen.attention(*ts, is_causal=True, return_lse=True, **options), [q, k, v], q)

    with only("hopper"):
        ordered = gradients()
    k[..., 200:, :] = v[..., 200:, :] = math.nan
    with only("hopper", backward="unordered"):
        unordered = gradients(deterministic=False)
    torch.testing.assert_close(unordered, ordered, rtol=2**-9, atol=2**-9)


@needs_hopper
def test_no_parts_where_the_number_of_keys_has_no_bound():
    def has_parts(keys):
        task = Job(ATTENTION_BACKWARD, Workload((1, 8, 1, 256, keys, 128), torch.bfloat16)).task()
        return any("PARTS" in candidate.config for candidate in task.candidates)

    assert has_parts(16384) and not has_parts(16385)
