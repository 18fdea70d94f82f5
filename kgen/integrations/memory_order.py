"""The order in memory of the results that torch gives. Programs rely on it, as when they `view` a result.

An order lists the dimensions from the outermost to the innermost.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

Order = tuple[int, ...]


def of_rms_norm(input: Tensor, *options: object) -> Order:
    """Contiguous, except that a channels-last input keeps its order."""
    own = _order_of(input)
    channels_last = (0, *range(2, input.ndim), 1)
    spread = [dim for dim in own if input.shape[dim] > 1]
    is_kept = input.ndim in (4, 5) and spread == [dim for dim in channels_last if dim in spread]
    return own if is_kept else tuple(range(input.ndim))


def of_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float, gqa: bool
) -> Order:
    """It depends on the backend that torch would choose."""
    backend = SDPBackend(torch._fused_sdp_choice(query, key, value, mask, p, causal, scale=scale, enable_gqa=gqa))
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        return 0, 2, 1, 3
    return (0, 1, 2, 3) if backend == SDPBackend.MATH else _order_of(query)


def attention_backends() -> tuple[bool, ...]:
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()


def is_in(tensor: Tensor, order: Order) -> bool:
    return tensor.permute(order).is_contiguous()


def copied_into(tensor: Tensor, order: Order) -> Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _order_of(tensor: Tensor) -> Order:
    """As `empty_like` would have it, which also places the dimensions that are expanded."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))
