"""The cross-entropy of a linear layer, without ever holding all its logits."""
