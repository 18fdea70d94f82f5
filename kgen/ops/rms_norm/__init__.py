"""RMSNorm with an optional residual, and its backward pass."""
