"""Scaled dot-product attention, and its backward pass."""
