"""Packed and paged batches, and what the dense tests' reference makes of them, one sequence at a time."""

import math
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch
from attention_helpers import HAS_HOPPER, assert_close, expected, rounding_step, with_gradients
from helpers import DEVICE, only_variant, randn

import kgen
from kgen.autotune.operators.registry import operator_named

VARIANTS = ["split"] + ["hopper"] * HAS_HOPPER


@contextmanager
def only(variant):
    backward = "hopper" if variant == "hopper" else "online"
    with (
        only_variant(operator_named("varlen_attention"), variant),
        only_variant(operator_named("varlen_attention.backward"), backward),
    ):
        yield


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def offsets(lengths, first=0):
    return integers([*accumulate(lengths, initial=first)])


def packed(queries, keys, *, heads=2, kv_heads=1, size=16, value_size=None, dtype=torch.float16, first=0, spare=0):
    """The arguments up to max_seqlen_k. Tokens outside the offsets hold NaN."""
    tensors = []
    for lengths, count, width in (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size or size):
        tokens = torch.full((first + sum(lengths) + spare, count, width), math.nan, dtype=dtype, device=DEVICE)
        tokens[first : first + sum(lengths)] = randn(sum(lengths), count, width)
        tensors.append(tokens)
    return [*tensors, offsets(queries, first), offsets(keys, first), max(queries, default=0), max(keys, default=0)]


def by_sequences(q, k, v, cu_q, cu_k, kv_lengths=None, **options):
    """The output and the log-sum-exp."""
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = torch.full(q.shape[1::-1], -math.inf, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    if (sinks := options.get("sinks")) is not None:
        lse = sinks.to(lse.dtype)[:, None].expand_as(lse).clone()
    for place, ((a, b), (c, d)) in enumerate(zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)):
        d = d if kv_lengths is None else c + int(kv_lengths[place])
        if a < b and c < d:
            own = (tensor.transpose(0, 1) for tensor in (q[a:b], k[c:d], v[c:d]))
            found = expected(*own, enable_gqa=True, causal_align="bottom_right", **options)
            out[a:b], lse[:, a:b] = found[0].transpose(0, 1), found[1]
    return out, lse


def check(q, k, v, *rest, sinks=None, through_lse=False, **options):
    """Compares kgen's output, log-sum-exp and gradients with float64's, and returns them."""
    tensors = [q, k, v] + [sinks] * (sinks is not None)
    incoming = randn(*q.shape[:2], v.shape[-1], dtype=q.dtype), randn(*q.shape[1::-1]) if through_lse else None

    def ours(q, k, v, sinks=None):
        return kgen.varlen_attention(q, k, v, *rest, sinks=sinks, return_lse=True, **options)

    def theirs(q, k, v, sinks=None):
        return by_sequences(q, k, v, *rest[:2], sinks=sinks, **options)

    actual = with_gradients(ours, tensors, *incoming)
    exact = with_gradients(theirs, [tensor.double() for tensor in tensors], *incoming)
    for name, result, wanted in zip(["out", "lse", "dq", "dk", "dv", "dsinks"], actual, exact, strict=False):
        # A sink's gradient is one sum of terms of both signs.
        eps = (4 if name == "dsinks" else 2) * rounding_step(q.dtype) if name.startswith("d") else None
        assert_close(result, wanted, name, 2**-16 if name == "lse" and q.dtype != torch.float32 else eps)
    return actual


def paged(tokens, lengths, page_size, *, seed=0, spare_pages=3):
    """A cache of these packed tokens in shuffled pages, and its table. All that is unused holds NaN or a bad page."""
    counts = [-(-length // page_size) for length in lengths]
    order = torch.randperm(sum(counts) + spare_pages, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    cache = torch.full((len(order), page_size, *tokens.shape[1:]), math.nan, dtype=tokens.dtype, device=DEVICE)
    table = torch.full((len(lengths), max(counts) + 2), 2**31 - 1, dtype=torch.int32, device=DEVICE)
    for row, pages, own in zip(table, order[: sum(counts)].split(counts), tokens.split(lengths), strict=True):
        row[: len(pages)] = pages
        place = torch.arange(len(own), device=DEVICE)
        cache[pages[place // page_size], place % page_size] = own
    return cache, table


def check_paged(queries, lengths, page_size=16, *, shape=None, relaid=lambda cache: cache, **options):
    q, k, v, cu_q, cu_k, *most = packed(queries, lengths, **shape or {})
    (k_cache, table), (v_cache, _) = paged(k, lengths, page_size), paged(v, lengths, page_size)
    pages = {"kv_lengths": integers(lengths), "block_table": table}
    found = kgen.varlen_attention(
        q, relaid(k_cache), relaid(v_cache), cu_q, None, *most, return_lse=True, **pages, **options
    )
    out, lse = by_sequences(q.double(), k.double(), v.double(), cu_q, cu_k, **options)
    assert_close(found[0], out)
    assert_close(found[1], lse, "lse", 2**-16)
