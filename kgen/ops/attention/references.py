"""Attention in torch, for CPU tensors and for checking candidates.

Like any fused attention, it keeps scores in float32 and rounds only the factors of each product. So its own error
against float64 is a fair measure for a kernel's.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.ops.attention.options import Options
from kgen.ops.attention.problems import dropout_threshold
from kgen.primitives.attention import dropout

ALL = slice(None)


class Region(NamedTuple):
    """Asks for the outputs at these queries and keys only, of tensors that were cut out from head `first_head` on."""

    first_head: int = 0
    queries: slice = ALL
    keys: slice = ALL
    first_token: int = 0
    """Of a sequence that was cut out of a packed batch."""


WHOLE = Region()


class Tile:
    """The scores of some queries against some keys, with the factors that go with them."""

    def __init__(self, call: Any, region: Region) -> None:
        query, key, value, mask, lengths, seed, options, *_ = call
        self._dtype, self._options = query.dtype, options
        self._heads = key.shape[-3], query.shape[-3] // max(key.shape[-3], 1)
        self.scale = options.scale_for(query.shape[-1])
        queries, keys = query.shape[-2], key.shape[-2]
        i = torch.arange(queries, device=query.device)[region.queries, None]
        j = torch.arange(keys, device=query.device)[None, region.keys]
        seen = is_seen(
            i, j, queries, keys if lengths is None else lengths.clamp(0, keys)[..., None, None, None], options
        )
        token = i + region.first_token
        self.kept = None if seed is None else _kept(token, j, query.shape[:-2], region.first_head, seed, options)

        unseen = ~seen.any(-2)[..., None]
        self.q = query[..., region.queries, :]
        self.k, self.v = (tensor[..., region.keys, :].masked_fill(unseen, 0) for tensor in (key, value))
        self.capped = self.product(self.q, self.k.mT) * self.scale
        if options.softcap is not None:
            self.capped = options.softcap * torch.tanh(self.capped / options.softcap)
        scores = self.capped
        if mask is not None:
            mask = mask.expand(*mask.shape[:-2], queries, keys)[..., region.queries, region.keys]
            scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
        self.scores = scores.where(seen, -math.inf)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """Of a tensor for each query head and one for each key head."""
        return (self._packed(left) @ self._factor(right)).reshape(*left.shape[:-1], right.shape[-1])

    def per_key(self, tile: Tensor, rows: Tensor) -> Tensor:
        """tile.T @ rows, summed over each group."""
        return self._packed(tile).transpose(-2, -1) @ self._packed(rows)

    def _packed(self, tensor: Tensor) -> Tensor:
        (kv_heads, group), (*batch, _, rows, columns) = self._heads, tensor.shape
        return self._factor(tensor).reshape(*batch, kv_heads, group * rows, columns)

    def dropped(self, tile: Tensor) -> Tensor:
        return tile if self.kept is None else tile.where(self.kept, 0) * self._options.boost

    def _factor(self, tensor: Tensor) -> Tensor:
        return factor(tensor, self._dtype, self._options.tf32)


def factor(tensor: Tensor, dtype: torch.dtype, tf32: bool) -> Tensor:
    """Rounded as for the tensor cores, in the type in which they sum."""
    tensor = tensor.to(dtype)
    if tf32 and dtype == torch.float32:  # cuBLAS does so only for some shapes
        rounded = ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        return tensor + (rounded - tensor).detach() if tensor.requires_grad else rounded
    return tensor.to(torch.promote_types(dtype, torch.float32))


def weigh(scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weights, their divisor, the log-sum-exp, and its rounding error. A row of -inf weighs 0."""
    lowest = torch.finfo(scores.dtype).min
    row_max = torch.nn.functional.pad(scores.detach(), (0, 1), value=lowest).amax(-1, keepdim=True)
    weights = (scores - row_max).exp()
    row_sum = weights.sum(-1, keepdim=True)
    divisor = row_sum.masked_fill(row_sum == 0, 1)
    lse = row_max + divisor.log()
    rest = (row_max - lse + divisor.log()).detach()
    return weights, divisor, lse.masked_fill(row_sum == 0, -math.inf).squeeze(-1), rest.squeeze(-1)


