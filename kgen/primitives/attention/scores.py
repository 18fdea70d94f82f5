"""From the products q . k to scores: scale, softcap or score_mod, mask and band, in that order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives.attention import block_map, mask_bits
from kgen.primitives.attention.band import crosses_edge, is_seen
from kgen.primitives.attention.heads import pointers
from kgen.primitives.online_softmax import LOG2_E
from kgen.primitives.rounding import INTERPRETING
from kgen.primitives.tiles import untag

OFF = tl.constexpr(False)


class Rules(NamedTuple):
    """The options of a call. What is None is compiled out."""

    scale: Any
    softcap: Any = None
    mask: Any = None
    left: Any = None
    right: Any = None
    lengths: Any = None
    dropout: Any = None
    bias: Any = None
    columns: Any = None
    """For pair attention: how much of a row of the bias or the mask may be read, padding included."""
    REPLACES: Any = OFF
    """For pair attention: the mask is boolean."""
    BOTTOM_RIGHT: Any = OFF
    MASK_PER_KEY: Any = OFF
    """One row of the mask serves all the queries of a group."""
    UNSCALED: Any = OFF
    """Scores stay bare products, and the scale joins the multiplication that exp needs anyway."""
    EXACT: Any = OFF
    """For float32, where the hardware's tanh is too coarse."""
    TF32: Any = OFF
    sinks: Any = None
    k_scale: Any = None
    v_scale: Any = None
    """These three are a number, or a (pointer, stride) with a value for each head."""
    tiles: Any = None
    """The mask's TileLists."""
    # For kgen.flex_attention. kgen.fusion.scores writes the two functions, and each gets its own captured values.
    SCORE_MOD: Any = None
    score_values: Any = None
    MASK_MOD: Any = None
    mask_values: Any = None
    blocks: Any = None
    """A BlockMap."""
    BLOCK_QUERIES: Any = None
    BLOCK_KEYS: Any = None
    MIXES_BLOCKS: Any = OFF
    """A tile may meet blocks of several kinds."""
    bits: Any = None
    """MaskBits, which then stand for the mask_mod."""
    maxima: Any = None
    """For each query's largest score."""


@triton.jit
def of_head(values, head):
    if isinstance(values, float if INTERPRETING else tl.tensor):
        value = values
    else:
        value = tl.load(values[0] + head.to(tl.int64) * untag(values[1])).to(tl.float32)
    return value


@triton.jit
def positions(rows, key):
    """As a user's function takes them."""
    return rows.group.batch[0], rows.head, rows.query, key


@triton.jit
def modified(products, rows, key, rules):
    """s = scale * q . k, or score_mod of that, or with a softcap c, s = c * tanh(scale * q . k / c).

    It also gives a tuple that holds the derivative of that last step, unless it is 1.
    """
    if rules.SCORE_MOD is not None:
        found = rules.SCORE_MOD(products * rules.scale, *positions(rows, key), rules.score_values)
        scores, slope = tl.broadcast(found[0], products)[0], found[1:]
    elif rules.softcap is not None:
        scores = rules.softcap * _tanh(products * (rules.scale / rules.softcap), rules.EXACT)
        tanh = scores * (1 / rules.softcap)
        slope = (1 - tanh * tanh,)
    else:
        scores, slope = products if rules.UNSCALED else products * rules.scale, ()
    return scores, slope


@triton.jit
def through(gradient, slope, rules):
    """Takes a gradient back through `modified`. Applied early, to p, it frees the scores' registers."""
    if len(slope):
        # A user's function need not have a derivative where the score is hidden.
        product = gradient * slope[0]
        gradient = product if rules.SCORE_MOD is None else tl.where(gradient == 0, 0.0, product)
    return gradient


@triton.jit
def load_mask(rows, key, is_partial, sizes, rules, EVERY_TILE: tl.constexpr = False):
    """Separate from `masked`, so that the load can overlap the matrix product.

    With tile lists and no EVERY_TILE, it leaves the load to `masked`, which makes none for a full tile.
    """
    if rules.blocks is not None:
        mask = rows.live & (key < untag(sizes.keys)), is_partial
    elif rules.mask is None:
        mask = 0
    else:
        if rules.MASK_PER_KEY:
            place, live = pointers(rules.mask, rows.group, rows.group.kv_head, rows.first, key), key < untag(sizes.keys)
        else:
            place = pointers(rules.mask, rows.group, rows.head, rows.query, key)
            live = rows.live & (key < untag(sizes.keys))
        mask = tl.load(place, live, 0) if rules.tiles is None or EVERY_TILE else (place, live, is_partial)
    return mask


@triton.jit
def masked(scores, mask, rows, key, first_key, band, rules):
    """s + mask, and -inf where a boolean mask is False or the key is outside the band.

    `key` counts up from `first_key`, along the axis that the rows do not take.
    """
    if rules.blocks is not None:
        live, is_partial = mask
        if is_partial:
            scores = tl.where(_is_kept(rows, key, first_key, live, rules), scores, -float("inf"))
    elif rules.tiles is not None and not isinstance(mask, tl.tensor):
        place, live, is_partial = mask
        if is_partial:
            scores = tl.where(tl.load(place, live, 0), scores, -float("inf"))
    elif rules.mask is not None:
        scores = scores + mask.to(tl.float32) if mask.dtype.is_floating() else tl.where(mask, scores, -float("inf"))
    crosses = crosses_edge(band, rows, first_key, first_key + key.numel, rules)
    # A user's function may give NaN past the last query, and a sum over queries would take that in.
    HIDES_ROWS: tl.constexpr = rules.SCORE_MOD is not None and rows.query.shape[0] == 1
    if HIDES_ROWS:
        crosses |= rows.end == band.queries
    if crosses:
        seen = is_seen(band, rows.query, key, first_key, rules)
        scores = tl.where(seen & rows.live if HIDES_ROWS else seen, scores, -float("inf"))
    return scores


@triton.jit
def _is_kept(rows, key, first_key, live, rules):
    batch, head, query, _ = positions(rows, key)
    if rules.bits is None:
        is_kept = block_map.is_kept(batch, head, query, key, live, rules)
    elif query.shape[0] == 1:
        is_kept = mask_bits.is_set(rules.bits, batch, head, key, query, rows.first)
    else:
        is_kept = mask_bits.is_set(rules.bits, batch, head, query, key, first_key)
    return is_kept


@triton.jit
def _tanh(x, EXACT: tl.constexpr):
    if EXACT or INTERPRETING:
        # Near 0 the closed form cancels, and the series does not.
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        tanh = tl.where(tl.abs(x) < 0.25, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return tanh
