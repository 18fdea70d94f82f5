# Rendered from kgen/templates/linear_cross_entropy.py.jinja by `kgen generate`. Do not edit.
"""The kernels around the matrix products of a linear cross-entropy, for float16 logits.

A row kernel takes a chunk of logits, [tokens, pitch], whose first token is `start`. If it is RAGGED, the columns from
`classes` on hold -inf. With score = softcap * tanh((logit + bias) * scale / softcap), e for `label_smoothing` and w for
`weight`:

    loss = (1 - e) w[label] (lse - score[label]) + e mean(w (lse - score)) + z_loss lse^2
    dscore = softmax(score) ((1 - e) w[label] + e mean(w) + 2 z_loss lse) - e w / classes - (1 - e) w[label] one_hot

It writes each token's loss, and with GRADIENTS it writes the gradient over the logits. That is *boosted*: multiplied by
a power of two that keeps it in the middle of float16's range. The boost, `scale` and the mean's divisor are all left to
one float32 factor, the *unit*, by which the last kernel multiplies the products.

Since the logits are overwritten, no program reads outside its own tiles. The one that has the label reads that logit
before it writes anything, and corrects that one gradient afterwards, so no other element pays for the one-hot.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives import cluster, maths, online_softmax, slots, smoothing, tiles
from kgen.primitives.assertions import require
from kgen.primitives.rounding import narrowed

COUNTS = ["classes", "start", "tokens", "target_stride", "ignore_index", "dy_stride", "is_mean"]
STRIDED = ["target", "dy"]
# The places in `survey`.
BOOST, MEAN_WEIGHT, DIVISOR = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Tile(NamedTuple):
    first: Any
    lanes: Any
    """Its columns, counted from `first`. The two are added to a pointer in turn, so that a thread keeps one address."""
    live: Any
    """Up to the pitch, so that all accesses are 16 bytes wide."""
    is_class: Any


class Token(NamedTuple):
    label: Any
    """0 if the token is ignored."""
    is_kept: Any
    score: Any
    weight: Any
    """The label's."""
    incoming: Any
    """The boosted gradient of its loss, which is 0 if it is ignored."""
    mean_weight: Any


@triton.jit
def finite_sizes(values):
    return tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0)


@triton.jit(debug=True, do_not_specialize=COUNTS, do_not_specialize_on_alignment=STRIDED)  # `debug` keeps the assertion
def linear_cross_entropy_survey_fp16(
    unit, tokens: tl.int64, classes, is_mean, scale, z_loss,
    target, target_stride: tl.int64, ignore_index: tl.int64, weight, dy, dy_stride: tl.int64, survey,
    DEPTH: tl.constexpr,
):
    """One program checks the labels, and finds what depends on all the tokens or on all the classes."""
    lanes, zeros = tl.arange(0, DEPTH), tl.zeros([DEPTH], tl.float32)
    divisors, kept, largest_dy = zeros, zeros, zeros
    for first in range(0, tokens, DEPTH):
        index = first + lanes.to(tl.int64)
        label = tl.load(target + index * target_stride, index < tokens, ignore_index)
        is_kept, is_class = label != ignore_index, (label >= 0) & (label < classes)
        require(is_class | ~is_kept, "kgen.linear_cross_entropy: a target is neither a class nor ignore_index")
        kept += is_kept.to(tl.float32)
        if weight is not None:
            divisors += tl.load(weight + label, is_kept & is_class, 0.0)
        if dy is not None:
            largest_dy = tl.maximum(largest_dy, finite_sizes(tl.load(dy + index * dy_stride, is_kept, 0.0)))
    count = tl.sum(kept)
    if weight is not None:
        sums, largest = zeros, zeros
        for first_class in range(0, classes, DEPTH):
            weights = tl.load(weight + first_class + lanes, first_class + lanes < classes, 0.0)
            sums, largest = sums + weights, tl.maximum(largest, finite_sizes(weights))
        divisor, mean_weight, bound = tl.sum(divisors), tl.sum(sums) / classes, tl.max(largest)
    else:
        divisor, mean_weight, bound = count, 1.0, 1.0
    bound = tl.maximum(bound, 64 * z_loss)  # for a logsumexp of 32
    if dy is not None:
        bound *= tl.max(largest_dy)
    # The boost brings the bound to between 2^8 and 2^9. A probability of 2^-22 is then still a normal float16.
    exponent = tl.minimum(tl.maximum((bound.to(tl.int32, bitcast=True) >> 23) - 127, -64), 64)
    boost = ((127 + 8 - exponent) << 23).to(tl.float32, bitcast=True)
    divisor = tl.where(is_mean != 0, divisor, 1.0)
    tl.store(survey + BOOST, boost)
    tl.store(survey + MEAN_WEIGHT, mean_weight)
    tl.store(survey + DIVISOR, divisor)
    # With every token ignored a mean is NaN, but its gradients are 0, as in torch.
    tl.store(unit, tl.where(count > 0, (1.0 if scale is None else scale) / boost / divisor, 0.0))


