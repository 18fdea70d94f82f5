"""Every variant of the softmax family, forced, in every dtype."""

import built_ins as family
import pytest
import torch
from helpers import (
    DEVICE,
    FLOATS,
    HAS_CLUSTERS,
    ON_GPU,
    RAGGED,
    RAGGED_ON_GPU,
    assert_accurate,
    forced,
    needs_gpu,
    randn,
    variants_here,
)

from kgen.autotune import Buffer, Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operators, operators_named
from kgen.rows import variants

INF, NAN = torch.inf, torch.nan

SHAPES = RAGGED + RAGGED_ON_GPU * ON_GPU
needs_clusters = pytest.mark.skipif(not HAS_CLUSTERS, reason="needs a GPU with thread-block clusters")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "name", [operator.name for operator in operators_named(["softmax", "log_softmax", "logsumexp"])]
)
def test_every_variant_matches_the_reference(name, dtype):
    operator, ran = operators()[name], set()
    for shape, dim in SHAPES:
        args = Job(operator, Workload(shape, dtype, dim)).task().random_arguments()
        for candidate, output in forced(operator, *args):
            assert_accurate(output, operator.reference, *args, dim=dim if output.shape == shape else None)
            ran.add(candidate.variant)
    absent = ["shared", "cluster"] * (name == "logsumexp" or dtype == torch.float64)
    absent += ["merged"] * (name == "logsumexp")
    assert ran == {variant for variant in variants_here(operator) if not any(word in variant for word in absent)}


@pytest.mark.parametrize("n", [3, 21, 33] if ON_GPU else [5, 33])
def test_short_unaligned_rows(n):
    x, mask = randn(3, 301, n + 2, dtype=torch.bfloat16)[..., 1:-1], randn(301, n) > -1
    mask[:, 0] = True
    for _, y in forced(family.SOFTMAX, x, -1, None, None, mask):
        assert_accurate(y, family.SOFTMAX.reference, x, -1, None, None, mask, dim=-1)


@pytest.mark.parametrize("n", [2051, 16411])
def test_long_rows_that_lie_off_the_grid_differently_in_each_tensor(n):
    x, dy = randn(2, 3, n, dtype=torch.bfloat16)[:, :-1], randn(2, 2, n + 2, dtype=torch.bfloat16)[..., 1:-1]
    mask = randn(2, 2, n) > -1
    for operator, args in [
        (family.SOFTMAX, (x, -1, None, None, mask)),
        (operators()["softmax.backward"], (x.softmax(-1), dy, -1, x.dtype, None)),
    ]:
        assert "peeled" in operator.task(args).bucket.layout
        for _, found in forced(operator, *args):
            assert_accurate(found, operator.reference, *args, dim=-1)


@pytest.mark.parametrize("rows, n", [(2, 3), (5, 12), (4, 100), (2, 500)] if ON_GPU else [(5, 12)])
def test_a_few_short_rows_that_are_broadcast(rows, n):
    x = randn(n, dtype=torch.bfloat16).expand(rows, n)
    for _, y in forced(family.SOFTMAX, x, -1, None, None, None):
        assert_accurate(y, family.SOFTMAX.reference, x, -1, None, None, None, dim=-1)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "log_softmax.backward"])
@pytest.mark.parametrize(
    "shape, dim, layout",
    [((3, 19, 11, 13), 1, "channels_last"), ((1, 300, 131), 1, "contiguous")]
    + [((9, 59, 65, 65), 1, "channels_last"), ((3, 2100, 333), 1, "contiguous"), ((40_000, 39), 1, "contiguous")]
    * ON_GPU
    + [((9000, 1000), 0, "contiguous"), ((9, 150, 4225), 1, "contiguous")] * ON_GPU,
    ids=str,
)
def test_every_config_on_odd_and_mixed_layouts(name, shape, dim, layout):
    operator = operators()[name]
    args = Job(operator, Workload(shape, torch.bfloat16, dim, options={"layout": layout})).task().random_arguments()
    for _, result in forced(operator, *args):
        assert_accurate(result, operator.reference, *args, dim=None if name == "logsumexp" else dim)


@needs_gpu
@pytest.mark.parametrize(
    "shape, dim", [((400_001, 21), 1), ((2051, 4000), 1), ((131, 50257), 1), ((7, 150, 8200), 1), ((5000, 1304), 0)]
)
@pytest.mark.parametrize("name", ["softmax", "log_softmax.backward"])
def test_configs_that_prefetch_give_the_same_result(name, shape, dim):
    operator = operators()[name]
    args = Job(operator, Workload(shape, torch.bfloat16, dim)).task().random_arguments()
    task = operator.task(args)
    prefetching = [candidate for candidate in task.candidates if "AHEAD" in candidate.config]
    assert prefetching or (name != "softmax" and shape[1] >= 4000)
    for candidate in prefetching:
        assert_accurate(task.plan(candidate)(args), operator.reference, *args, dim=dim)


