"""`@triton.jit` helpers that the generated kernels share."""
