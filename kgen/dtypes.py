"""The one table of dtype facts. It imports neither torch nor Triton."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    """As in kernel names, records and tables."""
    full_name: str
    """As torch and Triton spell it."""
    accumulator: str
    aliases: tuple[str, ...]


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", "float16", "float32", ("half", "f16")),
        DType("bf16", "bfloat16", "float32", ()),
        DType("fp32", "float32", "float32", ("float", "f32")),
        DType("fp64", "float64", "float64", ("double", "f64")),
    )
}

_BY_SPELLING = {
    spelling: dtype.name for dtype in DTYPES.values() for spelling in (dtype.name, dtype.full_name, *dtype.aliases)
}


def short_name(dtype: object) -> str:
    """`bf16` for `torch.bfloat16` or any usual spelling of it. Types outside the table keep torch's name."""
    spelling = str(dtype).strip().lower().removeprefix("torch.")
    return _BY_SPELLING.get(spelling, spelling)
