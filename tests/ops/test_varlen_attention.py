"""Packed and paged attention, in each variant, against float64."""

import math
import random
import sys

import pytest
import torch
from attention_helpers import DTYPES, assert_close
from helpers import DEVICE, ON_GPU, ROOT, needs_gpu, python, randn
from varlen_helpers import VARIANTS, by_sequences, check, check_paged, integers, offsets, only, packed, paged

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named
from kgen.autotune.operators.wrapper import first_task

OPTIONS = [
    {},
    {"is_causal": True},
    {"window": (9, 3), "scale": 0.4},
    {"window": (20, None)},
    {"is_causal": True, "softcap": 3.0},
]
FLOAT8 = torch.float8_e4m3fn
has_float8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs float8")


@pytest.fixture(params=VARIANTS)
def variant(request):
    with only(request.param):
        yield request.param


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_ragged_and_empty_sequences_between_tokens_of_nan(options, variant):
    queries, keys = [70, 0, 1, 5, 33, 9], [70, 4, 150, 0, 20, 9]
    out, _, *gradients = check(*packed(queries, keys, first=2, spare=67), **options)
    assert not any(tensor[:2].any() or tensor[-67:].any() for tensor in (out, *gradients))


def test_the_incoming_gradient_may_hold_nan_outside_the_offsets(variant):
    q, k, v, *rest = packed([70, 9], [70, 9], first=2, spare=5)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    gradients = torch.autograd.grad(kgen.varlen_attention(*leaves, *rest), leaves, q.detach())
    assert all(tensor.isfinite().all() and not tensor[-5:].any() for tensor in gradients)


def test_a_batch_may_end_in_many_empty_sequences(variant):
    lengths = [70, 0, 3, 9] + [0] * 140
    check(*packed(lengths, [*lengths[:9], 5, *lengths[10:]], spare=3), is_causal=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("heads, kv_heads, size, value_size", [(3, 1, 19, 19), (4, 2, 40, 24), (2, 2, 64, 64)])
def test_heads_of_every_kind(heads, kv_heads, size, value_size, dtype, deterministic):
    shape = {"heads": heads, "kv_heads": kv_heads, "size": size, "value_size": value_size, "dtype": dtype}
    check(*packed([37, 12], [41, 12], **shape), is_causal=True, through_lse=True)


@pytest.mark.parametrize("size", [128, 256] * ON_GPU + [512])
def test_large_heads(size, deterministic):
    lengths = [300, 129] if ON_GPU else [20, 9]
    check(*packed(lengths, lengths, size=size, dtype=torch.bfloat16), is_causal=True)
    check_paged([1, lengths[1]], lengths, shape={"size": size}, is_causal=True)


def test_slices_of_one_projection_and_strided_offsets(variant):
    q, k, v = randn(50, 3, 2, 16, dtype=torch.float16).unbind(1)
    cu = integers([9, 9, 0, 9, 20, 9, 50], torch.int64)[2::2]
    check(q, k, v, cu, cu, 1000, 2**40, is_causal=True)


def test_kv_lengths_leave_the_rest_of_a_sequence_unread(variant):
    q, k, v, *rest = packed([20, 3, 4], [90, 80, 10])
    k[30:90], v[30:90], k[170:], v[170:] = (math.nan,) * 4
    check(q, k, v, *rest, is_causal=True, kv_lengths=integers([30, 80, 0]))


@pytest.mark.parametrize("sink", [0.5, -math.inf, 60.0])
def test_sinks_have_a_gradient(sink, variant):
    sinks = torch.tensor([sink, -1.0], device=DEVICE)
    check(*packed([30, 2, 3], [30, 0, 700], spare=3), sinks=sinks, is_causal=True, through_lse=sink == 0.5)


def test_a_batch_of_no_sequences_is_zeros(variant):
    q, cu = randn(5, 2, 16, dtype=torch.float16), offsets([])
    assert not kgen.varlen_attention(q, q, q, cu, cu, 0, 0).any()


def test_more_sequences_than_one_step_of_the_listing(variant):
    draws = random.Random(0)
    lengths = [draws.choice([0, 0, 0, 0, 0, 1, 3]) for _ in range(900 if ON_GPU else 140)]
    q, k, v, *rest = packed(lengths, lengths, heads=1)
    found = kgen.varlen_attention(q, k, v, *rest, is_causal=True)
    assert_close(found, by_sequences(q.double(), k.double(), v.double(), *rest[:2], is_causal=True)[0])


def test_dropout_differs_between_sequences_and_is_the_same_in_the_backward_pass(variant):
    q, cu = torch.zeros(32, 1, 16, dtype=torch.float16, device=DEVICE), offsets([16, 16])
    v = torch.eye(16, dtype=torch.float16, device=DEVICE).repeat(2, 1)[:, None].requires_grad_()
    weights = kgen.varlen_attention(q, q, v, cu, cu, 16, 16, dropout_p=0.5)
    weights.backward(v.detach())
    first, second = weights.view(2, 16, 16)
    assert set(weights.unique().tolist()) == {0, 1 / 8} and not torch.equal(first, second)
    assert torch.equal(v.grad.view(2, 16, 16), weights.view(2, 16, 16).mT)


@pytest.mark.parametrize("page_size", [16, 48, 256])
@pytest.mark.parametrize("options", OPTIONS[1:3], ids=str)
def test_one_call_decodes_and_prefills(page_size, options, variant):
    check_paged([1, 70, 0, 40, 1, 3], [300, 70, 20, 130, 0, 17], page_size, **options)


@pytest.mark.parametrize("heads, kv_heads", [(2, 2), (7, 1), (40, 1)])
def test_a_long_sequence_among_short_ones_is_decoded_in_parts(heads, kv_heads, deterministic):
    shape = {"heads": heads, "kv_heads": kv_heads}
    check_paged([1, 1, 1], [5, 1100, 33], shape=shape, sinks=randn(heads))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 2, 3, 1)], ids=str)
