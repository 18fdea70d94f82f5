"""Kernels rendered from kgen/templates by `kgen generate`. Do not edit."""
