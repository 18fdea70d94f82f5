"""Checks the arguments that are not tensors, and gathers them."""

from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgen.ops.arguments import flag, number

# Positions are 32-bit in the kernels, with room for a tag and for a window on either side.
LONGEST = 1 << 28
# From here up, a scale, a softcap and their ratio all fit in float32.
SMALLEST = 1e-18


class Options(NamedTuple):
    scale: float | None = None
    softcap: float | None = None
    left: int | None = None
    right: int | None = None
    """How many keys a query sees before and after its diagonal. Causal is a `right` of 0."""
    bottom_right: bool = False
    dropout_p: float = 0.0
    tf32: bool = False

    def scale_for(self, head_size: int) -> float:
        return max(head_size, 1) ** -0.5 if self.scale is None else self.scale

    @property
    def boost(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0


def gather_options(
    dropout_p: Any, is_causal: Any, scale: Any, causal_align: Any, window: Any, softcap: Any, tf32: bool
) -> Options:
    if causal_align not in ("top_left", "bottom_right"):
        raise ValueError(f"causal_align must be 'top_left' or 'bottom_right', not {causal_align!r}")
    if not 0 <= (dropout_p := number("dropout_p", dropout_p)) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")
    if scale is not None:
        scale = number("scale", scale)
    if softcap is not None and (softcap := number("softcap", softcap)) < SMALLEST:
        raise ValueError(f"softcap must be positive ({SMALLEST} at least), or None for no cap, not {softcap}")
    left, right = (None, None) if window is None else _bounds(window)
    if flag("is_causal", is_causal):
        right = 0
    bottom_right = causal_align == "bottom_right" and (left is not None or right is not None)
    return Options(scale, softcap, left, right, bottom_right, dropout_p, tf32)


def matmul_precision() -> str:
    return torch.backends.cuda.matmul.fp32_precision


def uses_tf32(query: Tensor) -> bool:
    return query.dtype == torch.float32 and query.is_cuda and matmul_precision() == "tf32"


def _bounds(window: Any) -> tuple[int | None, int | None]:
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(bound is None or hasattr(bound, "__index__") for bound in window):
        raise TypeError(f"window must be (left, right), each an integer or None, not {window!r}")
    left, right = (None if bound is None else min(index(bound), LONGEST) for bound in window)
    if (left or 0) < 0 or (right or 0) < 0:
        raise ValueError(f"window's bounds must be 0 or more, or None for no bound, not {window!r}")
    return left, right
