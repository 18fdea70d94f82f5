"""Measures kgen beside its peers and the hardware's limit."""
