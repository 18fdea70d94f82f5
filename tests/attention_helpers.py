"""What the attention tests compare with: SDPA's math backend, on a mask that is built one score at a time."""

import math
from contextlib import contextmanager
from unittest import mock

import torch
from built_ins import ATTENTION, ATTENTION_BACKWARD
from helpers import DEVICE, ON_GPU, only_variant, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kgen
from kgen.ops.attention import configs, hopper

HAS_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
VARIANTS = ["one_tile", "online", "split"] + ["hopper"] * HAS_HOPPER
LOOPING = VARIANTS[1:]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@contextmanager
def only(variant, backward=None):
    """Calls run the variant's first config, untuned, also on shapes for which it would not be worth timing."""
    with (
        only_variant(ATTENTION, variant),
        only_variant(ATTENTION_BACKWARD, backward or (variant if variant in ("hopper", "sliced") else "online")),
        mock.patch.multiple(configs, MOST_SPLIT_ROWS=math.inf, MOST_SPLIT_GROUPS=math.inf, FEWEST_SPLIT_KEYS=0),
        mock.patch.object(configs, "FEWEST_SLICED_ROWS", 0),
        mock.patch.object(hopper, "FEWEST_QUERIES", 0),
    ):
        yield


def qkv(queries, keys, size=16, *, batch=1, heads=1, kv_heads=None, value_size=None, dtype=torch.float16):
    kv = batch, kv_heads or heads, keys
    shapes = (batch, heads, queries, size), (*kv, size), (*kv, value_size or size)
    return [randn(*shape, dtype=dtype) for shape in shapes]


def band(queries, keys, length, is_causal=False, causal_align="top_left", window=None):
    left, right = window or (None, None)
    seen = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE)
    seen[:, max(length, 0) :] = False
    diagonal = min(length, keys) - queries if causal_align == "bottom_right" else 0
    if is_causal:
        seen = seen.tril(diagonal)
    if right is not None:
        seen = seen.tril(diagonal + right)
    return seen if left is None else seen.triu(diagonal - left)


def expected(
    q, k, v, attn_mask=None, scale=None, enable_gqa=False, softcap=None, kv_lengths=None, sinks=None, **diagonal
):
    """The output and the log-sum-exp."""
    queries, keys, wide = q.shape[-2], k.shape[-2], torch.promote_types(q.dtype, torch.float32)
    if kv_lengths is None:
        seen = band(queries, keys, keys, **diagonal)
    else:
        seen = torch.stack([band(queries, keys, length, **diagonal) for length in kv_lengths.tolist()])
        seen = seen.view(-1, *[1] * (q.ndim - 3), queries, keys)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen, attn_mask = seen & attn_mask, None
    bias = torch.zeros((), dtype=wide, device=DEVICE) if attn_mask is None else attn_mask.to(wide)
    bias = bias.where(seen, -math.inf)
    repeated = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3) if enable_gqa else k
    scores = q.to(wide) @ repeated.to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        bias = bias + softcap * torch.tanh(scores / softcap) - scores
    with sdpa_kernel(SDPBackend.MATH):
        out = sdpa(q.to(wide), k.to(wide), v.to(wide), bias, scale=scale, enable_gqa=enable_gqa)
    is_empty = (bias == -math.inf).all(-1, keepdim=True)
    lse = (scores + bias.masked_fill(is_empty, 0)).logsumexp(-1, keepdim=True).masked_fill(is_empty, -math.inf)
    if sinks is not None:
        lse, sinks = lse.clamp(min=-1e300 if wide == torch.float64 else -1e30), sinks.to(wide)[:, None, None]
        out, lse = out * (lse - sinks).sigmoid(), torch.logaddexp(lse, sinks)
    return out.to(q.dtype), lse.squeeze(-1).expand(out.shape[:-1])


def with_gradients(function, tensors, dout, dlse=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out, lse = function(*leaves)
    outputs, incoming = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
    incoming = [gradient.to(output.dtype) for gradient, output in zip(incoming, outputs, strict=True)]
    return [out.detach(), lse.detach(), *torch.autograd.grad(outputs, leaves, incoming)]


def rounding_step(dtype):
    """Float32 is summed in its own precision, which takes more of its steps."""
    return torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1)


def assert_close(actual, exact, name="out", eps=None):
    """The mean error is within `eps` of the mean size, and the largest within twice that of the largest."""
    assert actual.shape == exact.shape, name
    special = ~exact.isfinite()
    assert torch.equal(actual[special].double(), exact[special]), name
    eps = eps or rounding_step(actual.dtype)
    error, size = (value.masked_fill(special, 0).abs() for value in (actual.double() - exact, exact))
    if actual.numel():
        assert error.sum() <= eps * size.sum(), f"{name}: {error.sum() / size.sum() / eps:.3g} steps on average"
        assert error.max() <= 2 * eps * size.max(), f"{name}: {error.max() / size.max() / eps:.3g} steps at worst"


def check(q, k, v, attn_mask=None, *, through_lse=False, **options):
    """Compares kgen's output, log-sum-exp and gradients with float64's, and returns them."""
    additive = attn_mask is not None and attn_mask.is_floating_point()
    tensors, fixed = ([q, k, v, attn_mask], []) if additive else ([q, k, v], [attn_mask])
    shape = expected(q, k, v, attn_mask, **options)[0].shape
    incoming = randn(*shape, dtype=q.dtype), randn(*shape[:-1]) if through_lse else None
    actual = with_gradients(lambda *args: kgen.attention(*args, *fixed, return_lse=True, **options), tensors, *incoming)
    exact = with_gradients(lambda *args: expected(*args, *fixed, **options), [t.double() for t in tensors], *incoming)
    assert [result.dtype for result in actual] == [q.dtype, torch.float32, *(tensor.dtype for tensor in tensors)]
    for name, result, wanted in zip(["out", "lse", "dq", "dk", "dv", "dmask"], actual, exact, strict=False):
        # A gradient is a difference, of which one term comes from the rounded output.
        eps = 2 * rounding_step(q.dtype) if name.startswith("d") else None
        if name == "lse" and options.get("softcap") and q.dtype != torch.float32:
            eps = 2**-16  # the hardware's tanh
        assert_close(result, wanted, name, eps)
    return actual
