"""Each row's class, and its weight in a cross-entropy."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kgen.primitives import tiles
from kgen.primitives.tiles import untag

STRAY = tl.constexpr(-float("inf"))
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
    """The label, whether it is a class that counts, and its weight, which is 0 for an ignored one."""
    label = tl.load(tiles.row_pointers(labels.target, rows), rows.live)
    is_kept = rows.live & (label != untag(untag(labels.ignored)))
    counts = is_kept & (label >= 0) & (label < untag(labels.classes))
    weight = tl.load(labels.weight + label, counts).to(tl.float32) if labels.WEIGHTED else 1.0
    return label.to(tl.int32), counts, tl.where(counts, weight, tl.where(is_kept, STRAY, 0.0))
