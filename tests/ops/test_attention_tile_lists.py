"""A boolean mask's empty tiles are skipped, and its full ones are not masked."""

import math

import pytest
import torch
from attention_helpers import LOOPING, check, only, qkv, with_gradients
from helpers import DEVICE, ON_GPU, needs_gpu

import kgen
from kgen.ops.attention import tile_lists

QUERIES, KEYS, PATCH = (901, 1100, 256) if ON_GPU else (135, 203, 64)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(tile_lists, "FEWEST_SCORES", 0)


@pytest.fixture(params=LOOPING)
def variant(request):
    with only(request.param):
        yield request.param


def patches(*shape, seed=0):
    """Squares that are all False, all True, True but for one score, or random."""
    *outer, queries, keys = shape
    draws = torch.Generator().manual_seed(seed)
    kinds = torch.randint(4, (*outer, -(-queries // PATCH), -(-keys // PATCH)), generator=draws)
    kinds = kinds.repeat_interleave(PATCH, -1).repeat_interleave(PATCH, -2)[..., :queries, :keys]
    is_lone = (torch.arange(queries)[:, None] % PATCH == PATCH - 1) & (torch.arange(keys) % PATCH == 1)
    noise = torch.rand(shape, generator=draws) < 0.5
    return ((kinds == 1) | ((kinds == 2) & ~is_lone) | ((kinds == 3) & noise)).to(DEVICE)


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (2, 1, 1, KEYS), (1, 3, QUERIES, KEYS), (QUERIES, 1)], ids=str)
def test_masks_of_every_shape(shape, variant):
    check(
        *qkv(QUERIES, KEYS, batch=shape[0] if len(shape) == 4 else 1, heads=3, kv_heads=1),
        patches(*shape),
        enable_gqa=True,
    )


@pytest.mark.parametrize("name", ["split", "online"])
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding(name, queries):
    mask = patches(2, 1, queries, 9 * PATCH + 5, seed=3)
    with only(name):
        check(*qkv(queries, mask.shape[-1], batch=2, heads=4, kv_heads=2), mask, enable_gqa=True)


def test_each_batch_entry_and_key_head_has_its_own_lists(variant):
    check(*qkv(70, KEYS, batch=2, heads=2), patches(2, 2, KEYS, 70).mT)


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"window": (KEYS // 2, 3), "causal_align": "bottom_right"}], ids=str
)
def test_a_mask_within_a_band(options, variant):
    lengths = torch.tensor([KEYS - 9, 30], device=DEVICE)
    check(*qkv(QUERIES, KEYS, batch=2), patches(QUERIES, KEYS, seed=1), kv_lengths=lengths, **options)


@pytest.mark.parametrize("value", [False, True])
def test_a_mask_of_one_value(value, variant):
    check(*qkv(70, KEYS), torch.full((70, KEYS), value, device=DEVICE))


def test_a_lone_true_keeps_its_tile(variant):
    mask = torch.zeros(QUERIES, KEYS, dtype=torch.bool, device=DEVICE)
    mask[[63, 63, -1, -1], [0, -1, 64, 127]] = True
    check(*qkv(QUERIES, KEYS), mask)


@pytest.mark.parametrize(
    "name, dtype", [("sliced", torch.float32)] + [("hopper", torch.bfloat16)] * ("hopper" in LOOPING)
)
def test_wide_heads(name, dtype):
    with only(name):
        check(*qkv(QUERIES, KEYS, 136, heads=2, kv_heads=1, dtype=dtype), patches(QUERIES, KEYS), enable_gqa=True)


def test_the_keys_of_empty_tiles_are_not_read(variant):
    q, k, v = qkv(70, 400)
    mask = torch.ones(70, 400, dtype=torch.bool, device=DEVICE)
    mask[:, 128:256] = False
    clean = check(q, k, v, mask)
    k[..., 128:256, :] = v[..., 128:256, :] = math.nan
    out, _, dq, *_ = with_gradients(lambda *tensors: kgen.attention(*tensors, mask, return_lse=True), [q, k, v], q)
    assert torch.equal(out, clean[0]) and dq.isfinite().all()


@needs_gpu
def test_a_cuda_graph_follows_the_masks_values(variant):
    tensors, mask, graph = qkv(QUERIES, KEYS), patches(QUERIES, KEYS), torch.cuda.CUDAGraph()
    kgen.attention(*tensors, mask)
    with torch.cuda.graph(graph):
        out = kgen.attention(*tensors, mask)
    mask.copy_(patches(QUERIES, KEYS, seed=2))
    graph.replay()
    assert torch.equal(out, check(*tensors, mask)[0])
