"""The rotary operator, against rotations as models write them."""

import pytest
import torch
from helpers import assert_accurate, needs_gpu, randn

from kgen.ops.rotary.op import Rotary, is_swapped

pytestmark = pytest.mark.usefixtures("deterministic")


def by_hand(x, cos, sin, pairs, adjacent, per_pair):
    """On [batch, heads, tokens, size]."""
    cos, sin = (table[:, None, :, : pairs * (2 - per_pair)] for table in (cos, sin))
    if per_pair:
        cos, sin = (one.repeat_interleave(2, -1) if adjacent else one.tile(2) for one in (cos, sin))
    x, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    if adjacent:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., pairs:], x[..., :pairs]], -1)
    return torch.cat([x * cos + turned * sin, rest], -1)


@pytest.mark.parametrize("dtype, size, pairs", [(torch.bfloat16, 64, 32), (torch.float32, 22, 7)], ids=str)
@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize("per_pair", [False, True])
def test_values_and_gradients(adjacent, per_pair, dtype, size, pairs):
    both, form = randn(2, 37, 5, size, dtype=dtype), (pairs, adjacent, per_pair)
    tensors = [one.transpose(1, 2).requires_grad_() for one in both.split([3, 2], 2)]
    tables, seeds = randn(2, 2, 37, 2 * pairs, dtype=dtype), [torch.randn_like(one) for one in tensors]

    def gradient(x, seed, *tables):
        return torch.autograd.grad(by_hand(x, *tables, *form), x, seed)[0]

    outs = Rotary.operator(*tensors, *tables, 1, *form, True, dtype)
    for x, seed, out, grad in zip(tensors, seeds, outs, torch.autograd.grad(outs, tensors, seeds), strict=True):
        assert_accurate(out, by_hand, x, *tables, *form, dim=-1)
        assert_accurate(grad, gradient, x, seed, *tables, dim=-1)
        assert out.transpose(1, 2).is_contiguous() and is_swapped(grad)


def test_strided_columns_wider_tables_and_one_gradient():
    q, k = (randn(1, 9, 2, 32, dtype=torch.float16)[..., ::2].requires_grad_() for _ in range(2))
    cos, sin = randn(2, 1, 9, 16)
    out = Rotary.operator(q, k, cos, sin, 2, 8, False, False, False, torch.float32)[1]
    wanted = by_hand(k.transpose(1, 2), cos, sin, 8, False, False).transpose(1, 2)
    torch.testing.assert_close(out, wanted)
    (dq, dk), exact = (torch.autograd.grad(one.sum(), (q, k), allow_unused=True) for one in (out, wanted))
    assert dq is None and dk.dtype == torch.float16
    torch.testing.assert_close(dk, exact[1], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "table, pairs, message", [((1, 4, 8), 4, "tokens"), ((3, 5, 8), 4, "batch"), ((1, 5, 8), 5, "do not fit")]
)
def test_tables_that_do_not_fit(table, pairs, message):
    with pytest.raises(ValueError, match=message):
        Rotary.operator(randn(2, 3, 5, 8), None, *randn(2, *table), 1, pairs, False, False, False, torch.float32)


@needs_gpu
def test_more_than_2_to_the_31_elements():
    q = torch.empty(3, 8192, 700, 128, dtype=torch.bfloat16, device="cuda").normal_()
    cos, sin = randn(2, 1, 8192, 128, dtype=torch.bfloat16)
    out = Rotary.operator(q, None, cos, sin, 2, 64, False, False, False, q.dtype)
    last = [one[-1:, -3:].transpose(1, 2) for one in (out, q)]
    assert_accurate(last[0], by_hand, last[1], cos[:, -3:], sin[:, -3:], 64, False, False, dim=-1)


def test_more_rows_than_32_bits_can_number_are_refused():
    query, table = randn(1, 1, 1, 2).expand(2, 2**20, 2**10, 2), randn(1, 2**10, 2)
    with pytest.raises(ValueError, match="at most"):
        Rotary.operator(query, None, table, table, 1, 1, False, False, False, torch.float32)
