"""What the FlexAttention tests compare with: the user's functions, run by torch on whole tensors in float64."""

import math
from contextlib import contextmanager

import torch
from attention_helpers import assert_close, rounding_step
from attention_helpers import only as only_dense
from helpers import DEVICE, only_variant, randn
from torch.nn.attention.flex_attention import create_block_mask

import kgen
from kgen.autotune.operators.registry import operator_named


@contextmanager
def only(variant):
    backward = variant if variant in ("hopper", "sliced") else "online"
    with (
        only_dense(variant),
        only_variant(operator_named("flex_attention"), variant),
        only_variant(operator_named("flex_attention.backward"), backward),
    ):
        yield


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def blocks_of(mask_mod, q, k, size=128, *, by_batch=False, by_head=False):
    batch, heads = q.shape[0] if by_batch else None, q.shape[1] if by_head else None
    return create_block_mask(mask_mod, batch, heads, q.shape[2], k.shape[2], DEVICE, size)


def exact(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """The output and the log-sum-exp."""
    q, k, v = (one.double().repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    places = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in scores.shape), indexing="ij")
    seen = torch.ones_like(scores, dtype=torch.bool) & (True if mask_mod is None else mask_mod(*places))
    if score_mod is not None:
        scores = scores * 0 + score_mod(scores.clone(), *places)
    scores = scores.where(seen, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    return scores.softmax(-1).masked_fill(is_empty, 0) @ v, scores.logsumexp(-1).masked_fill(
        is_empty[..., 0], -math.inf
    )


def check(q, k, v, score_mod=None, block_mask=None, *, learned=(), mask_mod=None, attend=None, **options):
    """Compares the output, the log-sum-exp and every gradient. `learned` are the captured tensors that want one."""
    q, k, v = leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    attend = attend or kgen.flex_attention
    found = attend(q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True, **options)
    wanted = exact(q, k, v, score_mod, mask_mod or getattr(block_mask, "mask_mod", None), **options)
    incoming = randn(*found[0].shape, dtype=q.dtype), randn(*found[1].shape)
    found, wanted = (
        [*outputs, *torch.autograd.grad(outputs, [*leaves, *learned], [*map(torch.Tensor.to, incoming, outputs)])]
        for outputs in (found, wanted)
    )
    names = ["out", "lse", "dq", "dk", "dv", *["dcaptured"] * len(learned)]
    for name, result, reference in zip(names, found, wanted, strict=True):
        steps = {"out": 1, "dcaptured": 4}.get(name, 2)
        assert_close(
            result.detach(),
            reference.detach().double(),
            name,
            2**-15 if name == "lse" else steps * rounding_step(q.dtype),
        )
    return found
