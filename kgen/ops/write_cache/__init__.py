"""Stores new keys and values in a paged cache."""