@triton.jit
def tile_at(first, pitch, classes, RAGGED: tl.constexpr, TILE: tl.constexpr):
    lanes = tl.arange(0, TILE)[None, :]
    return Tile(first, lanes, lanes < pitch - first, lanes < (classes if RAGGED else pitch) - first)


@triton.jit
def scores_of(row, first, lanes, live, bias, scale, softcap, EVICT: tl.constexpr):
    scores = tl.load(row + first + lanes, live, -float("inf"), eviction_policy=EVICT).to(tl.float32)
    if bias is not None:
        scores += tl.load(bias + first + lanes, live, 0.0).to(tl.float32)
    if scale is not None:
        scores *= scale
    if softcap is not None:
        scores = softcap * maths.tanh(scores * (1 / softcap))
    return scores


@triton.jit
def read(row, tile, bias, scale, softcap, EVICT: tl.constexpr):
    scores = scores_of(row, tile.first, tile.lanes, tile.live, bias, scale, softcap, EVICT)
    if scale is not None or softcap is not None:  # they spoil the padding
        scores = tl.where(tile.is_class, scores, -float("inf"))
    return scores


@triton.jit
def token_of(
    row, index, first, end, classes, bias, scale, softcap,
    target, target_stride, ignore_index, weight, dy, dy_stride, survey,
):
    """Its score is read only if the label lies from `first` to `end`."""
    label = tl.load(target + index * target_stride)
    is_kept = (label != ignore_index) & (label >= 0) & (label < classes)
    label = tl.where(is_kept, label, 0).to(tl.int32)
    score = scores_of(row, label, 0, (label >= first) & (label < end), bias, scale, softcap, "")
    incoming = tl.load(survey + BOOST)
    if dy is not None:
        incoming *= tl.load(dy + index * dy_stride)
    own_weight = tl.full([], 1.0, tl.float32) if weight is None else tl.load(weight + label)
    return Token(label, is_kept, score, own_weight, tl.where(is_kept, incoming, 0.0), tl.load(survey + MEAN_WEIGHT))


@triton.jit
def weights_of(tile, weight):
    """0 past the classes."""
    return tile.is_class.to(tl.float32) if weight is None else tl.load(weight + tile.first + tile.lanes, tile.live, 0.0)


@triton.jit
def fold(stats, scores, tile, weight, label_smoothing):
    if label_smoothing is None:
        folded = online_softmax.fold(stats, scores)
    else:
        folded = smoothing.fold(stats, scores, weights_of(tile, weight))
    return folded


@triton.jit
def softmax_factor(token, stats, label_smoothing, z_loss):
    """What multiplies exp(score - row_max) in the gradient."""
    row_sum, share = online_softmax.nan_if_infinite(stats[1]), token.weight
    if label_smoothing is not None:
        share += label_smoothing * (token.mean_weight - share)
    return token.incoming * (share + 2 * z_loss * (stats[0] + tl.log(row_sum))) / row_sum


@triton.jit
def through_softcap(dscores, scores, softcap):
    """The slope is 1 - tanh^2. Past the classes the score is -inf, and the clamp makes the slope 0."""
    if softcap is not None:
        tanh = scores * (1 / softcap)
        dscores *= tl.maximum(1 - tanh * tanh, 0.0)
    return dscores


@triton.jit
def write(row, dscores, scores, tile, classes, weight, softcap, label_smoothing, token):
    """`dscores` has the softmax's term."""
    if label_smoothing is not None:
        dscores -= (token.incoming * label_smoothing / classes) * weights_of(tile, weight)
    dlogits = narrowed(through_softcap(dscores, scores, softcap), tl.float16)
    tl.store(row + tile.first + tile.lanes, dlogits, tile.live, eviction_policy="evict_first")