def special_rows(n, dtype):
    x = randn(8, n, dtype=dtype)
    x[0] = -INF
    x[1, n // 2] = INF
    x[2, -1] = NAN
    x[3, :-1] = -INF
    x[4] = torch.finfo(dtype).min
    x[5] *= 5000
    x[6, 1:] = -INF
    return x


@pytest.mark.parametrize("dtype", FLOATS if ON_GPU else [torch.float32], ids=str)
@pytest.mark.parametrize("n, dim", [(16411, 1), (150, 0), (4200, 0)])
@pytest.mark.parametrize(
    "operator, options",
    [(family.SOFTMAX, (None, None, None)), (family.LOG_SOFTMAX, (None,)), (family.LOGSUMEXP, (False,))],
    ids=["softmax", "log_softmax", "logsumexp"],
)
def test_infinities_and_nan_stay_in_their_row(operator, options, n, dim, dtype):
    x = special_rows(n, dtype)
    if operator is family.LOG_SOFTMAX:
        x[5] /= 2  # or the result overflows float16
    x = x if dim == 1 else x.T.contiguous()
    args = x, (dim,) if operator is family.LOGSUMEXP else dim, *options
    for _, output in forced(operator, *args):
        assert_accurate(output, operator.reference, *args, dim=dim if output.ndim == 2 else None)


def test_leading_tiles_of_minus_infinity():
    x = torch.full((1, 131072), -INF, device=DEVICE)
    x[0, -1] = 0
    for _, y in forced(family.SOFTMAX, x, -1, None, None, None):
        assert torch.equal(y, (x == 0).float())


def test_long_fp16_row_is_summed_in_fp32():
    x = torch.zeros(1, 65537, dtype=torch.float16, device=DEVICE)
    for _, y in forced(family.SOFTMAX, x, -1, None, None, None):
        assert torch.equal(y, torch.full_like(x, 1 / 65537))


@pytest.mark.parametrize("kind", [torch.bool, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape, mask_shape, dim", [((2, 16408), (16408,), 1), ((2100, 24), (2100, 1), 0)])
def test_scale_and_mask_in_every_variant(shape, mask_shape, dim, kind):
    x, mask = randn(*shape, dtype=torch.float16), randn(*mask_shape)
    args = x, dim, None, -0.7, mask > 0 if kind == torch.bool else mask.to(kind)
    for _, y in forced(family.SOFTMAX, *args):
        assert_accurate(y, family.SOFTMAX.reference, *args, dim=dim)


@needs_gpu
@pytest.mark.parametrize("shape, dim", [((600, 50257), 1), ((8192, 1024), 0)])
def test_a_shared_row_that_runs_out_of_patience_does_the_work_itself(monkeypatch, shape, dim):
    monkeypatch.setattr(variants, "PATIENCE", 1)
    x = randn(*shape, dtype=torch.bfloat16)
    results = [y for candidate, y in forced(family.SOFTMAX, x, dim, None, None, None) if "shared" in candidate.variant]
    assert results
    for y in results:
        assert_accurate(y, torch.softmax, x, dim, dim=dim)


@needs_clusters
@pytest.mark.parametrize("name", ["softmax", "log_softmax.backward"])
@pytest.mark.parametrize("rows, odd, dim", [(3, 0, 1), (3, 5, 1), (300, 0, 1), (300, 5, 1), (200, 0, 0), (200, 5, 0)])
def test_clusters_of_every_size(name, rows, odd, dim):
    operator, sizes = operators()[name], set()
    for n in range(16392 + odd, 65536, 2048) if dim else range(520 + odd, 2048, 64):
        args = Job(operator, Workload((rows, n) if dim else (n, rows), torch.bfloat16, dim)).task().random_arguments()
        task = operator.task(args)
        for candidate in [one for one in task.candidates if "cluster" in one.variant][:2]:
            assert_accurate(task.plan(candidate)(args), operator.reference, *args, dim=dim)
            sizes.add(-(-n // candidate.calls[0].arguments["TILE"]))
    assert sizes >= {5, 6, 7, 8} or sizes >= set(range(9, 17))


def shared_plan(x, schedule):
    task = family.SOFTMAX.task((x, -1, None, None, None))
    plan = task.plan(next(candidate for candidate in task.candidates if schedule in candidate.variant))
    return lambda: plan((x, -1, None, None, None))


SHARING = ["shared", pytest.param("cluster", marks=needs_clusters)]


@needs_gpu
@pytest.mark.parametrize("schedule", SHARING)
def test_shared_rows_on_many_busy_streams(schedule):
    x, weights = randn(64, 500_000 if schedule == "shared" else 250_000), randn(4096, 4096)
    run, results = shared_plan(x, schedule), []
    torch.cuda.synchronize()
    for index in range(24):
        with torch.cuda.stream(torch.cuda.Stream(priority=-(index % 2))):
            weights @ weights
            results.append(run())
    torch.cuda.synchronize()
    for y in results:
        assert_accurate(y, torch.softmax, x, -1, dim=-1)


@needs_gpu
@pytest.mark.parametrize("schedule", SHARING)
def test_shared_rows_replay_in_a_graph(schedule):
    x = randn(40, 70_001)
    run, graph = shared_plan(x, schedule), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run()
    for _ in range(3):
        x.normal_(std=3)
        graph.replay()
        assert_accurate(y, torch.softmax, x, -1, dim=-1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["softmax", "softmax.backward", "logsumexp"])
def test_every_bucket_has_candidates_with_small_workspaces(name, dtype):
    for n in [1, 3, 257, 513, 1025, 2049, 4097, 8193, 65537, 2**20 + 1, 2**31 + 1]:
        for rows in [1, 3, 33, 1000, 100_001]:
            for shape, dim in [((rows, n), 1), ((n, rows), 0)]:
                task = Job(operators()[name], Workload(shape, dtype, dim)).task()
                assert "shared" not in task.candidates[0].variant
                for candidate in task.candidates:
                    buffers = [value for value in candidate.calls[0].arguments.values() if isinstance(value, Buffer)]
                    workspace = sum(buffer.numel() * buffer.element_size() for buffer in buffers)
                    assert workspace <= max(1 << 20, 0.01 * n * rows * dtype.itemsize), (shape, candidate.config)
