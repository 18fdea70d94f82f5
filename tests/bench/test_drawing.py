"""The cases of `kgen bench --random`."""

import math
from collections import Counter

import pytest
import torch

from kgen.bench.drawing import DRAWABLE, MIB, draw_jobs

SOFTMAXES = ["softmax", "log_softmax", "logsumexp"]


def texts(*args, **kwargs):
    return [f"{job.operator.name} {job.workload}" for job in draw_jobs(*args, **kwargs)]


def test_a_seed_gives_the_same_cases_everywhere():
    assert texts(["attention.backward", "softmax.backward"], 2) == [
        "softmax.backward fp16 70x3395x256 dim=1",
        "softmax.backward bf16 2x8x1324x1324",
        "attention.backward fp16 6x14x2x4252x4252x64 layout=transposed",
        "attention.backward bf16 12x8x8x5075x5075x256 is_causal layout=transposed",
    ]


def test_more_cases_only_add_to_fewer_and_another_seed_gives_others():
    assert texts(SOFTMAXES, 45, 3)[:14] == texts(SOFTMAXES[::-1], 7, 3)
    assert not set(texts(SOFTMAXES, 7, 3)) & set(texts(SOFTMAXES, 7, -3))


def test_a_familys_cases_are_dealt_among_its_operators_and_their_backward_passes():
    jobs = draw_jobs(SOFTMAXES, 60)
    assert list(Counter(job.operator.name for job in jobs).values()) == [20] * 6
    assert [job.workload for job in jobs[::2]] == [job.workload for job in jobs[1::2]]
    assert {job.operator.name.removesuffix(".backward") for job in draw_jobs([], 3)} == set(DRAWABLE)


def test_softmax_cases_are_large_and_varied():
    cases = [job.workload for job in draw_jobs(["softmax.backward"], 400)]
    sizes = [math.prod(case.shape) * case.dtype.itemsize / MIB for case in cases]
    assert sum(size >= 32 for size in sizes) >= 380 and max(sizes) < 600
    assert {case.options.get("layout") for case in cases} == {None, "transposed", "channels_last", "padded", "sliced"}
    assert {case.dim for case in cases} == {-1, 0, 1} and len({case.dtype for case in cases}) == 3
    assert sum(case.dim == -1 and case.shape[-1] < 64 and case.shape[-1] % 8 > 0 for case in cases) > 20


def test_attention_cases_have_each_head_size_and_take_milliseconds():
    cases = [job.workload for job in draw_jobs(["attention.backward"], 240)]
    for case in cases:
        batch, heads, _, queries, keys, size = case.shape
        operations = (2 if "is_causal" in case.options else 4) * batch * heads * queries * keys * size
        assert 0.05 <= operations / 600e9 <= 5, case
    sizes = Counter(case.shape[-1] for case in cases[:12])
    assert (sizes[64], sizes[128], sizes[256]) == (4, 5, 2)


@pytest.mark.parametrize("small", [True, False])
def test_every_case_is_one_that_its_operator_takes(small):
    for job in draw_jobs([], 20, 1, small=small):
        assert not job.task().is_empty and (not small or job.largest_tensor().numel() <= 1 << 15), job.workload


def test_dtypes_narrow_the_draw():
    dtypes = [torch.float32, torch.float16]
    assert {job.workload.dtype for job in draw_jobs(["softmax", "attention"], 20, 0, dtypes)} == set(dtypes)
    assert texts(["softmax"], 9, 0, dtypes) == texts(["softmax"], 9, 0, dtypes[::-1])
