"""Sampling tokens with temperature, top-k and top-p."""
