"""Checks values that only the GPU holds."""

import triton
import triton.language as tl

from kgen.primitives.rounding import INTERPRETING


@triton.jit
def require(holds, MESSAGE: tl.constexpr):
    """On a GPU it needs the kernel to be compiled with `debug`. A failure ends the CUDA context, as torch's own do."""
    if INTERPRETING:
        assert holds.handle.data.all(), getattr(MESSAGE, "value", MESSAGE)
    else:
        tl.device_assert(holds, MESSAGE)
