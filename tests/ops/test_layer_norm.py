from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusion_helpers import assert_same, every_schedule, with_gradients
from helpers import ON_GPU, assert_accurate, randn

import kgen

pytestmark = pytest.mark.usefixtures("deterministic")


def torchs(place, *args):
    return with_gradients(F.layer_norm, *args)[place].flatten()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32][: 3 if ON_GPU else 1])
@pytest.mark.parametrize("shape", [(37, 197), (3 if ON_GPU else 2, 8200)])
def test_every_schedule(shape, dtype):
    args = randn(*shape, dtype=dtype) + 3, shape[1:], randn(shape[1], dtype=dtype), randn(shape[1], dtype=dtype)
    for _, found in every_schedule(lambda: with_gradients(kgen.layer_norm, *args), every_config=True):
        for place, own in enumerate(found):
            assert_accurate(own.flatten(), partial(torchs, place), *args, dim=0)


@pytest.mark.parametrize("has_weight, has_bias", [(True, True), (True, False), (False, True), (False, False)])
def test_options_and_several_dimensions(has_weight, has_bias):
    x, weight, bias = randn(5, 2, 3, 8).transpose(0, 1), randn(3, 8), randn(3, 8)
    args = x, (3, 8), weight if has_weight else None, bias if has_bias else None, 0.1
    for _ in range(3):  # the last is a replay
        assert_same(kgen.layer_norm, *args, function=F.layer_norm)
    assert kgen.layer_norm(*args).is_contiguous()


@pytest.mark.parametrize("shape", [(0, 8), (1, 8), (8,), (4, 1)])
def test_small_shapes(shape):
    assert_same(kgen.layer_norm, randn(*shape), shape[-1:], None, randn(shape[-1]), 1.0, function=F.layer_norm)


@pytest.mark.parametrize(
    "args, error, message",
    [
        ((randn(2, 8), 4), ValueError, "is not the end"),
        ((randn(2, 8), 8, randn(1)), ValueError, "weight must have the shape"),
        ((randn(2, 8).double(), 8), TypeError, "not torch.float64"),
        ((randn(2, 8), 8, None, None, "small"), TypeError, "eps must be a number"),
        (([1.0], 1), TypeError, "input must be a tensor"),
    ],
)
def test_bad_arguments(args, error, message):
    with pytest.raises(error, match=message):
        kgen.layer_norm(*args)
