"""Pair attention in torch, for CPU tensors and for checking candidates. It rounds as attention's reference does."""

import math
from typing import Any

import torch
from torch import Tensor

from kgen.ops.attention.options import Options
from kgen.ops.attention.references import factor, weigh
from kgen.primitives.attention.pairs import PADDED


def _scores(call: Any) -> Tensor:
    query, key, bias, mask, options = call.query, call.key, call.bias, call.mask, call.options
    scores = _product(query, key.mT, options) * options.scale_for(query.shape[-1])
    if bias is not None:
        scores = scores + bias
    if mask is None:
        return scores
    if mask.is_floating_point():
        # In float32 even for float64, where a mask of -1e9 would not swallow the scores.
        return torch.where(mask == 0, scores, scores.float() + mask.float())
    return scores.where(mask, PADDED.value)


def _product(left: Tensor, right: Tensor, options: Options) -> Tensor:
    return factor(left, right.dtype, options.tf32) @ factor(right, right.dtype, options.tf32)


def forward(call: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, divisor, lse, rest = weigh(_scores(call))
    out = _product(weights, call.value, call.options) / divisor
    return (out if call.gate is None else out * call.gate.to(out.dtype).sigmoid()).to(call.query.dtype), lse, rest


def backward(call: Any, only_dbias: bool = False) -> list[Tensor]:
    """delta is put right once, as in the kernels. That matters when `out` and `lse` are random."""
    query, key, value, bias, mask, gate, options, dout, out, lse, lse_rest, wants_dbias = call
    parts, shift = dout.to(lse.dtype) * out, lse.masked_fill(lse == -math.inf, math.inf)
    do = dout if gate is None else (dout * gate.to(lse.dtype).sigmoid()).to(dout.dtype)
    p = (_scores(call) - shift[..., None] - lse_rest[..., None]).exp()
    kept = p if mask is None or mask.is_floating_point() else p.where(mask, 0)
    first_ds = kept * (_product(do, value.mT, options) - parts.sum(-1, keepdim=True))
    shortfall = first_ds.sum(-1, keepdim=True)
    ds = first_ds - kept * shortfall
    dbias = [ds.sum(1, keepdim=True).to(bias.dtype)] if wants_dbias and bias is not None else []
    if only_dbias:
        return dbias
    scale = options.scale_for(query.shape[-1])
    dq = _product(first_ds, key, options) - shortfall * _product(kept, key, options)
    wide = [dq * scale, _product(ds.mT, query, options) * scale, _product(p.mT, do, options)]
    wide += [] if gate is None else [parts * (-gate.to(lse.dtype)).sigmoid()]
    return [*(gradient.to(query.dtype) for gradient in wide), *dbias]
