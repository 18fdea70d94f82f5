"""`kgen.flex_attention` in each variant: values, gradients and block masks."""

import math

import pytest
import torch
from attention_helpers import DTYPES, HAS_HOPPER, LOOPING, assert_close, qkv
from flex_helpers import blocks_of, causal, check, exact, only
from helpers import DEVICE, ON_GPU, needs_gpu, randn
from torch.nn.attention import flex_attention as torchs

import kgen
from kgen.ops.flex_attention import problems, recipes

QUERIES, KEYS, BLOCK = (411, 523, 128) if ON_GPU else (70, 139, 64)
SIZE = 64 if ON_GPU else 16
SMALL = {"documents": {"longest": 200}, "prefix": {"length": 90}, "table": {"radius": 9}}
SMALL["neighbourhood"] = {"width": 12, "radius": 2}


@pytest.fixture(params=LOOPING)
def variant(request):
    with only(request.param):
        yield request.param


def learned_in(function):
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return [one.requires_grad_() for one in cells if torch.is_tensor(one)]


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_each_recipe(name, variant):
    q, k, v = qkv(QUERIES, KEYS, SIZE, batch=1 + ON_GPU, heads=2, kv_heads=1)
    score_mod, mask_mod = recipes.RECIPES[name]((len(q), 2, QUERIES, KEYS), DEVICE, **SMALL.get(name, {}))
    check(q, k, v, score_mod, mask_mod and blocks_of(mask_mod, q, k, BLOCK), learned=learned_in(score_mod))


@pytest.fixture(params=["as bits", "in the kernel"])
def mask_form(request, monkeypatch):
    monkeypatch.setattr(problems, "MOST_DECODED", 0 if request.param == "as bits" else math.inf)
    monkeypatch.setattr(problems, "MOST_INLINE_OPERATIONS", -1)


@pytest.mark.parametrize("size", [24, (16, 256), 1000], ids=str)
def test_blocks_of_any_size(size, variant, mask_form):
    q, k, v = qkv(QUERIES, KEYS, SIZE, heads=3, kv_heads=1)
    check(q, k, v, None, blocks_of(lambda b, h, i, j: (i - j).abs() % 100 < 60, q, k, size))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_mask_for_each_batch_entry_and_head_with_empty_rows(kv_heads, variant, mask_form):
    q, k, v = qkv(QUERIES, KEYS, SIZE, batch=2, heads=2, kv_heads=kv_heads)
    starts = torch.tensor([[0, KEYS], [BLOCK, 3]], device=DEVICE)
    mask = blocks_of(lambda b, h, i, j: (j >= starts[b, h]) & (i > 4), q, k, BLOCK, by_batch=True, by_head=True)
    out, lse, dq, *_ = check(q, k, v, None, mask)
    assert not out[0, 1].any() and not dq[:, :, :5].any() and (lse[0, 1] == -math.inf).all()


