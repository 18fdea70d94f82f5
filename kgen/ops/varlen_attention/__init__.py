"""Attention over a packed batch, whose keys may lie in a paged cache."""
