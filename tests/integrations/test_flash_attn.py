"""kgen.flash_attn, called as programs call FlashAttention-2."""

import inspect
import math

import pytest
import torch
from attention_helpers import assert_close, expected
from helpers import DEVICE, ON_GPU, randn
from varlen_helpers import by_sequences, integers, packed, paged

import kgen
from kgen.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.usefixtures("deterministic")


def half(*shape):
    return randn(*shape, dtype=torch.float16)


def exact(*tensors, **options):
    by_heads = (tensor.double().transpose(1, 2) for tensor in tensors)
    out, lse = expected(*by_heads, enable_gqa=True, causal_align="bottom_right", **options)
    return out.transpose(1, 2), lse


def test_the_parameters_are_in_flash_attentions_order():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    assert {
        name: " ".join(inspect.signature(getattr(kgen.flash_attn, name)).parameters) for name in kgen.flash_attn.__all__
    } == {
        "flash_attn_func": f"q k v {shared}",
        "flash_attn_varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {shared} block_table",
        "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse",
    }


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.1}, {"is_causal": True, "scale": 0.1}),
        ({"window_size": (4, -1), "softcap": 2.0}, {"window": (4, None), "softcap": 2.0}),
        ({"window_size": [3, 9], "causal": 1}, {"window": (3, 0)}),
    ],
    ids=str,
)
def test_options_mean_what_they_do_there(theirs, ours):
    q, k, v = half(2, 5, 4, 16).requires_grad_(), half(2, 21, 2, 16), half(2, 21, 2, 16)
    out, lse, _ = flash_attn_func(q, k, v, return_attn_probs=True, **theirs)
    wanted = exact(q, k, v, **ours)
    assert out.is_contiguous() and out.requires_grad
    assert_close(out, wanted[0]), assert_close(lse, wanted[1], eps=2**-16)
    cu_q, cu_k = integers([0, 5, 10]), integers([0, 21, 42])
    flat = flash_attn_varlen_func(*(tensor.flatten(0, 1) for tensor in (q, k, v)), cu_q, cu_k, 5, 21, **theirs)
    assert_close(flat, wanted[0].flatten(0, 1))


def test_offsets_give_the_lengths_in_a_paged_cache():
    q, k, v, cu_q, cu_k, *most = packed([3, 1], [20, 40])
    (k_cache, table), (v_cache, _) = paged(k, [20, 40], 16), paged(v, [20, 40], 16)
    out = flash_attn_varlen_func(q, k_cache, v_cache, cu_q, cu_k, *most, causal=True, block_table=table)
    assert_close(out, by_sequences(q.double(), k.double(), v.double(), cu_q, cu_k, is_causal=True)[0])


@pytest.mark.parametrize("table", [None, [[4, 0], [1, 3]]])
def test_generating_step_by_step_matches_the_whole_sequence(table):
    q, k, v = half(2, 19, 2, 16), half(2, 19, 1, 16), half(2, 19, 1, 16)
    caches = torch.full((2, *((5, 16) if table else (2, 23)), 1, 16), math.nan, dtype=torch.float16, device=DEVICE)
    wanted, wanted_lse = exact(q, k, v, is_causal=True)
    options = {"block_table": table and integers(table), "causal": True, "return_softmax_lse": True}
    for start, end in (0, 15), (15, 16), (16, 19):
        new, held = (tensor[:, start:end] for tensor in (k, v)), integers([start] * 2) if start else 0
        out, lse = flash_attn_with_kvcache(q[:, start:end], *caches, *new, cache_seqlens=held, **options)
        assert_close(out, wanted[:, start:end]), assert_close(lse, wanted_lse[..., start:end], eps=2**-16)


def test_a_cache_with_no_lengths_is_full():
    q, k, v = half(2, 1, 2, 16), half(2, 9, 2, 16), half(2, 9, 2, 16)
    assert_close(flash_attn_with_kvcache(q, k, v), exact(q, k, v)[0])


@pytest.mark.skipif(ON_GPU, reason="a failed assertion ends the process's use of the GPU")
def test_a_full_cache_does_not_spill_into_the_next_sequence():
    new, caches = half(2, 1, 1, 16), torch.zeros(2, 2, 8, 1, 16, dtype=torch.float16)
    with pytest.raises(Exception, match="not in the cache"):
        flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=integers([8, 3]))
    assert not caches[:, 1, 0].any()


@pytest.mark.parametrize(
    "name", ["rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad", "alibi_slopes", "num_splits"]
)
def test_an_option_that_kgen_lacks_is_named(name):
    x = half(1, 1, 1, 16)
    with pytest.raises(NotImplementedError, match=name):
        flash_attn_with_kvcache(x, x, x, **{name: 2 if name == "num_splits" else x})


def test_the_other_functions_refuse_too():
    x, cu = half(1, 1, 1, 16), integers([0, 1])
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        flash_attn_varlen_func(x[0], x[0], x[0], cu, cu, 1, 1, alibi_slopes=x)
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        flash_attn_func(x, x, x, 0.5, return_attn_probs=True)
    with pytest.raises(ValueError, match="all of k, v and cache_seqlens"):
        flash_attn_with_kvcache(x, x, x, x, x)