def forward(call: Any, region: Region = WHOLE) -> tuple[Tensor, Tensor, Tensor | None]:
    tile = Tile(call, region._replace(keys=ALL))
    scores, keys = tile.scores, tile.scores.shape[-1]
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights, divisor, lse, rest = weigh(scores)
    weights = weights[..., :keys]
    out = (tile.product(tile.dropped(weights), tile.v) / divisor).to(call.query.dtype)
    return out, lse, rest if call.mask is not None and call.mask.is_floating_point() else None


def backward(call: Any, region: Region = WHOLE) -> tuple[Tensor | None, ...]:
    dout, lse, lse_rest, mask, options = call.dout, call.lse, call.lse_rest, call.mask, call.options
    delta = (dout.to(lse.dtype) * call.out).sum(-1) - (0 if call.dlse is None else call.dlse)
    shift = lse.masked_fill(lse == -math.inf, math.inf)

    def gradients(part: Region) -> tuple[Tile, Tensor, Tensor, Tensor]:
        """The weights, and the gradients of the masked scores and of the products."""
        tile, rows = Tile(call, part), (..., part.queries, None)
        p = (tile.scores - shift[rows] - (0 if lse_rest is None else lse_rest[rows])).exp()
        # A batched gradient cannot be sliced whole.
        own_dout, own_delta = (dout, delta.unsqueeze(-1)) if part.queries == ALL else (dout[*rows[:2], :], delta[rows])
        ds = p * (tile.dropped(tile.product(own_dout, tile.v.mT)) - own_delta)
        return tile, p, ds, ds if options.softcap is None else ds * (1 - (tile.capped / options.softcap) ** 2)

    tile, _, _, dproducts = gradients(region._replace(keys=ALL))
    dq = tile.product(dproducts, tile.k) * tile.scale
    tile, p, ds, dproducts = gradients(region._replace(queries=ALL))
    dk, dv = tile.per_key(dproducts, tile.q) * tile.scale, tile.per_key(tile.dropped(p), dout)
    dmask = (
        ds.sum_to_size(*mask.shape[:-1], ds.shape[-1]).to(mask.dtype) if call.wants_dmask and mask is not None else None
    )
    dsinks = None
    if call.sinks is not None:
        dsinks = -(call.sinks.to(lse.dtype)[:, None] - shift - (0 if lse_rest is None else lse_rest)).exp() * delta
        dsinks = dsinks if region.queries == ALL else dsinks[..., region.queries]
    return *(gradient.to(call.query.dtype) for gradient in (dq, dk, dv)), dmask, dsinks


def is_seen(i: Tensor, j: Tensor, queries: int, length: Tensor | int, options: Options) -> Tensor:
    diagonal = i + (length - queries if options.bottom_right else 0)
    seen = (j < length) & (i >= 0)
    if options.left is not None:
        seen = seen & (diagonal - j <= options.left)
    if options.right is not None:
        seen = seen & (j - diagonal <= options.right)
    return seen


def _kept(i: Tensor, j: Tensor, heads: torch.Size, first_head: int, seed: Tensor, options: Options) -> Tensor:
    """kgen.primitives.attention.dropout, in the low 32 bits of int64."""
    word, first, second = 0xFFFFFFFF, dropout.FIRST.value, dropout.SECOND.value

    def mix(x: Tensor) -> Tensor:
        x = x & word
        x = (x ^ (x >> 16)) * first & word
        x = (x ^ (x >> 15)) * second & word
        return x ^ (x >> 16)

    head = torch.arange(first_head, first_head + heads.numel(), device=seed.device).view(*heads, 1, 1)
    x = (mix(mix(head ^ seed) + i) ^ mix(j + (seed >> 32))) * first & word
    return ((x ^ (x >> 15)) * second & word) >> (32 - dropout.DRAW_BITS.value) >= dropout_threshold(options)
