"""The checks and conversions that the operators' arguments have in common."""

from collections.abc import Mapping, Sequence
from numbers import Real
from operator import index
from typing import Any, TypeVar

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
# Up to this, a number and its square both fit in float32.
LARGEST = 1e18
NUMBERS = (Real, torch.SymFloat, torch.SymInt)

T = TypeVar("T")


def dense(name: str, tensor: Any, first: Tensor | None = None) -> Tensor:
    """A strided tensor, on the device of the call's `first`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not a {'nested' if tensor.is_nested else tensor.layout} one")
    if first is not None and tensor.get_device() != first.get_device():
        raise ValueError(f"{name} is on {tensor.device}, and the first argument on {first.device}")
    return tensor


def flag(name: str, value: Any) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and not value.ndim and not value.requires_grad:
        value = value.item()
    if type(value) is not float and not isinstance(value, NUMBERS):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        converted = float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite ({LARGEST} at most), not a number of over 300 digits") from None
    if not abs(converted) <= LARGEST:
        raise ValueError(f"{name} must be finite ({LARGEST} at most), not {value}")
    return converted


def count(name: str, value: Any) -> int:
    """A tensor of one element is read, which waits for its device."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "is_floating_point", bool)():
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (value := value if isinstance(value, torch.SymInt) else index(value)) < 0:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return value


def sizes(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(index, [value] if hasattr(value, "__index__") else value))
    except TypeError:
        raise TypeError(f"{name} must be an integer or several, not {value!r}") from None


def wrap_dims(dim: Any, ndim: int) -> tuple[int, ...]:
    dims = tuple([wrap_dim(one, ndim) for one in (dim if isinstance(dim, tuple | list) else [dim])])
    if not dims or len(set(dims)) < len(dims):
        raise ValueError(f"dim must name one or more different dimensions, not {dim}")
    return dims


def wrap_dim(dim: Any, ndim: int) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"dim must be an integer, not {dim!r}")
    rank = max(ndim, 1)
    if not -rank <= index(dim) < rank:
        raise IndexError(f"dim {dim} is out of range for {ndim} dimensions: it must be from {-rank} to {rank - 1}")
    return index(dim) % rank


def choice(name: str, word: Any, meanings: Mapping[str, T]) -> T:
    if not isinstance(word, str) or word not in meanings:
        raise ValueError(f"{name} must be one of {', '.join(meanings)}, not {word!r}")
    return meanings[word]


def check_float(operator: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{operator} takes float16, bfloat16 or float32, not {dtype}")


def check_shape(name: str, shape: Sequence[int], letters: str, known: dict[str, int]) -> None:
    """`letters` is like "B 1 H". The first shape to have a letter sets its size in `known`."""
    dims = letters.split()
    wanted = [int(dim) if dim.isdigit() else known.get(dim, dim) for dim in dims]
    if len(shape) != len(dims) or any(want not in (size, dim) for want, size, dim in zip(wanted, shape, dims)):  # noqa: B905
        pattern, sizes = f"[{', '.join(dims)}]", f"[{', '.join(map(str, wanted))}]"
        raise ValueError(f"{name} must be {pattern}{f' = {sizes}' * (sizes != pattern)}, not {list(shape)}")
    known.update(zip(dims, shape, strict=True))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and not tensor.is_meta else None


def lowered(tensor: Any, dtype: torch.dtype, *, keep_float32: bool = False) -> Any:
    """As autocast would pass it to a matmul. A mask or a bias keeps float32's range."""
    return tensor.to(dtype) if tensor is not None and tensor.dtype in (HALVES if keep_float32 else FLOATS) else tensor


def wants_gradient(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()


def with_dense_rows(gradient: Tensor) -> Tensor:
    """The gradient of `out.sum()` is expanded, and a copy costs far less than narrow loads would."""
    return gradient if gradient.stride(-1) == 1 else gradient.contiguous()
