"""What torch does between the kernels of a linear cross-entropy: the matrix products of a chunk, in place.

cuBLAS is several times slower unless the number of classes in a product is aligned. So a weight is used in two blocks:
its first `split` rows where they lie, and the rest from a `staged` copy that is padded with zeros.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def stage(source: Tensor, first: int, staged: Tensor) -> None:
    """Copies the rows from `first` on, in the dtype of `staged`, and fills the rest of that with zeros."""
    count = len(source) - first
    staged[:count].copy_(source[first:])
    if count < len(staged):
        staged[count:].zero_()


def make_logits(
    x: Tensor, weight: Tensor, split: int, staged: Tensor | None, start: int, rows: int, logits: Tensor
) -> None:
    for block, columns in _blocks(weight, split, staged, logits[:rows]):
        torch.mm(x[start : start + rows], block.T, out=columns)
    if len(weight) < logits.shape[1]:  # a mask for each element would cost the row kernel more than this launch
        logits[:rows, len(weight) :].fill_(-torch.inf)


def add_gradients(
    x: Tensor,
    weight: Tensor,
    split: int,
    staged: Tensor | None,
    start: int,
    rows: int,
    dlogits: Tensor,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    """The sums are float32. Those over the tokens have a row for each padded class, and the first chunk sets them."""
    dlogits = dlogits[:rows]
    if dx is not None:
        for index, (block, columns) in enumerate(_blocks(weight, split, staged, dlogits)):
            _product(columns, block, dx[start : start + rows], adds=index > 0)
    if dweight is not None:
        _product(dlogits.T, x[start : start + rows], dweight, adds=start > 0)
    if dbias is not None and start > 0:
        dbias += dlogits.sum(0, dtype=torch.float32)
    elif dbias is not None:
        torch.sum(dlogits, 0, dtype=torch.float32, out=dbias)


def _blocks(weight: Tensor, split: int, staged: Tensor | None, logits: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if split:
        yield weight[:split], logits[:, :split]
    if staged is not None:
        yield staged, logits[:, split:]


def _product(a: Tensor, b: Tensor, out: Tensor, *, adds: bool) -> None:
    if not a.is_cuda:  # only CUDA has `out_dtype`
        a, b = a.float(), b.float()
    if a.dtype == out.dtype:
        torch.addmm(out, a, b, out=out) if adds else torch.mm(a, b, out=out)
    elif adds:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
