"""AlphaFold's gated attention with a pair bias, and its backward pass."""
