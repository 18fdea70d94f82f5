"""What only a GPU can show of attention."""

import pytest
import torch
from attention_helpers import DTYPES, LOOPING, VARIANTS, assert_close, check, expected, only, qkv, with_gradients
from helpers import needs_gpu, randn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kgen

pytestmark = needs_gpu


def ours(**options):
    return lambda *tensors: kgen.attention(*tensors, return_lse=True, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_error_is_at_most_twice_sdpas(dtype):
    def theirs(*tensors):
        return (sdpa(*tensors, is_causal=True),) * 2

    tensors = qkv(1000, 1000, 64, batch=2, heads=4, dtype=dtype)
    dout = torch.randn_like(tensors[0])
    results = with_gradients(ours(is_causal=True), tensors, dout), with_gradients(theirs, tensors, dout)
    exact = with_gradients(theirs, [tensor.double() for tensor in tensors], dout)
    for place in 0, 2, 3, 4:
        own, sdpas = ((result[place] - exact[place]).abs() for result in results)
        assert own.mean() <= 2 * sdpas.mean() and own.max() <= 2 * sdpas.max(), place


def test_float32_follows_the_tf32_setting(monkeypatch):
    q, k, v = qkv(200, 200, 64, dtype=torch.float32)
    exact = sdpa(q.double(), k.double(), v.double())
    assert_close(kgen.attention(q, k, v), exact)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    out = kgen.attention(q.requires_grad_(), k, v)
    assert_close(out, exact, eps=2**-10)
    assert (out - exact).abs().mean() > 2**-14 * exact.abs().mean()
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize("variant", LOOPING)
@pytest.mark.parametrize("size", [64, 128])
def test_many_blocks_for_each_processor_repeat_bit_for_bit(variant, size):
    tensors = qkv(700, 900, size, batch=6, heads=12, kv_heads=6, dtype=torch.bfloat16)
    lengths = torch.tensor([900, 1, 333, 640, 0, 899], device="cuda")
    options = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True, "kv_lengths": lengths}
    with only(variant):
        check(*tensors, **options)
        runs = [with_gradients(ours(**options), tensors, tensors[0]) for _ in range(5)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("batch, heads", [(70_000, 1), (1, 70_000)])
def test_more_than_65535_batch_entries_or_heads(variant, batch, heads):
    with only(variant):
        check(*qkv(3, 5, batch=batch, heads=heads))


@pytest.mark.parametrize("variant", VARIANTS)
def test_offsets_past_2_to_the_31(variant):
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device="cuda")
    for strides in (2**30, 16, 64, 1), (16, 16, 2**31 // 39 // 64 * 64 + 64, 1):
        q, k, v = (memory.as_strided((3, 1, 40, 16), strides, 4096 * place).normal_() for place in range(3))
        with only(variant):
            check(q, k, v)


def test_131072_tokens_take_linear_memory():
    tensors = qkv(131072, 131072, 128, heads=2, kv_heads=1, dtype=torch.bfloat16)
    attend, dout = ours(is_causal=True, enable_gqa=True), torch.randn_like(tensors[0])
    with_gradients(attend, tensors, dout)
    torch.cuda.reset_peak_memory_stats()
    out, _, dq, dk, _ = results = with_gradients(attend, tensors, dout)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 0.1 * sum(r.nbytes for r in results)

    def last_queries(*tensors):
        return expected(*tensors, is_causal=True, causal_align="bottom_right", enable_gqa=True)

    q, k, v = (tensor.double() for tensor in tensors)
    exact = with_gradients(last_queries, [q[:, :, -64:], k, v], dout[:, :, -64:])
    for actual, place in (out, 0), (dq, 2), (dk, 3):
        assert_close(actual[:, :, -64:], exact[place][:, :, -64:])


def test_a_graph_replays_with_new_lengths_and_never_synchronises(contests):
    q, k, v = qkv(1, 2048, 64, batch=2, heads=4, kv_heads=2)
    lengths, graph = torch.tensor([5, 7], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kgen.attention(q, k, v, enable_gqa=True, kv_lengths=lengths)
    assert not contests
    for step in 1, 700, 1300:
        lengths += step
        graph.replay()
        assert_close(out, expected(q.double(), k.double(), v.double(), enable_gqa=True, kv_lengths=lengths)[0])


@pytest.mark.parametrize("variant", LOOPING)
def test_each_replay_of_a_graph_drops_anew_and_alike_in_both_passes(variant):
    q, k, _ = qkv(64, 64, 64)
    v = torch.eye(64, dtype=q.dtype, device="cuda")[None, None]
    graph, outs = torch.cuda.CUDAGraph(), []
    with only(variant):
        with_gradients(ours(dropout_p=0.5), [q, k, v], v)
        with torch.cuda.graph(graph):
            out, *_, dv = with_gradients(ours(dropout_p=0.5), [q, k, v], v)
    for _ in range(2):
        graph.replay()
        outs.append(out.clone())
        assert torch.equal(out > 0, dv.mT > 0)
    assert not torch.equal(*outs)


def test_a_side_stream():
    q, k, v = qkv(1, 4096, 64)
    kgen.attention(q, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        q.copy_(randn(*q.shape))
        out = kgen.attention(q, k, v)
    torch.cuda.synchronize()
    assert_close(out, sdpa(q.double(), k.double(), v.double()))


def test_a_growing_cache_is_tuned_by_the_bucket(contests):
    q, k, v = qkv(1, 600, 32, heads=6, kv_heads=2)
    for length in range(450, 600):
        cache = k[:, :, :length].contiguous(), v[:, :, :length].contiguous()
        out = kgen.attention(q, *cache, enable_gqa=True)
        assert_close(out, sdpa(q.double(), *(tensor.double() for tensor in cache), enable_gqa=True))
    assert len(contests) == 2


def test_lengths_on_the_cpu_are_named():
    with pytest.raises(ValueError, match="kv_lengths is on cpu, and the first argument on cuda"):
        kgen.attention(*qkv(2, 3), kv_lengths=torch.tensor([3]))