def test_a_cache_may_lie_in_any_order(order, deterministic):
    back = [order.index(dim) for dim in range(4)]
    shape = {"heads": 4, "kv_heads": 2}
    check_paged([1, 70], [40, 90], shape=shape, relaid=lambda cache: cache.permute(order).contiguous().permute(back))


def test_pages_may_be_shared_and_those_before_a_window_freed(variant):
    q, k, v, cu, *_ = packed([70, 70], [64])
    cache = [tensor.view(4, 16, 1, 16) for tensor in (k, v)]
    table, lengths = integers([[0, 1, 2, 3, 0, 1, 2, 3], [-5, 2**30, 2, 3, 0, 1, 2, 3]]), integers([128, 128])
    q[70:] = q[:70]
    out = kgen.varlen_attention(q, *cache, cu, None, 70, 128, window=(20, 0), kv_lengths=lengths, block_table=table)
    assert torch.equal(out[:70], out[70:]) and out.isfinite().all()


@has_float8
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("per_head", [False, True])
def test_a_float8_cache_is_multiplied_by_its_scales(per_head, dtype, deterministic):
    lengths = [600, 37]
    q, k, v, cu_q, cu_k, *most = packed([1, 37], lengths, heads=4, kv_heads=2, dtype=dtype)
    scales = [torch.tensor(pair, device=DEVICE) if per_head else pair[0] for pair in ([0.03, 0.011], [0.007, 0.02])]
    divisors = [torch.as_tensor(scale, device=DEVICE).view(-1, 1) for scale in scales]
    stored = [(x.float() / by).clamp(-448, 448).to(FLOAT8).float() for x, by in zip((k, v), divisors, strict=True)]
    (k_cache, table), (v_cache, _) = (paged(tensor, lengths, 16) for tensor in stored)
    options = {"kv_lengths": integers(lengths), "block_table": table, "k_scale": scales[0], "v_scale": scales[1]}
    found = kgen.varlen_attention(q, k_cache.to(FLOAT8), v_cache.to(FLOAT8), cu_q, None, *most, **options)
    exact = (x.double() * by for x, by in zip(stored, divisors, strict=True))
    assert_close(found, by_sequences(q.double(), *exact, cu_q, cu_k)[0])


def test_lengths_do_not_change_the_bucket():
    tasks = [
        first_task(kgen.varlen_attention, *packed(lengths, lengths), is_causal=True)
        for lengths in ([1], [300, 2], [16] * 40)
    ]
    assert len({task.key for task in tasks}) == 1


