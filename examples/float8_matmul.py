"""A linear layer's product in float8. Run it with `python examples/float8_matmul.py`, on sm_89 or later."""

import torch

import kgen

device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in [(64, 256), (128, 256)])
exact = x.float() @ weight.float().T

for scaling, (x_dim, weight_dim) in {"tensorwise": (None, None), "rowwise": (1, 0)}.items():
    x8, x_scale = kgen.quantize_float8(x, dim=x_dim)
    # The transposed weight is column-major, as the right operand must be, and so is its float8 copy.
    weight8, weight_scale = kgen.quantize_float8(weight.T, dim=weight_dim)
    # `_scaled_mm` multiplies by its scales, and x is x8 / x_scale.
    y = torch._scaled_mm(x8, weight8, x_scale.reciprocal(), weight_scale.reciprocal(), out_dtype=torch.bfloat16)
    print(f"{scaling}: relative error {(y - exact).norm() / exact.norm():.3f}")
