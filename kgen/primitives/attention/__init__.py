"""The pieces of every attention kernel. Those that create no tensor of their own serve Gluon as well as Triton."""
