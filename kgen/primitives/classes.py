"""Each row's class, and its weight in a cross-entropy."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives import tiles
from kgen.primitives.tiles import untag

INVALID = tl.constexpr(-float("inf"))
"""The weight of a label that is no class. It survives a sum, so one check at the end finds it."""


class Labels(NamedTuple):
    target: Any
    classes: Any
    """How many, tagged."""
    ignored: Any
    """Tagged twice: once would make an index of 0 into the 1 that Triton compiles for."""
    weight: Any
    WEIGHTED: Any


@triton.jit
def load(labels, rows):
    """Each row's label, whether it is a class that is not ignored, and its weight, which is 0 if it is ignored."""
    label = tl.load(tiles.row_pointers(labels.target, rows), rows.live)
    is_kept = rows.live & (label != untag(untag(labels.ignored)))
    is_class = is_kept & (label >= 0) & (label < untag(labels.classes))
    weight = tl.load(labels.weight + label, is_class).to(tl.float32) if labels.WEIGHTED else 1.0
    return label.to(tl.int32), is_class, tl.where(is_class, weight, tl.where(is_kept, INVALID, 0.0))
