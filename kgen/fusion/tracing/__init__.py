"""Turns a torch function into a graph, and into a program that reads the graph's inputs at each call."""
