"""`libentry`, `autotune` and `heuristics`, which tune a Triton kernel on copies of its arguments."""