@pytest.mark.parametrize("options", [{}, {"page_size": 16}, {"page_size": 32, "chunk": 999, "float8": True}], ids=str)
def test_tuning_runs_on_a_batch_of_bounded_size(options):
    task = Job(
        operator_named("varlen_attention"), Workload((10**5, 32, 8, 30000, 128), torch.bfloat16, options=options)
    )
    tuned_on = task.task().stand_in().args[:3]
    assert all(buffer.numel() * buffer.element_size() <= 128 << 20 for buffer in tuned_on)


def test_a_tuned_call_is_right():
    check(*packed([20, 5], [20, 5]), is_causal=True)
    check_paged([1, 1], [20, 5])


def test_it_compiles_into_one_graph_with_its_gradient(deterministic):
    q, k, v, cu, _, *most = packed([9, 20], [9, 20])
    q.requires_grad_()

    def loss(q, cu):
        return kgen.varlen_attention(q, k, v, cu, cu, *most, is_causal=True).float().square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert torch.equal(*(torch.autograd.grad(function(q, cu), q)[0] for function in (loss, compiled)))


def arguments(**changes):
    q, k, v, cu_q, cu_k, *_ = packed([3, 5], [20, 12])
    given = {"query": q, "key": k, "value": v, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    if changes.pop("is_paged", False):
        given |= {"key": k.view(2, 16, 1, 16), "value": v.view(2, 16, 1, 16), "cu_seqlens_k": None}
        given |= {"kv_lengths": integers([20, 12]), "block_table": integers([[0, 1], [1, 7]])}
    lists = {name: integers(value) for name, value in changes.items() if isinstance(value, list)}
    return given | {"max_seqlen_q": 5, "max_seqlen_k": 20} | changes | lists


PAGED = {"is_paged": True}
BAD_VALUES = [
    ({"max_seqlen_q": 4}, "max_seqlen_q"),
    ({"max_seqlen_k": 19}, "max_seqlen_k"),
    ({"cu_seqlens_q": [0, 5, 3]}, "cu_seqlens_q must not fall"),
    ({"cu_seqlens_q": [0, 5, 9]}, "cu_seqlens_q must not fall"),
    ({"cu_seqlens_k": [-1, 12, 32]}, "cu_seqlens_k must not fall"),
    ({"kv_lengths": [20, 13]}, "kv_lengths must"),
    (PAGED | {"kv_lengths": [20, -1]}, "kv_lengths must"),
    (PAGED | {"kv_lengths": [33, 1], "max_seqlen_k": 99}, "kv_lengths must"),
    (PAGED | {"kv_lengths": [20, 17]}, "block_table names"),
    (PAGED | {"block_table": [[0, -1], [1, 0]]}, "block_table names"),
]


@pytest.mark.parametrize("changes, words", BAD_VALUES, ids=str)
def test_bad_values_fail_an_assertion(changes, words, deterministic):
    if ON_GPU:  # where a failed assertion ends the process's use of it
        script = f"from test_varlen_attention import *; kgen.varlen_attention(**arguments(**{changes})).cpu()"
        env = {"PYTHONPATH": ":".join([str(ROOT / "tests"), str(ROOT / "tests/ops"), *sys.path]), "KGEN_MODE": "frozen"}
        result = python("-c", script, env=env, check=False)
        assert result.returncode and words in result.stdout + result.stderr
    else:
        with pytest.raises(Exception, match=words):
            kgen.varlen_attention(**arguments(**changes))


@pytest.mark.parametrize("changes, words", BAD_VALUES, ids=str)
def test_the_reference_refuses_the_same_values(changes, words):
    given = arguments(**changes)
    task = first_task(kgen.varlen_attention, **given)
    names = ["query", "key", "value", "cu_seqlens_q", "cu_seqlens_k", "kv_lengths"]
    args = [*map(given.get, names), *task.args[6:11], given.get("block_table"), 1.0, 1.0]
    with pytest.raises(ValueError, match=words):
        task.operator.reference(*args)


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"query": torch.zeros(1, 8, 2, 16, device=DEVICE)}, ValueError, r"query must be \[tokens, heads, size\]"),
        ({"key": torch.zeros(32, 1, 16, device=DEVICE)}, TypeError, "one dtype"),
        (dict.fromkeys(["key", "value"], torch.zeros(32, 3, 16, device=DEVICE)), ValueError, "3 heads must divide"),
        ({"cu_seqlens_q": (0, 3, 8)}, TypeError, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_q": torch.zeros(3, device=DEVICE)}, TypeError, "cu_seqlens_q must be int32"),
        ({"cu_seqlens_k": [0, 32]}, ValueError, r"cu_seqlens_k must be \[offsets\] = \[3\]"),
        ({"cu_seqlens_k": None}, ValueError, "only with a block_table"),
        ({"max_seqlen_q": 5.0}, TypeError, "max_seqlen_q must be an integer"),
        ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be 0 or more"),
        ({"k_scale": 0.5}, ValueError, "no block_table"),
        ({"sinks": torch.zeros(3, device=DEVICE)}, ValueError, "each of the 2 query heads"),
        (PAGED | {"kv_lengths": None}, ValueError, "kv_lengths gives"),
        (PAGED | {"cu_seqlens_k": [0, 20, 32]}, ValueError, "cu_seqlens_k must be None"),
        (PAGED | {"block_table": [[0, 1]]}, ValueError, "block_table must be"),
        (
            PAGED | dict.fromkeys(["key", "value"], torch.zeros(4, 8, 1, 16, device=DEVICE)),
            ValueError,
            "multiple of 16",
        ),
        (PAGED | {"v_scale": 0}, ValueError, "v_scale must be positive"),
        (PAGED | {"k_scale": torch.ones(2, device=DEVICE)}, ValueError, "one for each of 1 key heads"),
        (PAGED | {"sinks": torch.zeros(2, device=DEVICE, requires_grad=True)}, NotImplementedError, "no gradient"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        kgen.varlen_attention(**arguments(**changes))


@needs_gpu
def test_the_backward_pass_gives_the_same_bits_each_time(variant):
    batch = packed([3000, 70, 900], [3000, 70, 900], heads=8, kv_heads=2, size=64)
    runs = []
    for _ in range(3):
        torch.manual_seed(0)
        runs.append(check(*batch, is_causal=True))
    assert all(torch.equal(*pair) for other in runs[1:] for pair in zip(runs[0], other, strict=True))


@needs_gpu
@pytest.mark.parametrize("most_queries", [1, 200])
def test_one_graph_serves_any_lengths_and_tables(most_queries):
    q, k, v = randn(400, 8, 64).half(), randn(500, 16, 2, 64).half(), randn(500, 16, 2, 64).half()
    cu, lengths, table = offsets([0] * 4), integers([0] * 4), integers([[0] * 125] * 4)

    def attend():
        return kgen.varlen_attention(
            q, k, v, cu, None, most_queries, 2000, is_causal=True, kv_lengths=lengths, block_table=table
        )

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    draws = random.Random(0)
    for _ in range(5):
        queries = [draws.choice([0, 1, 1, most_queries // 2]) for _ in range(4)]
        keys = [draws.randint(100, 2000) for _ in range(4)]
        cu.copy_(offsets(queries)), lengths.copy_(integers(keys)), table.copy_(torch.randint(500, table.shape))
        graph.replay()
        flat = [cache[table].flatten(0, 2).double() for cache in (k, v)]
        assert_close(out, by_sequences(q.double(), *flat, cu, offsets([2000] * 4), lengths, is_causal=True)[0])


@needs_gpu
def test_a_pool_of_more_than_two_billion_elements(variant):
    pool = torch.empty(140_000, 16, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    q, k, _, cu_q, cu_k, *most = packed([1, 80], [16, 80], heads=8, kv_heads=8, size=128, dtype=torch.bfloat16)
    kgen.write_cache(k, k, pool, pool, torch.arange(140_000 * 16 - 96, 140_000 * 16, device=DEVICE))
    table = 139_994 + integers([[0] * 5, [1, 2, 3, 4, 5]])
    found = kgen.varlen_attention(q, pool, pool, cu_q, None, *most, kv_lengths=cu_k.diff(), block_table=table)
    assert pool.numel() > 2**31
    assert_close(found, by_sequences(q.double(), k.double(), k.double(), cu_q, cu_k)[0])
