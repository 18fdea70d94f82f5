"""What the pair attention tests compare with: the formula as protein models write it, under autograd."""

from contextlib import contextmanager
from unittest import mock

import torch
from attention_helpers import HAS_HOPPER, assert_close, rounding_step
from built_ins import PAIR_ATTENTION, PAIR_ATTENTION_BACKWARD
from helpers import DEVICE, only_variant, randn

import kgen
from kgen.ops.attention import hopper
from kgen.ops.pair_attention import plain

VARIANTS = ["direct", "repacked"] + ["hopper"] * HAS_HOPPER
NAMES = "query", "key", "value", "bias", "mask", "gate"


@contextmanager
def only(variant):
    with (
        only_variant(PAIR_ATTENTION, variant),
        only_variant(PAIR_ATTENTION_BACKWARD, "direct" if variant == "hopper" else variant),
        mock.patch.object(hopper, "FEWEST_QUERIES", 0),
        mock.patch.object(plain, "FEWEST_IN_A_PART", 2),
    ):
        yield


def inputs(queries, keys, size=8, *, batch=1, rows=2, heads=1, dtype=torch.float16):
    own, other = (batch, rows, heads, queries, size), (batch, rows, heads, keys, size)
    shapes = {"query": own, "key": other, "value": other, "bias": (batch, 1, heads, queries, keys), "gate": own}
    mask = torch.rand(batch, rows, 1, 1, keys, device=DEVICE) > 0.2
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()} | {"mask": mask}


def plain_torch(query, key, value, bias=None, mask=None, gate=None, scale=None):
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, max(-1e9, torch.finfo(scores.dtype).min))
    elif mask is not None:
        scores = torch.where(mask == 0, scores, scores.float() + mask.float())
    out = scores.softmax(-1).to(value.dtype) @ value
    return out if gate is None else out * gate.sigmoid()


def widened(given):
    return {name: t.double() if torch.is_tensor(t) and t.is_floating_point() else t for name, t in given.items()}


def with_gradients(function, given, dout, fixed=("mask", "attn_mask")):
    """The result as `out`, and each gradient under its input's name."""
    leaves = {
        name: t.detach().requires_grad_() for name, t in given.items() if torch.is_tensor(t) and name not in fixed
    }
    out = function(**given | leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def check(given, dout=None):
    """Compares kgen's result and gradients with float64's, and returns them."""
    dtype = given["query"].dtype
    dout = randn(*given["query"].shape, dtype=dtype) if dout is None else dout
    actual, exact = with_gradients(kgen.pair_attention, given, dout), with_gradients(plain_torch, widened(given), dout)
    for name, result in actual.items():
        assert result.dtype == given.get(name, given["query"]).dtype
        assert_close(result, exact[name], name, rounding_step(dtype) * (1 if name == "out" else 2))
    return actual


def assert_as_accurate_as_torch(given, norms):
    """Within twice its error against float64, for the result and every gradient."""
    dout = torch.randn_like(given["query"])
    ours, theirs = with_gradients(kgen.pair_attention, given, dout), with_gradients(plain_torch, given, dout)
    for name, exact in with_gradients(plain_torch, widened(given), dout).items():
        for norm in norms:
            ratio = norm((ours[name] - exact).abs()) / norm((theirs[name] - exact).abs())
            assert ratio <= 2, f"{name}: {ratio:.2f} times torch's {norm.__name__} error"
