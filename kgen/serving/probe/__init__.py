"""Runs a transformers model from its config alone, to note the operator calls that it makes."""
