"""The traced maths as a graph: its operations, its rewriting and its gradient."""
