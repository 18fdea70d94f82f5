"""Prints a graph as Triton."""
