"""Takes torch's BlockMask apart. Only its lists by rows of blocks are read: kgen makes its own for the keys."""

from typing import Any

import torch
from torch import Tensor

from kgen.ops.arguments import dense
from kgen.strides import ceil_div

PARTS = 6
# torch gives blocks of this size to a mask that hides nothing, and that fits any lengths.
WHOLE = 1 << 30
_NAMES = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"


def parts_of(mask: Any) -> tuple[Any, ...]:
    """Its lengths, its block size, and its four tensors."""
    if mask is None:
        return (), (), None, None, None, None
    if not hasattr(mask, "kv_num_blocks"):
        raise TypeError(f"block_mask must be a BlockMask, as create_block_mask gives, not {type(mask).__name__}")
    if not callable(mask.mask_mod):
        raise TypeError(f"block_mask.mask_mod must be a function, such as noop_mask, not {mask.mask_mod!r}")
    tensors = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return tuple(mask.seq_lengths), tuple(mask.BLOCK_SIZE), *tensors


def checked(parts: Any, query: Tensor, key: Tensor) -> tuple[Any, ...]:
    """The block size, and the tensors with all their dimensions."""
    lengths, size, *tensors = parts
    if tensors[0] is None:
        return size, *tensors
    if min(size) < 1:
        raise ValueError(f"block_mask's BLOCK_SIZE must be positive, not {size}")
    if size != (WHOLE, WHOLE) and lengths != (own := (query.shape[2], key.shape[2])):
        raise ValueError(f"block_mask was made for lengths {lengths}, but query and key have {own}")
    for place, (name, tensor) in enumerate(zip(_NAMES, tensors, strict=True)):
        if tensor is None:
            continue
        if dense(f"block_mask.{name}", tensor, query).dtype not in (torch.int32, torch.int64):
            raise TypeError(f"block_mask.{name} must be int32 or int64, not {tensor.dtype}")
        if (lacking := 3 + place % 2 - tensor.ndim) > 0:
            tensors[place] = tensor = tensor[(None,) * lacking]
        needed = *query.shape[:2], ceil_div(query.shape[2], size[0])
        fits = [have >= need or (have == 1 and dim < 2) for dim, (have, need) in enumerate(zip(tensor.shape, needed))]  # noqa: B905
        if lacking < 0 or not all(fits):
            raise ValueError(f"block_mask.{name} is {list(tensor.shape)}, for [batch, heads, rows] of {list(needed)}")
    return tuple(map(int, size)), *tensors


def lists_of(call: Any) -> list[tuple[Any, Any]]:
    """The counts and the indices of the partial blocks, and then of the full ones if it has them."""
    pairs = (call.counts, call.indices), (call.full_counts, call.full_indices)
    return [pair for pair in pairs if pair[0] is not None]


def map_shape(call: Any) -> tuple[int, ...]:
    """[batch, heads, rows, columns], with 1 where the mask broadcasts."""
    tensors, lengths = [one for pair in lists_of(call) for one in pair], (call.query.shape[2], call.key.shape[2])
    leading = (call.query.shape[dim] if any(one.shape[dim] > 1 for one in tensors) else 1 for dim in (0, 1))
    return *leading, *(ceil_div(length, size) for length, size in zip(lengths, call.block_size, strict=True))