@triton.jit
def finish(row, index, losses, token, stats, classes, softcap, label_smoothing, z_loss, GRADIENTS: tl.constexpr):
    """Writes the token's loss, and its label's gradient."""
    row_max, log_sum = stats[0], tl.log(online_softmax.nan_if_infinite(stats[1]))
    if losses is not None:
        loss = token.weight * ((row_max - token.score) + log_sum)
        if label_smoothing is not None:
            loss = (1 - label_smoothing) * loss + label_smoothing / classes * smoothing.uniform_loss(stats, log_sum)
        loss += z_loss * (row_max + log_sum) * (row_max + log_sum)
        tl.store(losses + index, tl.where(token.is_kept, loss, 0.0))
    if GRADIENTS:
        wanted = token.incoming * token.weight
        if label_smoothing is not None:
            wanted *= 1 - label_smoothing + label_smoothing / classes
        found = online_softmax.exp(token.score - row_max) * softmax_factor(token, stats, label_smoothing, z_loss)
        dlogit = narrowed(through_softcap(found - wanted, token.score, softcap), tl.float16)
        tl.debug_barrier()  # another thread has stored to the same place
        tl.store(row + token.label, dlogit)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=STRIDED)
def linear_cross_entropy_one_tile_fp16(
    logits, pitch, classes, start: tl.int64, losses, bias, scale, softcap, label_smoothing, z_loss,
    target, target_stride: tl.int64, ignore_index: tl.int64, weight, dy, dy_stride: tl.int64, survey,
    RAGGED: tl.constexpr, GRADIENTS: tl.constexpr, TILE: tl.constexpr,
):
    """A tile holds a whole row."""
    row, index = logits + tl.program_id(0).to(tl.int64) * pitch, start + tl.program_id(0)
    tile = tile_at(0, pitch, classes, RAGGED, TILE)
    scores = read(row, tile, bias, scale, softcap, "")
    token = token_of(
        row, index, 0, classes, classes, bias, scale, softcap,
        target, target_stride, ignore_index, weight, dy, dy_stride, survey,
    )
    stats = fold(None, scores, tile, weight, label_smoothing)
    if GRADIENTS:
        dscores = online_softmax.exp(scores - stats[0]) * softmax_factor(token, stats, label_smoothing, z_loss)
        tl.debug_barrier()  # every thread has read the label's logit
        write(row, dscores, scores, tile, classes, weight, softcap, label_smoothing, token)
    finish(row, index, losses, token, stats, classes, softcap, label_smoothing, z_loss, GRADIENTS)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=STRIDED)
def linear_cross_entropy_online_fp16(
    logits, pitch, classes, start: tl.int64, losses, bias, scale, softcap, label_smoothing, z_loss,
    target, target_stride: tl.int64, ignore_index: tl.int64, weight, dy, dy_stride: tl.int64, survey,
    RAGGED: tl.constexpr, GRADIENTS: tl.constexpr, TILE: tl.constexpr,
):
    """A program loops over its row to find the statistics, and then backwards, from L2, to write the gradient."""
    row, index = logits + tl.program_id(0).to(tl.int64) * pitch, start + tl.program_id(0)
    token = token_of(
        row, index, 0, classes, classes, bias, scale, softcap,
        target, target_stride, ignore_index, weight, dy, dy_stride, survey,
    )
    count = tl.cdiv(pitch, TILE)
    stats = online_softmax.initial(1, tl.float32) if label_smoothing is None else smoothing.initial(1, tl.float32)
    for step in range(count):
        tile = tile_at(step * TILE, pitch, classes, RAGGED, TILE)
        scores = read(row, tile, bias, scale, softcap, "evict_last" if GRADIENTS else "")
        stats = fold(stats, scores, tile, weight, label_smoothing)
    if GRADIENTS:
        factor = softmax_factor(token, stats, label_smoothing, z_loss)
        tl.debug_barrier()  # every thread has read the label's logit
        for step in range(count):
            tile = tile_at((count - 1 - step) * TILE, pitch, classes, RAGGED, TILE)
            scores = read(row, tile, bias, scale, softcap, "evict_first")
            dscores = online_softmax.exp(scores - stats[0]) * factor
            write(row, dscores, scores, tile, classes, weight, softcap, label_smoothing, token)
    finish(row, index, losses, token, stats, classes, softcap, label_smoothing, z_loss, GRADIENTS)


