"""Adds up the float32 partial sums of a gradient, in a fixed order, so that results repeat bit for bit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kgen.primitives.rounding import narrowed
from kgen.primitives.tiles import offset, unravel, untag


class Span(NamedTuple):
    """Some dimensions of the partial sums. All of its numbers are tagged."""

    count: Any
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]


@triton.jit
def add_up(partials, kept, summed, out, out_strides, PDL: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """With PDL (programmatic dependent launch), it starts while the partial sums are still being written."""
    element = tl.program_id(0).to(kept.count.dtype) * WIDTH + tl.arange(0, WIDTH)[None, :]
    position, live = unravel(element, kept.sizes), element < untag(kept.count)
    source, total = partials + offset(position, kept.strides), tl.zeros([DEPTH, WIDTH], tl.float32)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    for start in range(0, untag(summed.count), DEPTH):
        part = start + tl.arange(0, DEPTH)[:, None]
        place = offset(unravel(part, summed.sizes), summed.strides)
        total += tl.load(source + place, live & (part < untag(summed.count)), 0.0)
    result = narrowed(tl.sum(total, 0, keep_dims=True), out.dtype.element_ty)
    tl.store(out + offset(position, out_strides), result, live)
