"""What both passes of RMSNorm compute. Its rows are never peeled."""

import triton
import triton.language as tl

from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import NO_POLICY, column_pointers


@triton.jit
def load_weight(weight, tile, EVICT: tl.constexpr = NO_POLICY):
    """The weight at the tile's columns, as [1, TILE]."""
    return 1.0 if weight is None else tl.load(column_pointers(weight, tile), tile.in_row, 0.0, eviction_policy=EVICT)


@triton.jit
def inverse(squares, rows, eps):
    """1 / sqrt(mean(x * x) + eps). A row that is only padding gets 0: with an eps of 0 it would spread NaN."""
    return tl.where(rows.live, tl.rsqrt(squares / rows.tiled_length + eps), 0.0)


@triton.jit
def normalised(x, inverse_rms, DTYPE: tl.constexpr, ROUND_FIRST: tl.constexpr):
    return narrowed(x * inverse_rms, DTYPE).to(tl.float32) if ROUND_FIRST else x * inverse_rms
