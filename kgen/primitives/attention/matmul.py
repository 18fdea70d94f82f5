"""Matrix products that accumulate in float32."""

import triton
import triton.language as tl

from kgen.primitives.rounding import INTERPRETING, narrowed

FOUR_TO_FLOAT16 = tl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


@triton.jit
def dot(a, b, accumulator, TF32: tl.constexpr, FINE: tl.constexpr = False):
    """`a` is rounded to the dtype of `b`. A float32 product is six bfloat16 ones, or for few rows three TF32 ones.

    FINE asks for the six, which halve the error, on few rows too. For what wgmma must not be given, see
    `Space.mixes_swizzles` in kgen.ops.attention.configs.
    """
    if a.dtype != b.dtype:
        a = narrowed(a, b.dtype)
    if INTERPRETING or b.dtype != tl.float32:
        product = _plain_dot(a, b, accumulator)
    elif TF32:
        product = tl.dot(_nearest_tf32(a), _nearest_tf32(b), accumulator, input_precision="tf32")
    elif FINE:
        product = tl.dot(a, b, accumulator, input_precision="bf16x6")
    elif a.shape[0] < 64:  # too few for wgmma, so all the pieces would be in registers
        product = tl.dot(a, b, accumulator, input_precision="tf32x3")
    else:
        product = from_pieces(pieces_of(a), pieces_of(b))
        product = product if accumulator is None else accumulator + product
    return product


@triton.jit
def widened(tile, DTYPE: tl.constexpr):
    """A tile of a float8 cache, as the tensor cores take it beside a query. That is exact."""
    return (tile.to(tl.float32) if INTERPRETING else tile).to(DTYPE) if tile.dtype != DTYPE else tile


@triton.jit
def widened_first(tile, DTYPE: tl.constexpr):
    """As `widened`, before the tile takes an operand's layout. V would be gathered into that a byte at a time."""
    if tile.dtype.is_fp8() and not INTERPRETING:
        # Triton moves no change of layout across what it must take to have side effects.
        bits = tile.to(tl.int8, bitcast=True)
        tile = tl.inline_asm_elementwise(FOUR_TO_FLOAT16, "=r,=r,r", [bits], tl.float16, is_pure=False, pack=4)
    return widened(tile, DTYPE)


@triton.jit
def as_float16(tile):
    """A bfloat16 tile as float16 times a power of two for each row. Float8 widens to float16 in a third of the steps.

    A row's largest value lands near 2^14, so values down to 2^-31 of it keep all their bits.
    """
    largest = tl.maximum(tl.max(tl.abs(tile.to(tl.float32)), 1, keep_dims=True), 2.0**-100)
    unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    unit = tl.minimum(unit, 2.0**113)  # an infinity
    return (tile.to(tl.float32) / unit).to(tl.float16), unit


@triton.jit
def pieces_of(x):
    """Three bfloat16 tiles that add up to a float32 one, the largest first."""
    high = narrowed(x, tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = narrowed(rest, tl.bfloat16)
    return high, middle, narrowed(rest - middle.to(tl.float32), tl.bfloat16)


@triton.jit
def small_terms(a, b, total):
    """Adds all that matters of the product of two tiles' pieces, except a[0] @ b[0]."""
    total = _plain_dot(a[2], b[0], _plain_dot(a[0], b[2], total))
    return _plain_dot(a[0], b[1], _plain_dot(a[1], b[0], _plain_dot(a[1], b[1], total)))


@triton.jit
def without_nan(small):
    """An infinity leaves NaN in its other pieces. A true NaN is in the first piece too."""
    return tl.where(small == small, small, 0.0)


@triton.jit
def from_pieces(a, b):
    """The small terms come first, since the tensor cores truncate what they add up."""
    return _plain_dot(a[0], b[0], without_nan(small_terms(a, b, None)))


@triton.jit
def _plain_dot(a, b, accumulator):
    if INTERPRETING:  # whose bfloat16 product is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, accumulator)


@triton.jit
def _nearest_tf32(x):
    # The tensor cores would truncate, which shrinks every product.
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
