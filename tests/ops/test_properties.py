"""Random shapes, strides, dims, dtypes and special values, on a random candidate."""

import built_ins as family
import torch
from helpers import DEVICE, FLOATS, assert_accurate
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

quick = settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def shapes(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=3))
    long = draw(st.sampled_from([1, 7, 8, 33, 200] + [2051, 8200] * (len(shape) < 2)))
    shape.insert(dim := draw(st.integers(0, len(shape))), long)
    return shape, dim if long > 200 else draw(st.integers(-len(shape), len(shape) - 1))


@st.composite
def views(draw, shape, dtype, special=False):
    """Any order in memory, with gaps, a shifted start or a repeated dimension."""
    strides, extent = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = extent * draw(st.sampled_from([1, 1, 1, 1, 2, 0]))
        extent = max(extent, strides[dim] * shape[dim] + draw(st.sampled_from([0, 0, 0, 3])))
    start = draw(st.sampled_from([0, 0, 1]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    memory = (torch.randn(start + extent, generator=generator) * draw(st.sampled_from([1, 10]))).to(DEVICE, dtype)
    for value in draw(st.lists(st.sampled_from([-torch.inf, torch.inf, torch.nan, 3e4, -3e4]), max_size=2 * special)):
        memory[draw(st.integers(0, len(memory) - 1))] = value
    return memory.as_strided(shape, strides, start)


def run_any_candidate(data, operator, *args):
    task = operator.task(args)
    return task.plan(task.candidates[data.draw(st.integers(0, len(task.candidates) - 1))])(args)


@quick
@given(st.data(), shapes(), st.sampled_from(FLOATS), st.sampled_from([None, 0.25, -1.0]), st.booleans())
def test_softmax(data, shape_and_dim, dtype, scale, masked):
    shape, dim = shape_and_dim
    x, mask = data.draw(views(shape, dtype, special=True)), None
    if masked:
        mask = data.draw(views([data.draw(st.sampled_from([size, 1])) for size in shape], dtype))
        mask = mask > -1 if data.draw(st.booleans()) else mask
    y = run_any_candidate(data, family.SOFTMAX, x, dim, None, scale, mask)
    assert y.is_contiguous()
    assert_accurate(y, family.SOFTMAX.reference, x, dim, None, scale, mask, dim=dim)


@quick
@given(st.data(), shapes(), st.sampled_from(FLOATS))
def test_log_softmax(data, shape_and_dim, dtype):
    shape, dim = shape_and_dim
    x = data.draw(views(shape, dtype, special=True))
    y = run_any_candidate(data, family.LOG_SOFTMAX, x, dim, None)
    # log(1 + small) is only as exact as the 1.
    assert_accurate(y, torch.log_softmax, x, dim, dim=dim, rounding_of=y.abs() + 1)


@quick
@given(st.data(), shapes(), st.sampled_from(FLOATS), st.booleans())
def test_logsumexp(data, shape_and_dim, dtype, keepdim):
    shape, dim = shape_and_dim
    dims = tuple({dim % len(shape), *data.draw(st.sets(st.integers(0, len(shape) - 1)))})
    x = data.draw(views(shape, dtype, special=True))
    y = run_any_candidate(data, family.LOGSUMEXP, x, dims, keepdim)
    assert_accurate(y, torch.logsumexp, x, dims, keepdim, rounding_of=y.abs() + 1)


@quick
@given(st.data(), shapes(), st.sampled_from(FLOATS))
def test_softmax_backward(data, shape_and_dim, dtype):
    shape, dim = shape_and_dim
    y, dy = data.draw(views(shape, dtype)).softmax(dim), data.draw(views(shape, dtype))
    dx = run_any_candidate(data, family.SOFTMAX_BACKWARD, y, dy, dim, dtype, None)
    terms = y.double() * 2 * dy.abs().amax(dim, keepdim=True)
    assert_accurate(dx, family.SOFTMAX_BACKWARD.reference, y, dy, dim, dtype, dim=dim, rounding_of=terms)
