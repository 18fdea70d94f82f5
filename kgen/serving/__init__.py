"""Prepares a GPU for traffic: which calls to tune, the processes that tune them, and warming up."""
