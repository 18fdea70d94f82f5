"""Finds the fastest candidate of a task that is right, and keeps the choice."""