@pytest.mark.parametrize("size", [BLOCK, 16])
def test_the_lists_decide_and_full_blocks_never_ask_the_mask(size, variant, mask_form):
    q, k, v = qkv(2 * size, 3 * size, SIZE)
    lists = [torch.tensor(one, dtype=torch.int32, device=DEVICE) for one in ([1, 0], [[2], [7]], [1, 1], [[0], [1]])]
    mask = torchs.BlockMask(
        (2 * size, 3 * size), *lists, None, None, None, None, (size, size), lambda b, h, i, j: j % 2 == 0
    )
    check(
        q,
        k,
        v,
        None,
        mask,
        mask_mod=lambda b, h, i, j: (j // size == i // size) | ((i < size) & (j >= 2 * size) & (j % 2 == 0)),
    )


@pytest.mark.parametrize("heads", [2, 3])
def test_whole_squares_of_each_kind_beside_each_other(heads, variant):
    q, k, v = qkv(200, 300, SIZE, heads=heads, kv_heads=1)
    check(q, k, v, None, blocks_of(lambda b, h, i, j: ((i // 128 + j // 128) % 2 == 0) | (i == j + 130), q, k))


def test_a_mask_mod_may_differ_by_head_where_its_lists_do_not(variant):
    q, k, v = qkv(40, 50, SIZE, batch=2, heads=2, kv_heads=1)
    check(q, k, v, None, blocks_of(lambda b, h, i, j: (i + j * (h + 1) + b) % 3 == 0, q, k))


def test_a_row_of_no_blocks_gives_zeros_whatever_the_mask_mod_and_the_keys(variant, mask_form):
    q, k, v = qkv(256, 256, SIZE)
    k[:, :, :128] = v[:, :, :128] = math.nan
    lists = [torch.tensor(one, dtype=torch.int32, device=DEVICE) for one in ([[[0, 1]]], [[[[0, 0], [1, 0]]]])]
    out, lse = kgen.flex_attention(
        q.requires_grad_(), k, v, None, torchs.BlockMask.from_kv_blocks(*lists), return_lse=True
    )
    for result in out, torch.autograd.grad(out, q, q)[0]:
        assert not result[:, :, :128].any() and result[:, :, 128:].isfinite().all() and result.any()
    assert (lse[:, :, :128] == -math.inf).all()


def test_the_keys_of_empty_blocks_are_not_read(variant):
    q, k, v = qkv(QUERIES, 384, SIZE)
    mask = blocks_of(lambda b, h, i, j: j // 128 != 1, q, k)
    clean = kgen.flex_attention(q, k, v, None, mask)
    k[:, :, 128:256] = v[:, :, 128:256] = math.nan
    assert torch.equal(kgen.flex_attention(q, k, v, None, mask), clean)


def test_a_score_that_is_not_linear_with_two_learned_tensors(variant):
    q, k, v = qkv(QUERIES, KEYS, SIZE, heads=2)
    cap, by_key = (randn(2).abs() + 1).requires_grad_(), randn(KEYS).requires_grad_()

    def score_mod(score, b, h, i, j):
        return cap[h] * torch.tanh(score / cap[h]) + by_key[j] * by_key[i]

    check(q, k, v, score_mod, blocks_of(causal, q, k, BLOCK), learned=[cap, by_key], scale=0.3)


def test_nan_and_infinity_in_hidden_and_padded_scores_stay_out(variant):
    q, k, v = qkv(QUERIES, KEYS, SIZE)
    gains, by_query = randn(QUERIES).requires_grad_(), randn(QUERIES)

    def score_mod(score, b, h, i, j):
        return score * gains[QUERIES - 1 - j] + (i - j).log() + by_query[i]

    leaves = [one.requires_grad_() for one in (q, k, v)]
    out = kgen.flex_attention(*leaves, score_mod, blocks_of(lambda b, h, i, j: i > j, q, k, BLOCK))
    assert all(one.isfinite().all() and one.any() for one in (out, *torch.autograd.grad(out, [*leaves, gains], q)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_with_a_full_bias_and_shared_keys(dtype, deterministic):
    q, (_, k, v) = randn(2, 2, 37, 24, dtype=dtype), qkv(37, 45, 24, heads=2, value_size=40, dtype=dtype)
    bias = randn(2, 45, 37, dtype=dtype).mT.requires_grad_()
    check(q, k, v, lambda score, b, h, i, j: score + bias[h, i, j], learned=[bias])


@pytest.mark.parametrize("name, size", [("sliced", 136)] + [("hopper", 128), ("hopper", 256)] * HAS_HOPPER)
def test_wide_heads(name, size):
    q, k, v = qkv(QUERIES, KEYS, size, dtype=torch.float32 if name == "sliced" else torch.bfloat16)
    gain = (randn(KEYS) / 4 + 0.7).requires_grad_()
    with only(name):
        check(
            q,
            k,
            v,
            lambda score, b, h, i, j: score * gain[j] + (j - i) / 100,
            blocks_of(causal, q, k, BLOCK),
            learned=[gain],
        )


def test_dropout_is_that_of_attention(variant):
    q, k, v = (one.requires_grad_() for one in qkv(QUERIES, QUERIES, SIZE, heads=2))
    mask, found = blocks_of(causal, q, k, BLOCK), []
    for attend in (
        lambda: kgen.flex_attention(q, k, v, None, mask, dropout_p=0.3),
        lambda: kgen.attention(q, k, v, None, 0.3, True),
    ):
        torch.manual_seed(0)
        found.append([out := attend(), *torch.autograd.grad(out, [q, k, v], q.detach())])
    for ours, dense in zip(*found, strict=True):
        assert_close(ours.detach(), dense.detach().double())


def test_return_aux(variant):
    q, k, v = qkv(QUERIES, KEYS, SIZE)
    mask = blocks_of(lambda b, h, i, j: i > j, q, k, BLOCK)
    _, aux = kgen.flex_attention(q, k, v, None, mask, return_aux=torchs.AuxRequest(max_scores=True))
    scores = (q.double() @ k.double().mT * SIZE**-0.5).where(
        torch.ones(QUERIES, KEYS, device=DEVICE).tril(-1) > 0, -math.inf
    )
    assert aux.lse is None
    assert_close(aux.max_scores, scores.amax(-1), eps=2**-18)


def test_it_agrees_with_eager_flex_attention(deterministic):
    q, k, v = qkv(QUERIES, KEYS, 16, heads=2, kv_heads=1, dtype=torch.float32)
    score_mod, _ = recipes.alibi(q.shape, DEVICE)
    given = score_mod, blocks_of(torchs.and_masks(causal, lambda b, h, i, j: i - j < 40), q, k), 0.2, True
    with pytest.warns(UserWarning, match="without torch.compile"), torch.no_grad():
        torchs._WARNINGS_SHOWN.clear()
        wanted = torchs.flex_attention(q, k, v, *given)
    torch.testing.assert_close(kgen.flex_attention(q, k, v, *given, kernel_options={"BLOCK_M": 3}), wanted)


def test_a_tuned_call_is_right():
    q, k, v = qkv(33, 40)
    score_mod, _ = recipes.table(q.shape, DEVICE, 5)
    check(q, k, v, score_mod, blocks_of(causal, q, k), learned=learned_in(score_mod))


def test_a_function_that_the_tuners_made_up_tensors_do_not_suit():
    (q, k, v), levels = qkv(20, 20), torch.arange(2.0, 22.0, device=DEVICE)
    check(q, k, v, lambda score, b, h, i, j: score * (levels[j] - 1).sqrt() / 4, blocks_of(causal, q, k))


def test_a_second_derivative(deterministic):
    q, k, v = (one.requires_grad_() for one in qkv(9, 11, dtype=torch.float32))
    bias = randn(11).requires_grad_()

    def second(attend):
        out = attend(q, k, v, lambda score, b, h, i, j: (score * bias[j]).sin())
        first = torch.autograd.grad(out.square().sum(), [q, bias], create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), [q, v, bias])

    torch.testing.assert_close(second(kgen.flex_attention), second(lambda *args: exact(*args)[0]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("queries, keys", [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    q, k, v = (one.requires_grad_() for one in qkv(queries, keys))
    out = kgen.flex_attention(q, k, v, lambda score, b, h, i, j: score + j)
    assert out.shape == q.shape and not any(one.any() for one in (out, *torch.autograd.grad(out.sum(), [q, k, v])))


@needs_gpu
def test_a_learned_tables_gradient_repeats_under_the_deterministic_flag(deterministic):
    q, k, v = qkv(1500, 1500, 64, batch=2, heads=4)
    score_mod, _ = recipes.table(q.shape, DEVICE, 20)
    learned = learned_in(score_mod)
    first, *rest = (torch.autograd.grad(kgen.flex_attention(q, k, v, score_mod), learned, q)[0] for _ in range(4))
    assert first.any() and all(torch.equal(first, other) for other in rest)


@needs_gpu
def test_a_cuda_graph_follows_the_offset_and_the_lists(variant):
    (q, k, v), offset = qkv(2, 2000, SIZE, heads=4, kv_heads=1), torch.tensor(100, device=DEVICE)

    def mask_mod(b, h, i, j):
        return i + offset >= j

    mask, graph = blocks_of(mask_mod, q, k), torch.cuda.CUDAGraph()
    kgen.flex_attention(q, k, v, None, mask, enable_gqa=True)
    with torch.cuda.graph(graph):
        out = kgen.flex_attention(q, k, v, None, mask, enable_gqa=True)
    offset.fill_(1700)
    later = blocks_of(mask_mod, q, k)
    for name in "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices":
        getattr(mask, name).copy_(getattr(later, name))
    graph.replay()
    assert_close(out, exact(q, k, v, None, mask_mod)[0])
