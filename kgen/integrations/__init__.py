"""Sends the calls of existing PyTorch programs to kgen."""
