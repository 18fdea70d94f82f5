"""LayerNorm and its backward pass."""
