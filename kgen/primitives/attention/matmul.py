"""Matrix products that accumulate in float32."""

import triton
import triton.language as tl

from kgen.primitives.rounding import INTERPRETING, narrowed


@triton.jit
def dot(a, b, accumulator, TF32: tl.constexpr, FINE: tl.constexpr = False):
    """`a` is rounded to the dtype of `b`. A float32 product is three TF32 ones, or if FINE six bfloat16 ones.

    FINE halves the error. Give it fewer than four warps: as wgmma, under Triton 3.6, one such kernel faulted.
    """
    if a.dtype != b.dtype:
        a = narrowed(a, b.dtype)
    if INTERPRETING:  # whose bfloat16 product is wrong
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator)
    elif b.dtype != tl.float32:
        product = tl.dot(a, b, accumulator)
    elif TF32:
        product = tl.dot(_nearest_tf32(a), _nearest_tf32(b), accumulator, input_precision="tf32")
    elif FINE:
        product = tl.dot(a, b, accumulator, input_precision="bf16x6")
    else:
        product = tl.dot(a, b, accumulator, input_precision="tf32x3")
    return product


@triton.jit
def _nearest_tf32(x):
    # The tensor cores would truncate, which shrinks every product.
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
