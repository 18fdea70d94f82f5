"""The inputs on which candidates are checked and timed."""

import math
from typing import Any

import torch
from torch import Tensor

from kgen.fusion.scores.formula import is_plain
from kgen.ops.attention.checking import SCORES_IN_A_CORNER, tame_scores
from kgen.ops.attention.checking import held_to_its_precision as held_to_its_precision
from kgen.ops.flex_attention import block_masks, references
from kgen.ops.flex_attention.references import ALL, Corner
from kgen.strides import memory_of

# A user's own mask may be very sparse at a great length, where a causal one would take minutes.
MOST_KEYS_SEEN = 4096


def condition(call: Any) -> None:
    """Captured floats are positive, as a logarithm or a divisor needs. Integers are 0, or 1 if they may divide."""
    tame_scores(call.query, call.options)
    closures = [one for one in call.closures() if one]
    divides = any(node.op in ("fmod", "quotient", "div") for one in closures for node in one.formula.nodes)
    for memory in map(memory_of, call.captured):
        if memory.is_floating_point():
            memory.abs_().div_(8).add_(0.25)
        else:
            memory.fill_(int(divides or memory.dtype == torch.bool))
    if call.counts is not None:
        _fill_blocks(call)


def _fill_blocks(call: Any) -> None:
    """A causal window. Its blocks are full, unless the mask_mod may be all that keeps an index inside its tensor."""
    rows, columns = block_masks.map_shape(call)[2:]
    score, lists = call.closures()[0], block_masks.lists_of(call)
    loads = [node for node in (score.formula.nodes if score else ()) if node.op == "load"]
    has_full = len(lists) == 2 and all(is_plain(index) for load in loads for index in load.args)
    for (counts, indices), is_full in zip(lists, (False, True), strict=False):
        width, device = indices.shape[-1], indices.device
        last = (torch.arange(counts.shape[-1], device=device) + columns - rows).clamp(0, columns - 1)
        seen = (last + 1).clamp(max=columns if rows == 1 else 1 + MOST_KEYS_SEEN // call.block_size[1])
        count = (seen - 1) * has_full if is_full else seen.clamp(max=1 if has_full else columns)
        _write(counts, count.clamp(max=width))
        last = (torch.arange(indices.shape[-2], device=device) + columns - rows).clamp(0, columns - 1)
        _write(indices, (last[:, None] - int(is_full) - torch.arange(width, device=device)).clamp(min=0))


def _write(tensor: Tensor, values: Tensor) -> None:
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[once] = values.expand_as(tensor)[once]


def corners(call: Any) -> list[Corner]:
    """The first queries of the first group of heads, and the last ones of the last."""
    (batch, heads, queries, _), (_, kv_heads, keys, _) = call.query.shape, call.key.shape
    if batch * heads * queries * keys <= SCORES_IN_A_CORNER:
        return [ALL]
    count = min(queries, max(1, SCORES_IN_A_CORNER // (heads // kv_heads * keys)))
    first = Corner(end=count, heads=heads, group=heads // kv_heads)
    return [first, first._replace(batch=batch - 1, kv_head=kv_heads - 1, first=queries - count, end=queries)]


def set_lse(call: Any) -> None:
    """A score_mod may give any scores, so only the true lse keeps the weights finite.

    It is found for the last corner. The other queries count as seeing no keys, so that corner makes every gradient.
    """
    corner = corners(call)[-1]
    out, lse, rest, _ = references.forward(corner.cut(call), corner)
    call.lse.fill_(-math.inf)
    corner.of_queries(call.out).copy_(out)
    corner.of_queries(call.lse).copy_(lse)
    if rest is not None:
        corner.of_queries(call.lse_rest.zero_()).copy_(rest)


def gives_nan(call: Any) -> bool:
    """Whether the made-up tensors are no good for the score_mod. Then only dQ is checked."""
    values = (references.Scores(corner.cut(call), corner).values for corner in corners(call))
    return call.score_mod is not None and not all(bool((one < math.inf).all()) for one in values)
