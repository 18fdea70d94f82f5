"""Cross-entropy from logits and class indices, and its backward pass."""