@triton.jit
def prefetch(logits, pitch, parts, TILE: tl.constexpr, AHEAD: tl.constexpr):
    """Brings into L2 the tile of the program that lies AHEAD KiB further on, as `tiles.prefetch` does."""
    BYTES: tl.constexpr = logits.dtype.element_ty.primitive_bitwidth // 8
    STEP: tl.constexpr = tiles.PREFETCH_BYTES // BYTES
    later = tl.program_id(0) + AHEAD * 1024 // (BYTES * TILE)
    if later < tl.num_programs(0):
        columns = later % parts * TILE + tl.arange(0, TILE // STEP) * STEP
        places = [logits + (later // parts).to(tl.int64) * pitch + columns, (columns < pitch).to(tl.int32)]
        tl.inline_asm_elementwise(tiles.PREFETCH, "=r,l,r", places, tl.int32, is_pure=False, pack=1)


@cluster.in_clusters
@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=STRIDED)
def linear_cross_entropy_cluster_fp16(
    logits, pitch, classes, start: tl.int64, losses, bias, scale, softcap, label_smoothing, z_loss,
    target, target_stride: tl.int64, ignore_index: tl.int64, weight, dy, dy_stride: tl.int64, survey,
    RAGGED: tl.constexpr, GRADIENTS: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr,
):
    """Each program of a cluster takes one tile of its row, and they swap statistics: memory is read once."""
    parts = tl.cdiv(pitch, TILE)
    number, first = tl.program_id(0) // parts, tl.program_id(0) % parts * TILE
    row, index = logits + number.to(tl.int64) * pitch, start + number
    tile = tile_at(first, pitch, classes, RAGGED, TILE)
    SLOTS: tl.constexpr = 1 if label_smoothing is None else 2
    inbox = cluster.open_inbox(parts, 1, LANES, SLOTS)
    if AHEAD > 0:
        prefetch(logits, pitch, parts, TILE, AHEAD)
    scores = read(row, tile, bias, scale, softcap, "")
    token = token_of(
        row, index, first, first + TILE, classes, bias, scale, softcap,
        target, target_stride, ignore_index, weight, dy, dy_stride, survey,
    )
    own = fold(None, scores, tile, weight, label_smoothing)
    seen = slots.floats(cluster.swap(inbox, slots.pack(own), 1, LANES), 0, SLOTS)
    live = tl.arange(0, LANES)[None, :] < parts
    stats = online_softmax.combine(seen, live) if label_smoothing is None else smoothing.combine(seen, live)
    factor = softmax_factor(token, stats, label_smoothing, z_loss)
    if softcap is None and label_smoothing is None:  # the exponentials that `fold` took can stand in for the scores
        dscores = online_softmax.exp(scores - own[0]) * (online_softmax.exp(own[0] - stats[0]) * factor)
    else:
        dscores = online_softmax.exp(scores - stats[0]) * factor
    # The swap has a barrier, so every thread has read the label's logit.
    write(row, dscores, scores, tile, classes, weight, softcap, label_smoothing, token)
    if (token.label >= first) & (token.label < first + TILE):
        finish(row, index, losses, token, stats, classes, softcap, label_smoothing, z_loss, GRADIENTS)


@triton.jit(do_not_specialize=["tokens"])
def linear_cross_entropy_total_fp16(losses, tokens: tl.int64, survey, out, DEPTH: tl.constexpr):
    """One program adds the losses, so the result does not depend on the order in which programs run."""
    sums = tl.zeros([DEPTH], tl.float32)
    for first in range(0, tokens, DEPTH):
        index = first + tl.arange(0, DEPTH).to(tl.int64)
        sums += tl.load(losses + index, index < tokens, 0.0)
    tl.store(out, tl.sum(sums) / tl.load(survey + DIVISOR))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["unit", "dy"])
def linear_cross_entropy_rescale_fp16(sums, unit, dy, out, count: tl.int64, TILE: tl.constexpr):
    """out = sums * unit * dy for the first `count` elements. Only the last tile has a mask, and so narrow accesses."""
    first, lanes = tl.program_id(0).to(tl.int64) * TILE, tl.arange(0, TILE)
    factor = tl.load(unit) if dy is None else tl.load(unit) * tl.load(dy)
    if first + TILE <= count:
        whole = tl.load(sums + first + lanes, eviction_policy="evict_first")
        tl.store(out + first + lanes, narrowed(whole * factor, out.dtype.element_ty))
    else:
        live = lanes < count - first
        rest = tl.load(sums + first + lanes, live)
        tl.store(out + first + lanes, narrowed(rest * factor, out.dtype.element_ty), live)
