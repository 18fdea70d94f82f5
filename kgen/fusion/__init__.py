"""`kgen.fuse`: traces a torch function, derives its gradient, prints both as Triton, and tunes them."""
