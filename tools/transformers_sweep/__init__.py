"""Compares attn_implementation="kgen" with "eager" on every architecture of the installed transformers."""
