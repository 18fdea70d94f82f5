"""FlexAttention in torch, for CPU tensors and for checking candidates. kgen.ops.attention.references has the manner."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.fusion.scores.evaluation import Evaluation
from kgen.fusion.scores.formula import GRADIENT, SCORE
from kgen.ops.attention.op import Attention
from kgen.ops.attention.references import WHOLE, Tile, weigh
from kgen.ops.flex_attention import block_masks
from kgen.primitives.attention.block_map import EMPTY, FULL, PARTIAL

_BY_QUERY = "query", "dout", "dlse", "out", "lse", "lse_rest"


class Corner(NamedTuple):
    """The queries from `first` to `end`, of one group of heads. By default, all of every group."""

    batch: int = 0
    kv_head: int = 0
    first: int = 0
    end: int | None = None
    heads: int = 0
    group: int = 0

    def of_queries(self, tensor: Tensor) -> Tensor:
        if self.end is None:
            return tensor
        return tensor[self.batch, None, self.kv_head * self.group :, self.first : self.end][:, : self.group]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor if self.end is None else tensor[self.batch, None, self.kv_head, None]

    def cut(self, call: Any) -> Any:
        given = {name: tensor for name in _BY_QUERY if (tensor := getattr(call, name, None)) is not None}
        parts = {name: self.of_queries(tensor) for name, tensor in given.items()}
        return replace(call, **parts, key=self.of_keys(call.key), value=self.of_keys(call.value))


ALL = Corner()


class Scores:
    """Of a call that has been cut down to the corner."""

    def __init__(self, call: Any, corner: Corner) -> None:
        firsts = corner.batch, corner.kv_head * corner.group, corner.first, 0
        region = WHOLE._replace(first_head=firsts[0] * corner.heads + firsts[1], first_token=corner.first)
        self.tile = Tile(Attention(call.query, call.key, call.value, None, None, call.seed, call.options), region)
        self.values = raw = self.tile.scores
        positions = [
            torch.arange(first, first + size, device=raw.device).view([-1 if dim == own else 1 for dim in range(4)])
            for own, (first, size) in enumerate(zip(firsts, raw.shape, strict=True))
        ]
        self.score, mask = call.closures()
        if self.score:
            self.evaluation = Evaluation(self.score.formula, self.score.values, positions, raw)
            self.values = self.evaluation[self.score.formula.result].to(raw.dtype).expand_as(raw)
        if mask:
            is_kept = Evaluation(mask.formula, mask.values, positions, raw)[mask.formula.result]
            kinds = _kinds(call, *positions)
            self.values = self.values.where((kinds == FULL.value) | ((kinds == PARTIAL.value) & is_kept), -math.inf)


def _kinds(call: Any, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    height, width = call.block_size
    columns = block_masks.map_shape(call)[-1]

    def rows_of(tensor: Tensor) -> Tensor:
        place = batch * (tensor.shape[0] > 1), head * (tensor.shape[1] > 1), query // height
        return tensor[tuple(index[..., 0] for index in place)]

    kinds = key.new_full((batch.numel(), head.numel(), query.numel(), columns + 1), EMPTY.value, dtype=torch.int8)
    for (counts, indices), kind in zip(block_masks.lists_of(call), (PARTIAL, FULL), strict=False):
        listed = rows_of(indices).long()
        is_live = torch.arange(listed.shape[-1], device=key.device) < rows_of(counts)[..., None]
        kinds = kinds.scatter(-1, listed.where(is_live & (listed >= 0) & (listed < columns), columns), kind.value)
    return kinds[..., key.flatten() // width]


def forward(call: Any, corner: Corner = ALL) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    scores = Scores(call, corner)
    weights, divisor, lse, rest = weigh(scores.values)
    out = (scores.tile.product(scores.tile.dropped(weights), scores.tile.v) / divisor).to(call.query.dtype)
    maxima = torch.nn.functional.pad(scores.values.detach(), (0, 1), value=-math.inf).amax(-1)
    return out, lse, rest if scores.score else None, maxima if getattr(call, "wants_maxima", False) else None


def backward(call: Any, corner: Corner = ALL) -> tuple[Tensor | None, ...]:
    scores, dout, lse = Scores(call, corner), call.dout, call.lse
    tile, delta = scores.tile, (dout.to(lse.dtype) * call.out).sum(-1) - (0 if call.dlse is None else call.dlse)
    shifted = scores.values - lse.masked_fill(lse == -math.inf, math.inf)[..., None]
    p = (shifted if call.lse_rest is None else shifted - call.lse_rest[..., None]).exp()
    ds, dcaptured = p * (tile.dropped(tile.product(dout, tile.v.mT)) - delta[..., None]), None
    if scores.score:
        ds, dcaptured = _through_score_mod(scores, ds, p != 0, call.wanted)
    gradients = tile.product(ds, tile.k) * tile.scale, tile.per_key(ds, tile.q) * tile.scale
    return *(one.to(call.query.dtype) for one in (*gradients, tile.per_key(tile.dropped(p), dout))), dcaptured


def _through_score_mod(scores: Scores, ds: Tensor, is_live: Tensor, wanted: Any) -> tuple[Tensor, Tensor | None]:
    (formula, tensors, *_), evaluation = scores.score, scores.evaluation
    evaluation.known[GRADIENT] = ds
    found = {node: evaluation[one].to(ds.dtype).where(is_live, 0) for node, one in formula.gradients(GRADIENT).items()}
    ends = [*accumulate((tensors[place].numel() for place in wanted), initial=0)]
    starts = {formula.tensors[place].name: start for place, start in zip(wanted, ends, strict=False)}
    sums = ds.new_zeros(ends[-1] + 1)
    for load, gradient in found.items():
        if load.op == "load" and load.value in starts:
            number, is_inside = evaluation.place(load)
            # In float64, since torch adds one term at a time.
            terms = gradient.where(is_inside, 0).double().flatten()
            sums = sums.double().index_add(0, (starts[load.value] + number).expand_as(ds).flatten(), terms)
    return found.get(SCORE, torch.zeros_like(ds)), sums[:-1].to(ds.dtype) if wanted else None
