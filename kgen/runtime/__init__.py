"""Everything between a kernel's arguments and the GPU: Triton's and torch's private names, compiling, launching."""
