"""Rounds float32 to narrower types, to nearest even, in the interpreter as on a GPU."""

import triton
import triton.language as tl

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrowed(x, DTYPE: tl.constexpr):
    if INTERPRETING and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = x.to(tl.int32, bitcast=True)
        x = tl.where(x == x, ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.constexpr_function
def float8_max(dtype):
    return 448.0 if dtype.is_fp8e4nv() else 57344.0


@triton.jit
def saturated(x, DTYPE: tl.constexpr):
    """To e4m3fn or e5m2, clamped to its finite range. NaN stays NaN."""
    if INTERPRETING or x.numel == 1:  # the instruction takes a pair
        codes = _float8_codes(x, DTYPE)
    else:  # `x.to` would round twice on sm_89, through float16
        codes = tl.inline_asm_elementwise(_conversion(DTYPE), "=h,f,f", [x], tl.uint8, is_pure=True, pack=2)
    return codes.to(DTYPE, bitcast=True)


@triton.constexpr_function
def _conversion(dtype):
    return f"cvt.rn.satfinite.{'e4m3' if dtype.is_fp8e4nv() else 'e5m2'}x2.f32 $0, $2, $1;"


@triton.jit
def _float8_codes(x, DTYPE: tl.constexpr):
    """Adding 2^23 steps of the target type leaves the rounded count of steps in the low bits."""
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    LOWEST_EXPONENT: tl.constexpr = 128 - DTYPE.exponent_bias
    size = tl.where(tl.abs(x) < float8_max(DTYPE), tl.abs(x), float8_max(DTYPE))
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LOWEST_EXPONENT)
    shift = (exponent + 23 - MANTISSA) << 23
    steps = (size + shift.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - shift
    code = tl.where(x == x, ((exponent - LOWEST_EXPONENT) << MANTISSA) + steps, 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
